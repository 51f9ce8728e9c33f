"""Turns one reply's text into fragments as it comes."""

from forerun.chat.calls.base import Format, Plan
from forerun.chat.fragments import Fragment, Output
from forerun.chat.reader import Reader


class Parser:
    """The fragments do not depend on how the text is cut up, other than in where their own texts are cut."""

    def __init__(self, form: Format, plan: Plan, after_marker: bool) -> None:
        self._reader, self._output = Reader(), Output(calls_expected=bool(plan.tools))
        if after_marker and plan.apart:
            self._output.marker()
        self._reading = form.read_reply(self._reader, self._output, plan)

    def push(self, text: str) -> list[Fragment]:
        self._reader.feed(text, ended=False)
        next(self._reading, None)
        return self._output.take()

    def flush(self) -> list[Fragment]:
        self._reader.feed("", ended=True)
        next(self._reading, None)
        self._output.finish()
        return self._output.take()
