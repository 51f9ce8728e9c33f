"""The parts of a reply, as they become known."""

from typing import Literal, NamedTuple

Prose = Literal["reasoning", "content"]


class Fragment(NamedTuple):
    """A "call" begins a tool call, and its text is the tool's name.

    The texts of its "arguments" add up to a JSON object, unless the reply was cut off among them.
    """

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class Output:
    """Collects fragments, without the blanks that stand next to a marker."""

    def __init__(self, calls_expected: bool) -> None:
        self._calls_expected = calls_expected
        self._fragments: list[Fragment] = []
        self._blanks: list[str] = []  # held until it is known whether a marker follows
        self._kind: Prose = "content"  # of those blanks
        self._after_marker = False
        self.muted = False  # where only calls may come, any other text is the markup of one that was cut off

    def prose(self, kind: Prose, text: str) -> None:
        if self.muted or not (text := text.lstrip() if self._after_marker else text):
            return
        self._after_marker, self._kind = False, kind
        body = text.rstrip() if kind == "reasoning" or self._calls_expected else text
        if body:
            self._fragments.append(Fragment(kind, "".join(self._blanks) + body))
            self._blanks.clear()
        self._blanks.append(text[len(body) :])

    def content(self, text: str) -> None:
        self.prose("content", text)

    def marker(self) -> None:
        self._blanks.clear()
        self._after_marker = True

    def call(self, name: str) -> None:
        self.marker()
        self._fragments.append(Fragment("call", name))

    def arguments(self, text: str) -> None:
        if text:
            self._fragments.append(Fragment("arguments", text))

    def finish(self) -> None:
        if blanks := "".join(self._blanks):
            self._fragments.append(Fragment(self._kind, blanks))
        self._blanks.clear()

    def take(self) -> list[Fragment]:
        fragments, self._fragments = self._fragments, []
        return fragments
