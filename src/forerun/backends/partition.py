"""Divides a program between the CPU and a device, layer by layer."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from forerun.graph import ops
from forerun.graph.ops import Floats, Op
from forerun.graph.program import HIDDEN, LOGITS, Program, trace

_BLOCK = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class Part:
    """Consecutive layers on the device. Its program's ops may read `inputs`, and cells that an earlier part stored."""

    program: Program
    inputs: list[Op]


def layers_of(program: Program) -> list[list[Op]]:
    """Each layer's ops, and then the head's. An op without inputs is in none, since either side can evaluate it.

    A product is in the layer that its weight is named for, and what reads the hidden state is in the head. Any other op
    follows the latest of its inputs, but a norm goes on to the first layer that reads it.
    """
    named = {op: int(found[1]) for op in program.ops if (found := _BLOCK.search(_weight_name(op)))}
    head, layer = max(named.values(), default=-1) + 1, dict[Op, int]()
    for op in (op for op in program.ops if op.inputs):
        latest = head if program.outputs[HIDDEN] in op.inputs else max(layer.get(value, 0) for value in op.inputs)
        layer[op] = max(named.get(op, 0), latest)
    readers = defaultdict(list)
    for op, index in layer.items():
        for value in op.inputs:
            readers[value].append(index)
    layers: list[list[Op]] = [[] for _ in range(head + 1)]
    for op, index in layer.items():
        layers[min(readers[op], default=index) if isinstance(op, ops.Norm) else index].append(op)
    return layers


def tied(layers: list[list[Op]]) -> list[set[int]]:
    """The groups of layers that use the same cells, and so cannot be apart."""
    groups = defaultdict(set)
    for index, layer in enumerate(layers):
        for op in layer:
            if isinstance(op, ops.Attention):
                groups[op.cells].add(index)
    return [group for group in groups.values() if len(group) > 1]


def with_sources(layer: list[Op]) -> list[Op]:
    """Before each op, those of its inputs that are in no layer."""
    return list(dict.fromkeys(value for op in layer for value in (*(x for x in op.inputs if not x.inputs), op)))


def split(
    program: Program, offloaded: Collection[int], call: Callable[..., Floats]
) -> tuple[Program | None, list[Part]]:
    """The CPU's program, and the device's parts.

    The CPU's program reaches a part through `call`, with its number and its inputs side by side. A part that ends the
    model is left for the caller to run: the CPU's program then ends with its inputs, and is None if it has none.
    """
    parts, twins = list[Part](), dict[Op, Op]()  # for each value, the one in the CPU's program
    layers = [(index in offloaded, layer) for index, layer in enumerate(layers_of(program)) if layer]
    runs = [(away, [op for _, layer in run for op in layer]) for away, run in groupby(layers, lambda pair: pair[0])]
    outputs = list(program.outputs.values())

    def on_cpu(logits: Op, **named: Op) -> Program:
        traced = trace(logits, **named)
        states = {twins[op]: spec for op, spec in program.states.items() if op in twins}
        return replace(traced, states=states, windows=program.windows)

    for index, (away, own) in enumerate(runs):
        if not away:
            twins |= {op: op for op in with_sources(own) if not op.inputs}
            for op in own:
                twins[op] = _with_inputs(op, twins)
            continue
        inside = dict.fromkeys(with_sources(own))
        is_last = index == len(runs) - 1  # that part gives all outputs, so those of earlier layers pass through it
        inputs = [value for value in dict.fromkeys(_read_by(own) + outputs * is_last) if value not in inside]
        carried = ops.Join([twins[value] for value in inputs]) if inputs else None
        if is_last:
            parts.append(Part(replace(program, ops=list(inside)), inputs))
            return on_cpu(carried) if carried else None, parts
        read_later = dict.fromkeys(_read_by([op for _, later in runs[index + 1 :] for op in later]) + outputs)
        results = ops.Join([value for value in read_later if value in inside and value.inputs])
        parts.append(Part(replace(program, ops=[*inside, results], outputs={LOGITS: results}), inputs))
        called = ops.Call(carried, results.width, partial(call, len(parts) - 1))
        twins |= zip(results.parts, called.split(*(value.width for value in results.parts)), strict=True)
    return on_cpu(**{name: twins[op] for name, op in program.outputs.items()}), parts


def _weight_name(op: Op) -> str:
    return op.weight.name if isinstance(op, ops.MatMul | ops.ExpertMatMul) else ""


def _read_by(readers: list[Op]) -> list[Op]:
    """Cells are left out: they stay where they were stored."""
    return list(dict.fromkeys(value for op in readers for value in op.inputs if not isinstance(value, ops.Cells)))


def _with_inputs(op: Op, twins: dict[Op, Op]) -> Op:
    if isinstance(op, ops.Join):
        return ops.Join([twins[part] for part in op.parts], runs=op.runs)
    twin = copy(op)
    vars(twin).update({name: twins[value] for name, value in vars(op).items() if isinstance(value, Op)})
    return twin
