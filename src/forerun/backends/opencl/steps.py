"""A batch as one upload: a record for each row, then page tables and floats, which the records give the offsets of."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from forerun.graph.batch import Span
from forerun.graph.layout import pages_for
from forerun.graph.ops import Floats
from forerun.graph.prompt import EMBEDDED

# The columns of a record, as in `Row` of common.cl.
_TOKEN = 0
_POSITION = slice(1, 4)
_CELL = 4  # its index in the sequence
_ORIGIN = 5  # where a cell that is being moved comes from
_PAGES = 6
_SEES = 7  # the cells before this one
_BEFORE = 8  # rows of its span
_LEFT = 9  # those from it on
_OUTPUT = 10  # record n names the row of output n
_FLOATS = 11  # an offset for each kind, or 0
_WIDTH = 14


class Kind(IntEnum):
    GIVEN = 0  # a row in place of a token
    SCALES = 1
    CARRIED = 2  # from the layers before, which ran on the CPU


class _Upload:
    def __init__(self, rows: int) -> None:
        self.records = np.zeros((rows, _WIDTH), np.int32)
        self._parts, self._size = [self.records.reshape(-1)], self.records.size

    def add(self, values: ArrayLike, kind: type) -> int:
        """Returns their offset."""
        self._parts.append(np.ascontiguousarray(values, kind).reshape(-1).view(np.int32))
        offset, self._size = self._size, self._size + self._parts[-1].size
        return offset

    def add_rows(self, rows: Floats) -> NDArray[np.intp]:
        first = self.add(rows, np.float32)
        return np.arange(first, first + rows.size, rows.shape[1])

    def whole(self) -> NDArray[np.int32]:
        return np.concatenate(self._parts)


def describe(spans: Sequence[Span], outputs: Sequence[int], carried: Floats | None) -> NDArray[np.int32]:
    upload, top = _Upload(sum(len(span.tokens) for span in spans)), 0
    for span in spans:
        records, cells = upload.records[top : (top := top + len(span.tokens))], np.arange(span.start, span.end)
        records[:, _TOKEN] = span.tokens if span.embeddings is None else EMBEDDED
        records[:, _POSITION] = cells[:, None] - span.lag if span.places is None else span.places
        records[:, _CELL], records[:, _SEES] = cells, np.maximum(cells + 1, span.sight)
        records[:, _BEFORE], records[:, _LEFT] = cells - span.start, span.end - cells
        count = pages_for(max(span.end, span.sight))
        records[:, _PAGES] = upload.add(np.transpose([table[:count] for table in span.sequence.tables]), np.int32)
        if span.embeddings is not None:
            records[:, _FLOATS + Kind.GIVEN] = upload.add_rows(span.embeddings)
        if span.sequence.scales:
            records[:, _FLOATS + Kind.SCALES] = upload.add(span.sequence.scales, np.float32)
    upload.records[: len(outputs), _OUTPUT] = outputs
    if carried is not None:
        upload.records[:, _FLOATS + Kind.CARRIED] = upload.add_rows(carried)
    return upload.whole()


def describe_move(
    pages: Sequence[int], groups: int, source: int, target: int, deltas: Sequence[int]
) -> NDArray[np.int32]:
    upload, offsets = _Upload(len(deltas)), np.arange(len(deltas))
    upload.records[:, _POSITION] = np.array(deltas)[:, None]
    upload.records[:, _ORIGIN], upload.records[:, _CELL] = source + offsets, target + offsets
    upload.records[:, _PAGES] = upload.add(np.repeat(pages, groups), np.int32)
    return upload.whole()
