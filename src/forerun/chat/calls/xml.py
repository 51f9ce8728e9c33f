"""Calls that put each argument between tags: Qwen3.5's, Qwen3-Coder's and LFM3's, and GLM's.

A string is written bare, so only the schema tells "1" from 1.
"""

import json
import re
from contextlib import suppress

from forerun.chat.calls.arguments import PYTHON_WORDS, close_arguments, escaping, python_words, quoted
from forerun.chat.calls.base import Format, Tools, read_closer, read_row
from forerun.chat.conversation import Json
from forerun.chat.fragments import Output
from forerun.chat.reader import Reader, Reading
from forerun.chat.rules import GAP, Rules
from forerun.chat.schemas import Signature, kind_of


class Xml(Format):
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>"""

    opener, closer = "<tool_call>", "</tool_call>"
    markers: tuple[str, ...] = opener, closer
    head, tail = "<function={}>", "</function>"
    key_opener = "<parameter="
    key_closers: tuple[str, ...] = (">",)  # blanks may stand between them
    key_character = r"[^<>\n]"
    value_closer = "</parameter>"
    padding = "\n"  # on both sides of a value

    def call_rule(self, rules: Rules, name: str, signature: Signature) -> str:
        first, *rest = *self.key_closers[:-1], self.key_closers[-1] + self.padding
        rest_rule = "".join(f" {GAP} {rules.text(closer)}" for closer in rest)

        def parameter(key_rule: str, part: Json) -> str:
            return rules.either(f"{key_rule}{rest_rule} {self._value_rule(rules, signature, part)} {GAP}")

        def parameters(fields: Json) -> list[str]:
            return [parameter(rules.text(self.key_opener + key + first), part) for key, part in fields.items()]

        required, optional, others = signature.fields(signature.root)
        body = rules.members(parameters(required), parameters(optional))
        if others is not None and not required and not optional:
            body = parameter(f"{rules.text(self.key_opener)} /{self.key_character}+/ {rules.text(first)}", others) + "*"
        closer = f" {GAP} {rules.text(self.closer)}" if self.closer else ""
        return f"{GAP} {rules.text(self.head.format(name))} {GAP} {body} {rules.text(self.tail)}{closer}"

    def read_call(self, reader: Reader, output: Output, tools: Tools) -> Reading[None]:
        names = {self.head.format(name): name for name in tools}
        if not (head := (yield from reader.spaced(*names))):
            return
        output.call(names[head])
        output.arguments("{")
        signature, comma = tools[names[head]], ""
        required, optional, others = signature.fields(signature.root)
        listed = required | optional
        while True:
            reader.taken()
            if (tag := (yield from reader.spaced(self.key_opener, self.tail))) == self.tail:
                output.arguments("}")
                reader.taken()
                if self.closer:
                    yield from read_closer(reader, self.closer)
                return
            key = (yield from reader.run(re.compile(self.key_character + "*"))) if tag else ""
            if not (tag and (yield from read_row(reader, *self.key_closers))):
                yield from close_arguments(reader, output, "}", f'{comma}"{quoted(key)[1:-1]}' if key else "")
                return
            yield from reader.accept(self.padding)
            output.arguments(f"{comma}{quoted(key)}: ")
            yield from self._read_value(reader, output, signature.kinds(listed.get(key, others or {})))
            comma = ", "

    def _value_rule(self, rules: Rules, signature: Signature, part: Json) -> str:
        kinds, branches, end = signature.kinds(part), list(signature.branches(part)), self.padding + self.value_closer
        if "string" not in kinds:
            words = map(rules.text, python_words(signature, part))
            return f"{rules.either(rules.either(signature.rule(part)), *words)} {rules.text(end)}"
        values = [branch.get("enum") or ([None] if branch.get("type") == ["null"] else []) for branch in branches]
        if not values or not all(values):
            return rules.through(self.value_closer)
        texts = [one if isinstance(one, str) else json.dumps(one) for listed in values for one in listed]
        return rules.either(*(rules.text(text + end) for text in texts))

    def _read_value(self, reader: Reader, output: Output, kinds: set[str]) -> Reading[None]:
        ends = self.padding + self.value_closer, self.value_closer
        if kinds == {"string"}:
            output.arguments('"')
            output.arguments('"' * bool((yield from reader.until(escaping(output.arguments), *ends))))
            return
        pieces: list[str] = []
        yield from reader.until(pieces.append, *ends)
        output.arguments(_typed("".join(pieces), kinds))


class Glm(Xml):
    """<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>"""

    head, tail, closer = "{}", "</tool_call>", ""
    key_opener, key_closers = "<arg_key>", ("</arg_key>", "<arg_value>")
    value_closer, padding = "</arg_value>", ""
    markers = Xml.opener, tail, key_opener, *key_closers, value_closer


def _typed(text: str, kinds: set[str]) -> str:
    """As JSON: a value of one of the kinds if the text spells one, or else a string."""
    with suppress(ValueError, RecursionError):
        value = json.loads(spelled := PYTHON_WORDS.get(text.strip(), text.strip()))
        json.dumps(value, allow_nan=False)
        if "string" not in kinds or kind_of(value) in kinds - {"string"}:
            return spelled
    return quoted(text)
