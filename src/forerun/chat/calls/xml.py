"""The calls of Qwen3.5 and Qwen3-Coder: <tool_call><function=f><parameter=x>1</parameter></function></tool_call>.

A string is written bare, so only the schema tells "1" from 1.
"""

import json
import re
from contextlib import suppress

from forerun.chat.calls.arguments import PYTHON_WORDS, close_arguments, escaping, quoted
from forerun.chat.calls.base import Format, Tools, read_closer
from forerun.chat.conversation import Json
from forerun.chat.fragments import Output
from forerun.chat.reader import Reader, Reading
from forerun.chat.rules import GAP, Rules
from forerun.chat.schemas import Signature, kind_of

_PARAMETER, _END = "<parameter=", "</parameter>"
_ENDS = "\n" + _END, _END
_KEY = re.compile(r"[^<>\n]*")


class Xml(Format):
    opener, closer = "<tool_call>", "</tool_call>"
    markers = opener, closer

    def call_rule(self, rules: Rules, name: str, signature: Signature) -> str:
        def parameters(fields: Json) -> list[str]:
            return [
                rules.either(rules.text(f"{_PARAMETER}{key}>\n") + f" {_value_rule(rules, signature, part)} {GAP}")
                for key, part in fields.items()
            ]

        required, optional, others = signature.fields(signature.root)
        body = rules.members(parameters(required), parameters(optional))
        if others is not None and not required and not optional:
            body = rf"({rules.text(_PARAMETER)} /[^<>\n]+>\n/ {_value_rule(rules, signature, others)} {GAP})*"
        head = rules.text(f"<function={name}>")
        return f"{GAP} {head} {GAP} {body} {rules.text('</function>')} {GAP} {rules.text(self.closer)}"

    def read_call(self, reader: Reader, output: Output, tools: Tools) -> Reading[None]:
        if not (head := (yield from reader.spaced(*(f"<function={name}>" for name in tools)))):
            return
        output.call(name := head[len("<function=") : -1])
        output.arguments("{")
        signature, comma = tools[name], ""
        required, optional, others = signature.fields(signature.root)
        listed = required | optional
        while True:
            reader.taken()
            if (tag := (yield from reader.spaced(_PARAMETER, "</function>"))) == "</function>":
                output.arguments("}")
                reader.taken()
                yield from read_closer(reader, self.closer)
                return
            key = (yield from reader.run(_KEY)) if tag else ""
            if not (tag and (yield from reader.accept(">\n", ">"))):
                yield from close_arguments(reader, output, "}", f'{comma}"{quoted(key)[1:-1]}' if key else "")
                return
            output.arguments(f"{comma}{quoted(key)}: ")
            yield from _read_value(reader, output, signature.kinds(listed.get(key, others or {})))
            comma = ", "


def _value_rule(rules: Rules, signature: Signature, part: Json) -> str:
    kinds, branches = signature.kinds(part), list(signature.branches(part))
    if "string" not in kinds:
        allowed = [word for word, text in PYTHON_WORDS.items() if kind_of(json.loads(text)) in kinds]
        words = [] if any("enum" in branch for branch in branches) else map(rules.text, allowed)
        return f"{rules.either(rules.either(signature.rule(part)), *words)} {rules.text(_ENDS[0])}"
    values = [branch.get("enum") or ([None] if branch.get("type") == ["null"] else []) for branch in branches]
    if not values or not all(values):
        return rules.through(_END)
    texts = [one if isinstance(one, str) else json.dumps(one) for listed in values for one in listed]
    return rules.either(*(rules.text(text + _ENDS[0]) for text in texts))


def _read_value(reader: Reader, output: Output, kinds: set[str]) -> Reading[None]:
    if kinds == {"string"}:
        output.arguments('"')
        output.arguments('"' * bool((yield from reader.until(escaping(output.arguments), *_ENDS))))
        return
    pieces: list[str] = []
    yield from reader.until(pieces.append, *_ENDS)
    output.arguments(_typed("".join(pieces), kinds))


def _typed(text: str, kinds: set[str]) -> str:
    """As JSON: a value of one of the kinds if the text spells one, or else a string."""
    with suppress(ValueError, RecursionError):
        value = json.loads(spelled := PYTHON_WORDS.get(text.strip(), text.strip()))
        json.dumps(value, allow_nan=False)
        if "string" not in kinds or kind_of(value) in kinds - {"string"}:
            return spelled
    return quoted(text)
