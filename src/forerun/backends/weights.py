"""Hands a program's matrices to the native executor: packed into memory where they fit, and mapped where not."""

import logging
import math
from collections import Counter

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quantize
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.machine import free_memory
from forerun.formats.gguf import Tensor
from forerun.graph.ops import ExpertMatMul, Lookup, MatMul
from forerun.graph.program import Program

_log = logging.getLogger(__name__)
_PACKED_SHARE = 0.8  # of free memory; the rest is for the KV cache and the pages of mapped weights
_SLAB_VALUES = 1 << 22


class Matrices:
    """The executor's numbers for a program's weights. A tensor's file pages are released as soon as it is packed."""

    def __init__(self, executor: _native.Executor, program: Program, repack: bool | None) -> None:
        self._executor = executor
        self._numbers: dict[tuple[Tensor, range], list[int]] = {}
        # Every step reads all the dense weights and few of the experts, so the dense ones get the memory first.
        multiplied = dict.fromkeys(_whole(op.weight) for op in program.ops if isinstance(op, MatMul))
        multiplied |= dict.fromkeys((op.weight, op.rows) for op in program.ops if isinstance(op, ExpertMatMul))
        parts = multiplied | dict.fromkeys(_whole(op.table) for op in program.ops if isinstance(op, Lookup))
        room = {None: _PACKED_SHARE * free_memory(), True: np.inf, False: 0}[repack]
        with_kernels = set(_native.weight_types())
        if widened := Counter(tensor.type.name for tensor, _ in parts if tensor.type not in with_kernels):
            _log.info("widening %d tensors to Q8_0 in memory: %s have no kernels", widened.total(), ", ".join(widened))

        mapped_bytes = 0
        for tensor, rows in parts:
            size = tensor.data.size // tensor.shape[-2] * len(rows)
            wanted = (tensor, rows) in multiplied  # a table that is only looked up in stays on disk
            if tensor.type not in with_kernels:
                room -= self._add(tensor, rows, *_widen(tensor), pack=True)
            elif wanted and size <= room:
                room -= self._add(tensor, rows, tensor.type, tensor.data, pack=True)
            else:
                mapped_bytes += wanted * self._add(tensor, rows, tensor.type, tensor.data, pack=False)
        if mapped_bytes and repack is None:
            gigabytes = mapped_bytes / 1e9
            _log.warning("%.1f GB of weights do not fit in memory, and run more slowly from the file", gigabytes)

    def __getitem__(self, tensor: Tensor) -> int:
        return self._numbers[_whole(tensor)][0]

    def experts(self, product: ExpertMatMul) -> list[int]:
        return self._numbers[product.weight, product.rows]

    def _add(self, tensor: Tensor, rows: range, kind: int, data: NDArray[np.uint8], *, pack: bool) -> int:
        """Returns the bytes that the rows take."""
        outputs, inputs = tensor.shape[-2:]
        stack = data.reshape(math.prod(tensor.shape[:-2]), outputs, -1)[:, rows.start : rows.stop]
        add = self._executor.packed_matrix if pack else self._executor.mapped_matrix
        self._numbers[tensor, rows] = [add(kind, len(rows), inputs, matrix) for matrix in stack]
        if pack:
            tensor.release()
        return stack.size


def _whole(tensor: Tensor) -> tuple[Tensor, range]:
    return tensor, range(tensor.shape[0])


def _widen(tensor: Tensor) -> tuple[GGMLQuantizationType, NDArray[np.uint8]]:
    inputs = tensor.shape[-1]
    kind = GGMLQuantizationType.F32 if inputs % 32 else GGMLQuantizationType.Q8_0
    block, block_bytes = GGML_QUANT_SIZES[kind]
    data = np.empty((*tensor.shape[:-1], inputs // block * block_bytes), np.uint8)
    step = max(_SLAB_VALUES // math.prod(tensor.shape[1:]), 1)
    with np.errstate(all="ignore"):  # a scale that is not finite shows in the logits, which are checked
        for first in range(0, len(data), step):
            rows = slice(first, first + step)
            data[rows] = quantize(tensor.to_float(rows), kind).view(np.uint8)
    return kind, data
