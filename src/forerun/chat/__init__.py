"""From a conversation to a prompt, and from generated text to content, reasoning and tool calls."""
