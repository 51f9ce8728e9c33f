"""Reads text that is still arriving. Each step is a generator, which pauses until the text settles its result."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], None]

_BLANKS = re.compile(r"\s*")


class Reader:
    """It never goes back, and keeps unread no more than the start of a marker, so its time is linear."""

    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._taken: list[str] = []
        self.cut = False  # whether the text has ended where more of it would have mattered

    def feed(self, text: str, ended: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, ended

    def taken(self) -> str:
        """What has been read since the last time that this was asked, other than by `until`."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def keep(self, text: str) -> None:
        self._taken.append(text)

    def accept(self, *options: str) -> Reading[str]:
        """Reads the longest of the options that comes next, if any does."""
        while any(self._may_become(option, self._at) for option in options):
            if self._ended:
                self.cut = True
                break
            yield
        found = max((option for option in options if self._text.startswith(option, self._at)), key=len, default="")
        self._taken.append(self._advance(self._at + len(found)))
        return found

    def spaced(self, *options: str) -> Reading[str]:
        """Likewise, after any blanks."""
        yield from self.run(_BLANKS)
        return (yield from self.accept(*options))

    def run(self, characters: re.Pattern[str] = _BLANKS) -> Reading[str]:
        """Reads all that a pattern of the form `[...]*` matches."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            pieces.append(self._advance(match.end() if match else self._at))
            if self._at < len(self._text) or self._ended:
                self.cut |= self._at == len(self._text)
                self._taken += pieces
                return "".join(pieces)
            yield

    def until(self, sink: Sink, *markers: str) -> Reading[str]:
        """Hands on the text before the first of the markers, and returns that marker, or "" at the end."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        reach = max(map(len, markers), default=0)
        while not (match := pattern.search(self._text, self._at)):
            end = len(self._text)
            if self._ended:
                self.cut = True
                sink(self._advance(end))
                return ""
            starts = range(max(self._at, end - reach + 1), end)
            sink(self._advance(next((at for at in starts if any(self._may_become(one, at) for one in markers)), end)))
            yield
        sink(self._advance(match.start()))
        return self._advance(match.end())

    def _may_become(self, option: str, at: int) -> bool:
        return len(self._text) - at < len(option) and option.startswith(self._text[at:])

    def _advance(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        return text
