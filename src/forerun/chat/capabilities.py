"""Finds out what a template can do, by rendering small chats through it."""

import re
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from forerun.chat.calls.base import Format, Thinking
from forerun.chat.calls.gemma import Gemma
from forerun.chat.calls.generic import Generic
from forerun.chat.calls.harmony import Harmony
from forerun.chat.calls.mistral import Mistral
from forerun.chat.calls.objects import Hermes, Llama, MistralList
from forerun.chat.calls.xml import Xml
from forerun.chat.conversation import Json
from forerun.chat.template import ChatTemplate
from forerun.errors import ForerunError

# Each with how it writes a call of the tool "probe".
_FORMATS: dict[str, Format] = {
    r'<tool_call>\s*\{"name": ?"probe", ?"arguments": ?\{': Hermes(),
    r"<tool_call>\s*<function=probe>\s*<parameter=": Xml(),
    r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": ?"probe", ?"parameters"': Llama(),
    r'\[TOOL_CALLS\] ?\[\{"name": ?"probe"': MistralList(),
    r"\[TOOL_CALLS\]probe\[(ARGS|CALL_ID)\]": Mistral(),
    r"<\|tool_call>call:probe\{": Gemma(),
}
_THINKING = Thinking("<think>", "</think>", ("\n", "\n", "\n\n")), Thinking("[THINK]", "[/THINK]")

_FIELDS = {"x": {"type": "string", "description": "A word."}}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": ["x"], "$defs": {"probe-definition": {}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "probe-tool", "parameters": _SCHEMA}}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}}
_USE: list[Json] = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "probe-result", "name": "probe", "tool_call_id": _CALL["id"]},
]


@dataclass(frozen=True)
class TemplateCapabilities:
    form: Format
    thinking: Thinking | None
    thinks: bool  # whether the template knows of reasoning, and not only the vocabulary
    shows_definitions: bool  # the `$defs` of a tool's schema
    no_tools: list[Json] | None  # some templates test for None, and others loop over whatever they get
    takes_system: bool
    takes_later_system: bool
    alternates: bool  # whether the user and the assistant must take turns


_known: WeakKeyDictionary[ChatTemplate, TemplateCapabilities] = WeakKeyDictionary()


def capabilities_of(template: ChatTemplate) -> TemplateCapabilities:
    if template not in _known:
        _known[template] = _probe(template)
    return _known[template]


def _probe(template: ChatTemplate) -> TemplateCapabilities:
    def rendered(messages: list[Json], **variables: Any) -> str:
        try:
            return template.render(messages, **variables)
        except ForerunError:
            return ""

    no_tools: list[Json] | None = None if rendered(_USE[:1]) or not rendered(_USE[:1], tools=[]) else []

    def takes(*roles: str) -> bool:
        text = rendered([{"role": role, "content": f"probe-{at}"} for at, role in enumerate(roles)], tools=no_tools)
        return all(f"probe-{at}" in text for at in range(len(roles)))

    text = rendered(_USE, tools=[_TOOL])
    native = "probe-tool" in text and "probe-result" in text
    form = next((form for sign, form in _FORMATS.items() if native and re.search(sign, text)), Generic())
    if "<|channel|>final<|message|>" in template.source and "to=functions.probe" in text:
        form = Harmony()
    written = [one for one in _THINKING if one.opener in template.source or one.closer in template.source]
    spelled = [one for one in _THINKING if one.opener in template.tokenizer.ids]
    return TemplateCapabilities(
        form,
        form.thinking or next(iter(written + spelled), None),
        thinks=bool(form.thinking or written),
        shows_definitions=isinstance(form, Generic) or "probe-definition" in text,
        no_tools=no_tools,
        takes_system=takes("system", "user"),
        takes_later_system=takes("system", "user", "assistant", "system", "user"),
        alternates=not (takes("user", "user") and takes("assistant", "user")),
    )
