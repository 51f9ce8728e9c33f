"""Winogrande in llama-perplexity's format: CSV rows of an index, a sentence with a _, two choices, and 1 or 2."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from forerun.errors import InputError
from forerun.evaluation.choices import Task, mt19937_outputs
from forerun.evaluation.likelihood import Ending
from forerun.text.tokens import common_length

_COLUMNS = ("sentence", "option1", "option2", "answer")
_ANSWER = re.compile(r"([12])(?:[.,]0*)?(?:[eE]\+?0+)?")  # pandas and spreadsheets write 2.0, 2,0 or 2E+00
_SHORT_TAIL = 3


class Question(NamedTuple):
    line: int
    sentence: str
    choices: tuple[str, str]
    answer: int  # 0 or 1

    def task(self, encode: Callable[[str], list[int]]) -> Task:
        """What follows the choice counts, and the choice too if little does. The full stop tells nothing."""
        before, _, after = self.sentence.partition("_")
        texts = [encode(before + choice + after) for choice in self.choices]
        shared = common_length(*texts)
        long_tail = min(map(len, texts)) - shared > _SHORT_TAIL
        endings = []
        for text, choice in zip(texts, self.choices, strict=True):
            first = max(1, min(len(encode(before + choice)) if long_tail else shared, len(text) - 1))
            kept = text[:-1] if len(text) - first > 1 else text
            endings.append(Ending(kept, len(kept) - first))
        return Task(self.line, endings, self.answer)


def read(text: str) -> list[Question]:
    """Title rows and empty rows are passed over. A header may put the columns in any order."""
    rows = list(_rows(text))
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    width, places = 5, [1, 2, 3, 4]
    if set(_COLUMNS) <= set(header):
        width, places, rows = len(header), [header.index(name) for name in _COLUMNS], rows[1:]
    elif len(header) == width and not any(map(str.isdigit, header)) and "_" not in header[1]:
        rows = rows[1:]
    questions = []
    for line, cells in rows:
        if len(cells) <= max(places) or any(cells[width:]):
            raise InputError(f"line {line} must have {width} fields, but has {len(cells)}")
        sentence, first, second, answer = (cells[place] for place in places)
        if "_" not in sentence:
            raise InputError(f"line {line} has no _ for the choices in {sentence!r:.60}")
        if not (number := _ANSWER.fullmatch(answer)):
            raise InputError(f"line {line} must have the answer 1 or 2, not {answer!r:.40}")
        if not (first and second):
            raise InputError(f"line {line} has an empty choice")
        questions.append(Question(line, sentence, (first, second), int(number[1]) - 1))
    return questions


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline=None).readlines()
    start = next((index for index, line in enumerate(lines) if not _is_title(line)), 0)
    # Excel's first line may name the separator. Otherwise it follows the first field, an index or a column's name.
    found = re.match(r'"?sep=([,;\t|])', text, re.IGNORECASE) or re.search(
        r"([,;\t])", "".join(lines[start : start + 1])
    )
    reader, line = csv.reader(lines[start:], delimiter=found[1] if found else ",", skipinitialspace=True), start + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} is not valid CSV: {error}") from None


def _is_title(line: str) -> bool:
    """Whether it has too few fields for a header or a task, and no index that would make it a damaged task."""
    fields = [field.strip() for field in re.split(r"[,;\t|]", re.sub(r'"[^"]*"', "text", line))]
    return sum(map(bool, fields)) < len(_COLUMNS) and not fields[0].isdigit()


def select(questions: list[Question], count: int) -> list[Question]:
    """All in their order, or those that llama-perplexity draws, in single precision as it does."""
    if not 0 < count < len(questions):
        return questions
    rest, chosen = list(questions), []
    for _, word in zip(range(count), mt19937_outputs(), strict=False):
        index = min(int(np.float32(word) / 2**32 * len(rest)), len(rest) - 1)
        rest[index], rest[-1] = rest[-1], rest[index]
        chosen.append(rest.pop())
    return chosen
