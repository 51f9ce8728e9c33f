"""Turns the offloaded parts of a program into kernel launches."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from forerun.backends.fusion import IDENTITY, Products, Stage, fuse, profile_name, results, weights_of
from forerun.backends.opencl.device import FUNCTIONS, Device, Source, source
from forerun.backends.opencl.launches import Argument, Grid, Launch, Memory, padded, rounded
from forerun.backends.opencl.matrices import FIELDS, TILE, product_grid, source_for
from forerun.backends.opencl.steps import Kind
from forerun.backends.opencl.store import Store
from forerun.backends.partition import Part
from forerun.formats.gguf import Tensor
from forerun.graph import ops
from forerun.graph.backend import BackendOptions
from forerun.graph.ops import Function, Op
from forerun.graph.program import Program

_ROWS = source("rows")
_OUTPUT_BYTES = 64 << 20  # the logits of a step with many outputs are made in pieces of this size
# These read a row's record, so they come before the rows that want no output are dropped.
_PLACED = ops.Lookup | ops.Given | ops.Scales | ops.Rope | ops.ScaleByPosition | ops.Cells | ops.Attention
_ROW_BY_ROW = ops.Constant | ops.Columns | ops.Join | ops.Norm | ops.MatMul | ops.Apply | ops.Gated | ops.Add


def lacking(op: Op) -> str | None:
    """What a device would need to run the op."""
    match op:
        case ops.Lookup(tensor) | ops.MatMul(_, tensor) if tensor.type not in FIELDS:
            return f"{tensor.type.name} weights"
        case ops.Apply(_, (name, _)) | ops.Gated(_, _, (name, _)) if name not in FUNCTIONS:
            return name
        case ops.Attention() if op.blocks:
            return "sparse attention"
        case ops.Join() if op.runs > 1:
            return "joined heads"
        case ops.Embed() if op.stand_in:
            return "a stand-in token"
        case ops.Attention() if op.reach != "sequence" or op.biases is not None:
            return "T5's attention"
        case ops.Convolution() | ops.DeltaRule():
            return "recurrent layers"
        case ops.Route() | ops.ExpertMatMul() | ops.Blend():
            return "experts"
    return None if isinstance(op, _PLACED | _ROW_BY_ROW) else type(op).__name__


class Watch(NamedTuple):
    """A point at which an observer is shown the input of these weights."""

    weights: list[Tensor]
    x: Memory


Work = list[Launch | Watch]


@dataclass
class Routine:
    """A part's launches. Those of an ending see only output rows, at most `piece` at a time."""

    piece: int
    body: Work = field(default_factory=list)
    endings: dict[Op, tuple[Work, Memory]] = field(default_factory=dict)  # by the op whose rows are wanted


