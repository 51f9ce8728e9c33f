"""What `run` shows: the text on stdout, and llama.cpp's timing report."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from forerun.engine.request import Timings

log = logging.getLogger(__name__)

Kind = Literal["prompt", "input", "output", "drafted", "aside"]

_COLOURS = {"prompt": "\x1b[33m", "input": "\x1b[1;32m", "drafted": "\x1b[34m", "aside": "\x1b[2m"}
_LONGEST_LINE = 2000  # characters that are remembered


class Terminal:
    def __init__(self, colour: str) -> None:
        self.coloured = colour == "on" or (colour == "auto" and sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
        # Unasked, colour must not speckle the answer.
        self._colours = {kind: code for kind, code in _COLOURS.items() if kind != "drafted" or colour == "on"}
        self.line = ""  # what stands before the cursor
        self._in_aside = False

    def write(self, text: str, kind: Kind = "output") -> None:
        if text:
            self.line = (self.line + text).rpartition("\n")[2][-_LONGEST_LINE:]
            with self.colour(kind):
                _put(text)

    def end_line(self) -> None:
        self.write("\n" if self.line else "")

    def write_aside(self, text: str) -> None:
        """Reasoning is dim on a terminal. Where stdout is a pipe or a file, it goes to stderr."""
        self._in_aside = True
        if sys.stdout.isatty():
            self.write(text, "aside")
        elif log.isEnabledFor(logging.INFO):
            print(text, end="", file=sys.stderr, flush=True)

    def end_aside(self) -> None:
        if self._in_aside:
            self.write_aside("\n\n")
            self._in_aside = False

    @contextmanager
    def colour(self, kind: Kind) -> Iterator[None]:
        if not self.coloured or kind not in self._colours:
            yield
            return
        _put(self._colours[kind])
        try:
            yield
        finally:
            _put("\x1b[0m")


def _put(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def timing_report(load_seconds: float, turns: Sequence[Timings]) -> str:
    def line(name: str, ms: float, count: int, unit: str) -> str:
        rates = f"{ms / max(count, 1):8.2f} ms per token, {1e3 * count / ms if ms else 0:8.2f} tokens per second"
        return f"{name:>16} = {ms:10.2f} ms / {count:5d} {unit:6} ({rates})"

    prompt_ms, prompt_n = sum(turn.prompt_ms for turn in turns), sum(turn.prompt_n for turn in turns)
    # A reply's first token comes out of its prompt's step.
    eval_ms, eval_n = sum(turn.predicted_ms for turn in turns), sum(max(turn.predicted_n - 1, 0) for turn in turns)
    lines = [
        f"{'load time':>16} = {1e3 * load_seconds:10.2f} ms",
        line("prompt eval time", prompt_ms, prompt_n, "tokens"),
        line("eval time", eval_ms, eval_n, "runs"),
        f"{'total time':>16} = {prompt_ms + eval_ms:10.2f} ms / {prompt_n + eval_n:5d} tokens",
    ]
    if drafted := sum(turn.draft_n for turn in turns):
        accepted = sum(turn.draft_n_accepted for turn in turns)
        lines.append(
            f"{'draft acceptance':>16} = {accepted / drafted:10.5f} ({accepted} accepted / {drafted} generated)"
        )
    return "\n".join(lines)
