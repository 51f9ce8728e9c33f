"""Tools for templates that know nothing of them: Hermes's calls, explained and replayed in ordinary messages."""

import json
from collections.abc import Sequence

from forerun.chat.calls.objects import Hermes
from forerun.chat.conversation import Json

_INSTRUCTIONS = """{tools}

To use one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result will come back between <tool_response> tags. If no tool helps, answer as usual."""


class Generic(Hermes):
    markers = ()  # the model reads them as plain text, so it writes them so


def result_as_text(message: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def listing(tools: Sequence[Json]) -> str:
    listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return "\n".join(["You can use these tools, each given with a JSON schema of its arguments:", *listed])


def as_text(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """The same chat with only system, user and assistant messages. The tools follow its first system message."""
    result = [result_as_text(message) if message["role"] == "tool" else _spoken(message) for message in messages]
    if tools:
        result.insert(
            result[0]["role"] == "system", {"role": "system", "content": _INSTRUCTIONS.format(tools=listing(tools))}
        )
    return result


def _spoken(message: Json) -> Json:
    texts = [message["content"], Generic().write_calls([call["function"] for call in message.get("tool_calls", ())])]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}
