"""HellaSwag in llama-perplexity's format: six lines a task, for the context, the answer (0 to 3) and four endings."""

import io
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from forerun.errors import InputError
from forerun.evaluation.choices import Task, mt19937_outputs
from forerun.evaluation.likelihood import Ending
from forerun.text.tokens import common_length

HEADING = "task\tacc_norm\t95% confidence interval"
_LINES = 6
_Z = 1.959963985  # 95% of a normal distribution lies within so many deviations


class Question(NamedTuple):
    line: int
    context: str
    endings: list[str]
    answer: int

    def task(self, encode: Callable[[str], list[int]]) -> Task:
        """The tokens count from where the endings part."""
        texts = [encode(f"{self.context} {ending}") for ending in self.endings]
        first = max(1, min(min(common_length(texts[0], text), len(text) - 1) for text in texts))
        return Task(self.line, [Ending(text, len(text) - first) for text in texts], self.answer)


def read(text: str) -> list[Question]:
    """Blank lines are passed over. Spaces at the ends of a text are part of it, as in the published tasks."""
    numbered = enumerate(io.StringIO(text, newline=None), 1)
    lines = [(number, line.removesuffix("\n")) for number, line in numbered if line.strip()]
    questions = []
    for start in range(0, len(lines), _LINES):
        (line, context), *rest = lines[start : start + _LINES]
        if rest and rest[0][1].strip() not in ("0", "1", "2", "3"):
            raise InputError(f"line {rest[0][0]} must be the number of a task's ending, 0 to 3, not {rest[0][1]!r:.40}")
        if len(rest) < _LINES - 1:
            raise InputError(f"the task at line {line} has {len(rest) + 1} lines, not {_LINES}")
        questions.append(Question(line, context, [ending for _, ending in rest[1:]], int(rest[0][1])))
    return questions


def select(questions: list[Question], count: int) -> list[Question]:
    """In the order of llama-perplexity as GCC builds it; another C++ library draws other numbers."""
    rest, words = list(questions), mt19937_outputs()
    return [rest.pop(_below(len(rest), words)) for _ in range(min(count, len(questions)))]


def _below(limit: int, words: Iterator[int]) -> int:
    """Lemire's way to an unbiased number."""
    return next(high for high, low in (divmod(word * limit, 1 << 32) for word in words) if low >= (1 << 32) % limit)


def interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for the share of right answers."""
    centre, reach = right + _Z**2 / 2, _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return max(0.0, centre - reach) / (count + _Z**2), (centre + reach) / (count + _Z**2)
