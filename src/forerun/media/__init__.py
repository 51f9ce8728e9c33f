"""What is encoded before it enters a prompt: pictures, and the text that an encoder-decoder model answers."""
