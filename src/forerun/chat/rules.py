"""Builds a grammar in llguidance's Lark.

Its lexer takes the longest match and never goes back. So a stretch of free text and the marker that ends it are one
lexeme, which can go no further than that marker.
"""

import re
from collections.abc import Mapping, Sequence

BLANKS = r"[ \t\n]{0,8}"  # bounded, or a model can pad for ever
GAP = r"/[ \t\n]{1,8}/?"
_ANY = "(?s:.*)"
_MOST_FLAGS = 64  # the bits of a rule's parameter


def escaped(text: str) -> str:
    """As a regular expression."""
    return re.sub(r"[^A-Za-z0-9_]", lambda found: rf"\U{ord(found[0]):08X}", text)


class Rules:
    """Methods return expressions. `controls` are the markers that only their own token can spell, with its id."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._split = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})").split
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by body

    def grammar(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._lines, ""])

    def reserve(self) -> str:
        """A name for `define`, so that a rule can refer to itself."""
        self._lines.append("")
        return f"rule{len(self._lines)}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def either(self, *bodies: str) -> str:
        if (body := " | ".join(bodies)) not in self._names:
            self._names[body] = self.define(self.reserve(), body)
        return self._names[body]

    def text(self, text: str) -> str:
        parts = filter(None, self._split(text))
        return " ".join(f"<[{self._controls[one]}]>" if one in self._controls else f"/{escaped(one)}/" for one in parts)

    def spaced(self, marker: str) -> str:
        """A marker after any blanks, as one lexeme, since free text could begin with them as well."""
        first = next(filter(None, self._split(marker)))
        if first in self._controls:
            return self.text(marker)
        return f"/{BLANKS}{escaped(first)}/ {self.text(marker[len(first) :])}"

    def free(self, without: str = "", unless: Sequence[str] = ()) -> str:
        """Any text that lacks a marker, and begins with none of the patterns."""
        return self._lexeme("(?s:.+)", [*unless, _ANY + escaped(without)] if without else unless) + "?"

    def through(self, marker: str, unless: Sequence[str] = ()) -> str:
        """Such a text, and then the marker."""
        if marker in self._controls:
            return f"{self.free(marker, unless)} {self.text(marker)}"
        return self._lexeme(_ANY + escaped(marker), [*unless, f"{_ANY}{escaped(marker)}(?s:.)"])

    def members(self, required: Sequence[str], optional: Sequence[str], separator: str = "") -> str:
        """Each of the required once, and each of the optional at most once, in any order."""
        every = [*required, *optional]
        if not every:
            return '""'
        if len(every) > _MOST_FLAGS:
            more = f"({separator} {self.either(*optional)})*" if optional else ""
            return f"{f' {separator} '.join(required)} {more}" if required else f"({self.either(*optional)} {more})?"
        first, rest = self.reserve(), self.reserve()
        done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        for name, before in (first, ""), (rest, separator):
            steps = [f"{before} {one} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(every)]
            self.define(f"{name}::_", "\n  | ".join([done, *steps]))
        return f"{first}::0x0"

    def _lexeme(self, pattern: str, unless: Sequence[str]) -> str:
        body = " & ".join([f"/{pattern}/", *(f"~/{start}{_ANY}/" for start in unless)])
        if body not in self._names:
            self._names[body] = self.define(self.reserve().upper(), body)
        return self._names[body]
