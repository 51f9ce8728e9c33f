"""Reads what the user types, with line editing on a terminal."""

import io
import logging
import os
import shutil
import stat
import sys
from collections.abc import Callable
from typing import TextIO

from forerun.cli.terminal import Terminal
from forerun.formats.text import STDIN, read_lines
from forerun.text.vocabulary import SURROGATE

log = logging.getLogger(__name__)


class Keyboard:
    def __init__(self, terminal: Terminal, *, multiline: bool, simple: bool, raw: bool) -> None:
        """A final / submits an input that is `multiline` or `raw`. In an ordinary chat it is text."""
        self._terminal, self._multiline = terminal, multiline
        self._marks = ("/", "\\") if multiline or raw else ("\\",)
        self._edits = not simple and sys.stdin.isatty() and sys.stdout.isatty()
        self._read_line = self._editor() if self._edits else self._plain_line
        if _is_a_file(sys.stdin):  # it can be read ahead, as any text file is
            lines = read_lines(STDIN, sys.maxsize)
            self._read_line = lambda: next(lines, None)
        self._at_start = True

    def read(self) -> str | None:
        """One input, or None at the end of input. A final \\ does what Return does not."""
        lines, start, warned = list[str](), self._terminal.line, False
        while True:
            try:
                if (line := self._read_line()) is None:
                    break
            except KeyboardInterrupt:
                # Only the editor can tell a half-typed line from an empty one, which ends the run.
                if not lines and (warned or self._edits or not sys.stdin.isatty()):
                    raise
                lines, warned = [], not lines
                self._terminal.write("\n" * (not self._edits) + start)
                continue
            if line != (line := SURROGATE.sub("\ufffd", line)):
                log.warning("the input is not valid UTF-8: some bytes are read as U+FFFD")
            lines.append(line[:-1] if line.endswith(self._marks) else line)
            if line.endswith("/") or line.endswith("\\") == self._multiline:
                break
        return "\n".join(lines) if lines else None

    def _plain_line(self) -> str | None:
        with self._terminal.colour("input"):
            line = sys.stdin.buffer.readline().decode(errors="surrogateescape")
        if self._at_start:
            line, self._at_start = line.removeprefix("\ufeff"), False
        return line.removesuffix("\n").removesuffix("\r") if line else None

    def _editor(self) -> Callable[[], str | None]:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.filters import Condition
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output.vt100 import Vt100_Output
        from prompt_toolkit.styles import Style
        from prompt_toolkit.utils import get_cwidth

        colours = {"": "ansigreen bold", "prompt": "ansidefault nobold"} if self._terminal.coloured else {}
        output = Vt100_Output.from_pty(sys.stdout)
        output.enable_cpr = False  # only menus need the cursor's position, and not every terminal tells it
        keys = KeyBindings()
        session = PromptSession[str](style=Style.from_dict(colours), output=output, key_bindings=keys)
        half_typed = Condition(lambda: bool(session.default_buffer.text))
        keys.add("c-c", filter=half_typed)(lambda event: event.current_buffer.reset())

        def read_line() -> str | None:
            # The editor draws whole lines, so it takes over the text that the input continues.
            start = self._terminal.line.expandtabs()
            rows = max(get_cwidth(start) - 1, 0) // shutil.get_terminal_size().columns
            self._terminal.write("\r" + "\x1b[A" * rows)
            self._terminal.line = ""
            try:
                return session.prompt(start)
            except EOFError:
                return None

        return read_line


def _is_a_file(stream: TextIO) -> bool:
    try:
        return stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except io.UnsupportedOperation:
        return False
