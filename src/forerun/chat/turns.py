"""Arranges a mended history in the turns that a template takes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, groupby

from forerun.chat.calls.generic import Generic, as_text
from forerun.chat.capabilities import TemplateCapabilities
from forerun.chat.conversation import Json

_PROBE = "system-message-7f3a9c"
_FILLER = {"role": "assistant", "content": "OK."}  # templates that demand a turn here refuse an empty one


def arranged(messages: list[Json], tools: Sequence[Json], capabilities: TemplateCapabilities) -> list[Json]:
    if isinstance(capabilities.form, Generic):
        messages = as_text(messages, tools)
    if capabilities.form.one_call_a_turn:
        messages = list(_one_by_one(messages))
    if capabilities.form.id_pattern:
        messages = list(_renumbered(messages, capabilities.form.id_pattern))
    messages = _with_system(messages, capabilities)
    if capabilities.alternates:
        messages = list(_alternating(messages))
    if not any(message["role"] == "user" for message in messages) and (
        capabilities.alternates or tools or capabilities.thinks
    ):
        messages.insert(messages[0]["role"] == "system", {"role": "user", "content": ""})  # these look for the question
    return list(map(_with_thinking, messages)) if capabilities.form.prose_is_reasoning else messages


def with_system_shown(messages: list[Json], render: Callable[[list[Json]], str]) -> list[Json]:
    """Some templates write the system message only at times. Mistral Nemo's needs the last message to be the user's."""
    if messages[0]["role"] != "system" or not messages[0]["content"]:
        return messages
    if _PROBE in render([messages[0] | {"content": _PROBE}, *messages[1:]]):
        return messages
    system, *rest = messages
    if not (asked := [at for at, message in enumerate(rest) if message["role"] == "user"]):
        return [system | {"role": "user"}, *rest]
    rest[asked[-1]] = _joined([system, rest[asked[-1]]])  # where such a template puts it at other times
    return rest


def _joined(messages: Sequence[Json]) -> Json:
    return messages[-1] | {"content": "\n\n".join(filter(None, (message["content"] for message in messages)))}


def _one_by_one(messages: list[Json]) -> Iterator[Json]:
    rest = iter(messages)
    for message in rest:
        if "tool_calls" not in message:
            yield message
        for at, call in enumerate(message.get("tool_calls", ())):
            yield ({"role": "assistant", "content": ""} if at else message) | {"tool_calls": [call]}
            if result := next(rest, None):
                yield result


def _renumbered(messages: list[Json], pattern: str) -> Iterator[Json]:
    """In a mended history, the nth result is that of the nth call."""
    calls, results = count(), count()
    for message in messages:
        if message["role"] == "tool":
            yield message | {"tool_call_id": pattern.format(name=message["name"], number=next(results))}
        elif given := message.get("tool_calls"):
            ids = (pattern.format(name=call["function"]["name"], number=next(calls)) for call in given)
            yield message | {"tool_calls": [call | {"id": one} for call, one in zip(given, ids, strict=True)]}
        else:
            yield message


def _with_system(messages: list[Json], capabilities: TemplateCapabilities) -> list[Json]:
    """A system message that the template cannot take becomes the user's, in place, so the prefix before it holds."""
    end = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    first, rest = [_joined(messages[:end])] if end else [], messages[end:]
    if not capabilities.takes_later_system:
        rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    if first and not capabilities.takes_system:
        asked = bool(rest) and rest[0]["role"] == "user"
        return [_joined(first + rest[:asked]) | {"role": "user"}, *rest[asked:]]
    return first + rest


def _alternating(messages: list[Json]) -> Iterator[Json]:
    """Calls and their results do not count as turns."""
    due = "user"
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role not in ("user", "assistant"):
            yield from run
            continue
        if role != due:
            yield _FILLER if role == "user" else {"role": "user", "content": ""}
        message = _joined(list(run))
        yield message if role == "user" or message["content"] or "tool_calls" in message else _FILLER
        due = "user" if role == "assistant" and "tool_calls" not in message else "assistant"


def _with_thinking(message: Json) -> Json:
    """Beside a call, gpt-oss's template takes reasoning or content, Muse's drops content, and Gemma's ends the turn."""
    thought = message.get("reasoning_content") or message.get("thinking")
    if "tool_calls" in message:
        thought, message = "\n\n".join(filter(None, (thought, message["content"]))), message | {"content": ""}
    return message | {"reasoning_content": thought, "thinking": thought} if thought else message
