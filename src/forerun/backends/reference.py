"""The slow, clear twin of every op, in NumPy. It quantises no activations and makes no promise about bits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.graph import ops
from forerun.graph.backend import PAGE_TOKENS, BackendOptions, pages_for
from forerun.graph.batch import Batch, Span
from forerun.graph.ops import Floats, Op
from forerun.graph.program import Program


class ReferenceBackend:
    """Keeps keys and values as float32, whatever the options say."""

    arithmetic = "reference"

    def __init__(self, program: Program, options: BackendOptions) -> None:
        self._program = program
        self.page_count = 16 * pages_for(options.n_ctx)
        self._columns: dict[Op, slice] = {}  # of a cell, which holds each layer's keys and then its values
        width = 0
        for op, state in program.states.items():
            self._columns[op] = slice(width, width := width + 2 * state.heads * state.head_size)
        self._pages: dict[int, Floats] = defaultdict(lambda: np.zeros((PAGE_TOKENS, width), np.float32))

    def run(self, batch: Batch) -> Floats:
        return np.concatenate([self._run_span(span) for span in batch])

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source].copy()

    def page(self, index: int) -> NDArray[np.uint8]:
        return self._pages[index].reshape(-1).view(np.uint8)

    def move_cells(self, pages: Sequence[int], source: int, target: int, deltas: Sequence[int]) -> None:
        for index, delta in enumerate(deltas):
            cell = self._cell(pages, target + index)
            cell[:] = self._cell(pages, source + index)
            for op, state in self._program.states.items():
                if state.rotation:
                    keys = cell[self._columns[op]].reshape(2, state.heads, state.head_size)[:1]
                    keys[:] = _rope(keys, np.array([delta]), replace(state.rotation, scale=1.0))

    def _cell(self, pages: Sequence[int], index: int) -> Floats:
        cell: Floats = self._pages[pages[index // PAGE_TOKENS]][index % PAGE_TOKENS]
        return cell

    def _run_span(self, span: Span) -> Floats:
        positions = np.arange(span.start, span.end) - span.sequence.lag
        values: dict[Op, Floats] = {}
        for op in self._program.ops:
            match op:
                case ops.Embed(table):
                    y = table.to_float()[list(span.tokens)] if span.embeddings is None else span.embeddings
                case ops.RMSNorm(x, weight, epsilon):
                    runs = values[x].reshape(-1, len(weight))
                    y = runs / np.sqrt(np.mean(runs**2, axis=1, keepdims=True) + epsilon) * weight
                case ops.MatMul(x, matrix, bias):
                    y = values[x] @ matrix.to_float().T + (0 if bias is None else bias)
                case ops.Rope(x, head_size, rotation):
                    y = _rope(values[x].reshape(len(positions), -1, head_size), positions, rotation)
                case ops.Attention(query, key, value):
                    y = self._attend(op, span.sequence.pages, span.start, values[query], values[key], values[value])
                case ops.SwiGLU(gate, up):
                    y = values[gate] / (1 + np.exp(-values[gate])) * values[up]
                case ops.Add(left, right):
                    y = values[left] + values[right]
                case _:
                    raise NotImplementedError(type(op).__name__)
            values[op] = y.reshape(len(positions), op.width).astype(np.float32)
        return values[self._program.ops[-1]][list(span.outputs)]

    def _attend(
        self, op: ops.Attention, pages: list[int], start: int, query: Floats, key: Floats, value: Floats
    ) -> Floats:
        rows, end = len(query), start + len(query)
        cells = [self._cell(pages, index)[self._columns[op]].reshape(2, -1) for index in range(end)]
        for cell, pair in zip(cells[start:], np.stack([key, value], axis=1), strict=True):
            cell[:] = pair
        heads = self._program.states[op].heads
        keys, values = np.stack(cells, axis=1).reshape(2, end, heads, op.head_size)
        # r: row, t: token, h: key head, g: query head within its group, d: dimension
        scores = np.einsum("rhgd,thd->hgrt", query.reshape(rows, heads, -1, op.head_size), keys) * op.scale
        scores[..., np.arange(end) > np.arange(start, end)[:, None]] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed: Floats = np.einsum("hgrt,thd->rhgd", weights / weights.sum(axis=-1, keepdims=True), values)
        return mixed


def _rope(heads: Floats, positions: np.ndarray, rotation: ops.Rotation) -> Floats:
    pairs = np.arange(len(rotation.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rotation.interleaved else (pairs, pairs + len(pairs))
    turns = rotation.scale * np.exp(1j * positions[:, None, None] * rotation.frequencies)
    turned = (heads[..., first] + 1j * heads[..., second]) * turns
    result = heads.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result