class Plan:
    def __init__(self, device: Device, program: Program, parts: Sequence[Part], options: BackendOptions) -> None:
        self._device, self._tuning, self._options = device, device.tuning, options
        self._rows = rounded(options.step_rows, TILE)
        self.store, self.launches = Store(device, program, options), list[Launch]()
        self._step, self._constant = self.store.upload, self.store.constant
        # Of the routine at hand: its values' buffers, and where its launches go.
        self._at: dict[Op | ops.Rotation, Memory] = {}
        self._work: Work = []
        self.routines = [self._routine(part) for part in parts]
        kept = [op for part in parts for op in part.program.cells if op.kept]
        groups = range(len(program.windows))
        self.moves = [self._move(op for op in kept if program.states[op].group == group) for group in groups]

    def _routine(self, part: Part) -> Routine:
        program, self._at = part.program, {}
        stages = fuse(program, norms=False)
        stages.sort(key=lambda stage: not isinstance(stage, ops.Scales))  # or an adapted head would see every row
        placed = max((index for index, stage in enumerate(stages) if isinstance(stage, _PLACED)), default=-1)
        last_read = {value: index for index, stage in enumerate(stages) for value in stage.inputs}
        last_read |= dict.fromkeys(program.outputs.values(), len(stages))
        widest = max((value.width for stage in stages[placed + 1 :] for value in results(stage)), default=1)
        room = min(_OUTPUT_BYTES, self._device.largest_buffer) // (4 * padded(widest))
        routine = Routine(min(max(room // TILE, 1) * TILE, self._rows))
        self._work, first = routine.body, 0
        for value in part.inputs:
            self._uploaded(Kind.CARRIED, first, None, self._take(value, self._rows), value.width)
            first += value.width

        def append(index: int, rows: int) -> None:
            self._append(stages[index], rows)
            for value in stages[index].inputs:
                if last_read[value] == index:
                    self._at.pop(value, None)

        for index in range(placed + 1):
            append(index, self._rows)
        self._work, index = [], placed
        self._select(routine.piece)
        for wanted in program.outputs.values():
            while wanted not in self._at:
                append(index := index + 1, routine.piece)
            routine.endings[wanted] = self._work[:], self._at[wanted]
        return routine

    def _select(self, rows: int) -> None:
        for value, whole in list(self._at.items()):
            if isinstance(value, Op):
                self._at[copy(value)] = whole  # it stays live, since every piece reads it
                arguments = self._step, whole, self._take(value, rows), value.width
                self._each("select outputs", "select_outputs", value.width, arguments).selects = True

    def _append(self, stage: Stage, rows: int) -> None:
        at = self._at
        if isinstance(stage, Products):
            return self._products(stage, rows)
        if isinstance(stage, ops.Cells):
            return self._store(stage, at[stage.key], at[stage.value])
        assert isinstance(stage, Op)
        out = self._take(stage, rows), stage.width
        match stage:
            case ops.Embed(table, scale, first):
                if first:
                    self._uploaded(Kind.GIVEN, 0, None, *out)
                self._look_up(table, (-1, int(first), float(scale), *out))
            case ops.EmbedPositions(table, part):
                self._look_up(table, (part, 0, 1.0, *out))
            case ops.Given(first):
                self._uploaded(Kind.GIVEN, first, None, *out)
            case ops.Scales(values):
                self._uploaded(Kind.SCALES, 0, self._constant(values), *out)
            case ops.Constant(values):
                self._copy(self._constant(values), 0, (0, stage.width, 0), stage.width, 0, out)
            case ops.Columns(x, first, size, period):
                self._copy(at[x], x.width, (first, size, period), stage.width, 0, out)
            case ops.Join(parts):
                for index, x in enumerate(parts):
                    self._copy(at[x], x.width, (0, x.width, 0), x.width, sum(p.width for p in parts[:index]), out)
            case ops.Norm(x, weight, epsilon, centred, bias):
                team, vectors = self._tuning.team, (self._constant(weight), self._constant(bias))
                arguments = at[x], *vectors, len(weight), float(epsilon), int(centred), *out
                self._launch(
                    "norm", _ROWS, arguments, lambda n: ("norm", (x.width // len(weight) * team, n), (team, 1))
                )
            case ops.Rope(x, head_size, rotation):
                self._rope(at[x], rotation, rotation.scale, head_size, out)
            case ops.ScaleByPosition(x, period, strength):
                self._each("rope", "scale_by_position", x.width, (self._step, at[x], period, float(strength), *out))
            case ops.Attention():
                self._attend(stage, *out)
            case ops.Apply(x, function):
                self._each("apply", "combine", stage.width, (at[x], x.width, *_ending(function), *out))
            case ops.Gated(x, up, function):
                self._each("gate", "combine", stage.width, (at[x], x.width, *_ending(function, at[up], True), *out))
            case ops.Add(x, right):
                self._each("add", "combine", stage.width, (at[x], x.width, *_ending(IDENTITY, at[right]), *out))
        return None

    def _products(self, stage: Products, rows: int) -> None:
        x, name = self._at[stage.x], profile_name(stage)
        if self._options.observer:
            self._work.append(Watch(weights_of(stage), x))
        for p in stage.projections:
            out, residual = self._take(p.result, rows), self._at[p.residual] if p.residual else None
            passes = [(p.gate, _ending(p.function)), (p.product, _ending(IDENTITY, out, True))] if p.gate else None
            for product, ending in passes or [(p.product, _ending(p.function, residual))]:
                bias, code = self._constant(product.bias), source_for(product.weight.type)
                for slab in self.store.slabs(product.weight):
                    arguments = slab.memory, slab.outputs.start, stage.x.width, x, bias, *ending, out, product.width
                    self._launch(name, code, arguments, product_grid(self._tuning, slab))

    def _look_up(self, table: Tensor, rest: tuple[Argument, ...]) -> None:
        for slab in self.store.slabs(table):
            arguments = self._step, slab.memory, slab.outputs.start, len(slab.outputs), *rest
            self._each("embed", "look_up", -(-table.shape[1] // 4), arguments, source_for(table.type))

    def _uploaded(self, kind: Kind, first: int, otherwise: Memory | None, out: Memory, width: int) -> None:
        self._each("given", "uploaded", width, (self._step, int(kind), first, otherwise, out, width))

    def _copy(
        self, x: Memory | None, width: int, pattern: tuple[int, int, int], count: int, to: int, out: tuple[Memory, int]
    ) -> None:
        self._each("columns", "copy_columns", count, (x, width, *pattern, count, to, *out))

    def _rope(self, x: Memory, rotation: ops.Rotation, scale: float, head_size: int, out: tuple[Memory, int]) -> None:
        pairs = len(rotation.frequencies)
        if rotation not in self._at:
            turns = self._at[rotation] = self.store.scratch(self._rows, 2 * pairs, self._at.values())
            parts = np.array(rotation.parts or [0] * pairs)
            tables = self._constant(rotation.frequencies), self._constant(parts, np.int32)
            self._each("rope", "turns", pairs, (self._step, *tables, float(scale), turns, 2 * pairs))
        self._each("rope", "rope", out[1], (x, self._at[rotation], pairs, head_size, int(rotation.interleaved), *out))

    def _store(self, cells: ops.Cells, key: Memory, value: Memory) -> None:
        pool = self.store.pool(cells)
        self._each("attention", "store", pool.runs, (self._step, pool.memory, key, value, pool.heads), pool.source)

    def _attend(self, op: ops.Attention, out: Memory, width: int) -> None:
        pool, heads, team = self.store.pool(op.cells), width // op.cells.head_size, self._tuning.team
        # Partials have no padding, so their buffer is of a height that no value's has.
        partials = self.store.scratch(self._rows + 1, heads * self._tuning.splits * (pool.padded + 2), ())
        sharing = heads // pool.heads
        scoring = (
            float(op.scale),
            op.window,
            -1 if op.ahead is None else op.ahead,
            float(op.cap),
            self._constant(op.slopes),
        )
        items = pool.heads * rounded(sharing, pool.queries) // pool.queries * team, self._tuning.splits
        arguments = self._step, pool.memory, self._at[op.query], heads, sharing, *scoring, partials
        self._launch("attention", pool.source, arguments, lambda rows: ("attend", (*items, rows), (team, 1, 1)))
        self._each("attention", "merge", width, (partials, self._constant(op.sinks), out, width), pool.source)

    def _move(self, layers: Iterable[ops.Cells]) -> Work:
        """Reads cells, turns their keys by the rows' positions, and stores them elsewhere."""
        self._at, self._work = {}, []
        for cells in layers:
            pool, width = self.store.pool(cells), cells.key.width
            key, value, turned = (self._take(ops.Given(0, width), self._rows) for _ in range(3))
            self._each("move", "recall", width, (self._step, pool.memory, key, value, pool.heads), pool.source)
            if cells.rotation:
                self._rope(key, cells.rotation, 1, cells.head_size, (turned, width))
            self._store(cells, turned if cells.rotation else key, value)
            self._at = {held: turns for held, turns in self._at.items() if isinstance(held, ops.Rotation)}
        return self._work

    def _each(
        self, name: str, kernel: str, count: int, arguments: tuple[Argument, ...], code: Source = _ROWS
    ) -> Launch:
        """A work-item for each of `count` things in each row."""
        items = self._tuning.items
        return self._launch(name, code, arguments, lambda rows: (kernel, (rounded(count, items), rows), (items, 1)))

    def _launch(self, name: str, code: Source, arguments: tuple[Argument, ...], grid: Callable[[int], Grid]) -> Launch:
        self.launches.append(launch := Launch(name, code, arguments, grid))
        self._work.append(launch)
        return launch

    def _take(self, value: Op, rows: int) -> Memory:
        self._at[value] = memory = self.store.scratch(rows, value.width, self._at.values())
        return memory


def _ending(function: Function, operand: Memory | None = None, multiplies: bool = False) -> tuple[Argument, ...]:
    """The first arguments of `ENDING` in common.cl."""
    return FUNCTIONS.index(function.name), float(function.parameter), operand, int(multiplies)
