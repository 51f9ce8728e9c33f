"""What a job has done: a bar on a terminal, a line now and then in a log, and the totals."""

import logging
import time
from dataclasses import dataclass

from rich import progress
from rich.console import Console

from forerun.batch.results import Result

_log = logging.getLogger(__name__)

_SECONDS_A_LINE = 10
_LOGGED_ERRORS = 10


@dataclass
class Totals:
    rows: int
    resumed: int  # done by an earlier run, whose tokens are not counted
    answered: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        rows = f"{self.resumed + self.answered + self.failed:,} of {self.rows:,} rows in {self.seconds:,.1f} s"
        tokens = f"{self.prompt_tokens:,} prompt tokens ({self.cached_tokens:,} reused), {self.completion_tokens:,} new"
        return f"{rows}, {self.failed:,} failed{f', {self.resumed:,} done before' * bool(self.resumed)}; {tokens}"


class Progress:
    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self._started, self._logged = time.monotonic(), 0.0
        console = Console(stderr=True)
        columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
        shown = console.is_terminal and _log.isEnabledFor(logging.INFO)
        self._bar = progress.Progress(*columns, console=console, transient=True, disable=not shown)
        self._task = self._bar.add_task("Rows", total=totals.rows, completed=totals.resumed)
        self._bar.start()

    def count(self, result: Result) -> None:
        totals = self.totals
        totals.answered += not result.error
        totals.failed += bool(result.error)
        totals.prompt_tokens += result.prompt_tokens
        totals.cached_tokens += result.cached_tokens
        totals.completion_tokens += result.completion_tokens
        totals.seconds = time.monotonic() - self._started
        if result.error and totals.failed <= _LOGGED_ERRORS:
            _log.warning("%s", result.error)
        self._bar.advance(self._task)
        if self._bar.disable and totals.seconds >= self._logged + _SECONDS_A_LINE:
            self._logged = totals.seconds
            _log.info("%s", totals)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
        _log.info("%s", self.totals)
