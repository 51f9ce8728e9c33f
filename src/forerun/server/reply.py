"""A chat reply as a row of parts: reasoning, content and tool calls. Each dialect spells the parts its own way."""

import secrets
import string
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from forerun.chat.parser import Parser
from forerun.server.run import Update


def new_id(prefix: str) -> str:
    return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(24))


@dataclass(eq=False)
class Part:
    index: int
    kind: Literal["reasoning", "content", "call"]
    name: str = ""  # of a call's tool
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    what: Literal["open", "text", "close"]
    part: Part
    text: str = ""


class Reply:
    def __init__(self, parser: Parser) -> None:
        self._parser = parser
        self.parts: list[Part] = []
        self.reasoning_tokens = 0

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    def text(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def take(self, update: Update) -> list[Change]:
        changes: list[Change] = []
        for kind, text in self._parser.flush() if update.last else self._parser.push(update.text):
            if kind != "arguments" and (kind == "call" or not self.parts or self.parts[-1].kind != kind):
                changes += [Change("close", part) for part in self.parts[-1:]]
                self.parts.append(Part(len(self.parts), kind, text if kind == "call" else ""))
                changes.append(Change("open", self.parts[-1]))
            if kind != "call":
                self.parts[-1].pieces.append(text)
                changes.append(Change("text", self.parts[-1], text))
        if self.parts and self.parts[-1].kind == "reasoning":
            self.reasoning_tokens += len(update.tokens)
        return changes + [Change("close", part) for part in self.parts[-1:] if update.last]
