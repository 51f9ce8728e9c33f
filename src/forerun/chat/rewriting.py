"""Gives a template its variables in the shape that it reads, and writes the parts of a chat that it leaves out.

This runs after users' text has been masked, so what it writes may hold control tokens.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from forerun.chat.calls.base import Format
from forerun.chat.calls.generic import listing
from forerun.chat.conversation import Json


@dataclass(frozen=True)
class Rewrite:
    tools_variable: str = "tools"
    explained: Format | None = None  # if the template does not list the tools
    written: Format | None = None  # if it leaves out earlier calls
    text_arguments: bool = False  # whether it wants them as JSON
    null_content: bool = False  # whether it writes calls only where the content is None
    reasoning: Literal["reasoning_content", "thinking", "part"] = "reasoning_content"  # where it looks for that

    def __call__(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        messages = [one for message in inputs["messages"] for one in self._rewritten(message)]
        if not (tools := inputs.get("tools")):
            return {**inputs, "messages": messages}
        if self.explained:
            text = f"{listing(tools)}\n\nTo use one, write:\n{self.explained.example}\nIf none helps, answer as usual."
            system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            messages.insert(0, _extended(system, "\n\n" * bool(system["content"]) + text))
        return {**inputs, "messages": messages, self.tools_variable: tools}

    def _rewritten(self, message: Json) -> Iterator[Json]:
        thought = message.get("reasoning_content") if message["role"] == "assistant" else None
        if thought and self.reasoning == "thinking":
            message = message | {"thinking": thought}
        elif thought and self.reasoning == "part":
            message = message | {"content": [{"type": "thinking", "thinking": thought}, *_parts(message["content"])]}
        if not (calls := message.get("tool_calls")):
            yield message
            return
        spoken = {key: value for key, value in message.items() if key != "tool_calls"}
        if self.written:
            yield _extended(spoken, self.written.write_calls([call["function"] for call in calls]))
            return
        if self.text_arguments:
            message = message | {"tool_calls": [call | {"function": _as_text(call["function"])} for call in calls]}
        if self.null_content and message["content"]:
            yield spoken
        yield message | {"content": None} if self.null_content else message


def _as_text(function: Json) -> Json:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _extended(message: Json, text: str) -> Json:
    content = message["content"]
    return message | {"content": content + text if isinstance(content, str) else content + _parts(text)}
