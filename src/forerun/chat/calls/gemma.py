"""Gemma 4's calls: <|tool_call>call:f{city:<|"|>Oslo<|"|>,days:2}<tool_call|>. Nothing in a string is escaped."""

import json
import re

from forerun.chat.calls.arguments import Notation, escaping, quoted
from forerun.chat.calls.base import Format, Thinking, Tools, read_closer
from forerun.chat.conversation import Json
from forerun.chat.fragments import Output
from forerun.chat.reader import Reader, Reading, Sink
from forerun.chat.rules import Rules
from forerun.chat.schemas import Signature

_QUOTE = '<|"|>'
_KEY = re.compile(r"[^:{}<,]*")
_BARE = re.compile(r"[^:{}<,\s]([^:{}<,]*[^:{}<,\s])?")


class _Notation(Notation):
    quotes = (_QUOTE,)

    def read_string(self, reader: Reader, sink: Sink, quote: str) -> Reading[bool]:
        return bool((yield from reader.until(escaping(sink), quote)))

    def read_key(self, reader: Reader) -> Reading[str]:
        if key := (yield from super().read_key(reader)):
            return key
        key = (yield from reader.run(_KEY)).strip()
        return key and quoted(key)


class Gemma(Format):
    opener, closer = "<|tool_call>", "<tool_call|>"
    markers = opener, closer, _QUOTE, "<|channel>", "<channel|>"
    thinking = Thinking("<|channel>thought", "<channel|>", ("\n", "\n", ""))
    prose_is_reasoning = True

    def call_rule(self, rules: Rules, name: str, signature: Signature) -> str:
        arguments = _Values(rules, signature).object(signature.root)
        return f"{rules.text(f'call:{name}')} {arguments} {rules.text(self.closer)}"

    def read_call(self, reader: Reader, output: Output, tools: Tools) -> Reading[None]:
        head = yield from reader.spaced(*(f"call:{name}{{" for name in tools))
        if head and (yield from _Notation().read_object(reader, output, head[len("call:") : -1])):
            yield from read_closer(reader, self.closer)


class _Values:
    """The rules for the parts of one schema."""

    def __init__(self, rules: Rules, signature: Signature) -> None:
        self._rules, self._signature = rules, signature
        self._names: dict[str, str] = {}

    def value(self, part: Json) -> str:
        if (key := json.dumps(part)) not in self._names:
            name = self._names[key] = self._rules.reserve()
            bodies = [body for branch in [*self._signature.branches(part)] or [{}] for body in self._bodies(branch)]
            self._rules.define(name, " | ".join(bodies))
        return self._names[key]

    def object(self, part: Json) -> str:
        def members(fields: Json) -> list[str]:
            return [f"{self._rules.text(_key(key))} {self.value(one)}" for key, one in fields.items()]

        required, optional, others = self._signature.fields(part)
        if others is None or required or optional:
            return '"{" ' + self._rules.members(members(required), members(optional), '","') + ' "}"'
        return '"{" ' + _listed(rf"/[^:{{}}<,\s][^:{{}}<,]*:/ {self.value(others)}") + ' "}"'

    def _bodies(self, part: Json) -> list[str]:
        rules = self._rules
        if "enum" in part:
            return [rules.text(_written(value)) for value in part["enum"]]
        bodies = []
        for kind in sorted(self._signature.kinds(part)):
            if kind == "string":
                bodies.append(rules.text(_QUOTE) + " " + rules.through(_QUOTE))
            elif kind == "object":
                bodies.append(self.object(part))
            elif kind == "array":
                bodies.append(f'"[" {_listed(self.value(part.get("items", {})))} "]"')
            else:
                bounds = {key: value for key, value in part.items() if key.lower().endswith(("minimum", "maximum"))}
                if kind != "integer" or "number" not in self._signature.kinds(part):
                    bodies.append(rules.either(self._signature.rule(bounds | {"type": kind})))
        return bodies


def _listed(item: str) -> str:
    return f'({item} ("," {item})*)?'


def _key(key: str) -> str:
    return f"{key if _BARE.fullmatch(key) else _written(key)}:"


def _written(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(_key(key) + _written(one) for key, one in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)
