"""Hands a program's matrices to the native executor: packed into memory where they fit, and mapped where not."""

import logging
from collections import Counter

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quantize
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.resources import free_memory
from forerun.formats.gguf import Tensor
from forerun.graph.ops import Embed, MatMul
from forerun.graph.program import Program

_log = logging.getLogger(__name__)
_PACKED_SHARE = 0.8  # of free memory; the rest is for the KV cache and the pages of mapped weights
_SLAB_VALUES = 1 << 22


def load_matrices(executor: _native.Executor, program: Program, repack: bool | None) -> dict[Tensor, int]:
    """Returns each tensor's number. A tensor's file pages are released as soon as it is packed."""
    multiplied = dict.fromkeys(op.weight for op in program.ops if isinstance(op, MatMul))
    tensors = multiplied | dict.fromkeys(op.table for op in program.ops if isinstance(op, Embed))
    room = {None: _PACKED_SHARE * free_memory(), True: np.inf, False: 0}[repack]
    with_kernels = set(_native.weight_types())
    if widened := Counter(tensor.type.name for tensor in tensors if tensor.type not in with_kernels):
        _log.info("widening %d tensors to Q8_0 in memory: %s have no kernels", widened.total(), ", ".join(widened))

    matrices, mapped_bytes = {}, 0
    for tensor in tensors:
        outputs, inputs = tensor.shape
        if tensor.type not in with_kernels:
            kind, data = _widen(tensor)
        elif tensor in multiplied and tensor.data.size <= room:  # a table that is only looked up in stays on disk
            kind, data = tensor.type, tensor.data
        else:
            matrices[tensor] = executor.mapped_matrix(tensor.type, outputs, inputs, tensor.data)
            mapped_bytes += tensor.data.size * (tensor in multiplied)
            continue
        matrices[tensor] = executor.packed_matrix(kind, outputs, inputs, data)
        room -= data.size
        tensor.release()
    if mapped_bytes and repack is None:
        _log.warning("%.1f GB of weights do not fit in memory, and run more slowly from the file", mapped_bytes / 1e9)
    return matrices


def _widen(tensor: Tensor) -> tuple[GGMLQuantizationType, NDArray[np.uint8]]:
    outputs, inputs = tensor.shape
    kind = GGMLQuantizationType.F32 if inputs % 32 else GGMLQuantizationType.Q8_0
    block, block_bytes = GGML_QUANT_SIZES[kind]
    data = np.empty((outputs, inputs // block * block_bytes), np.uint8)
    step = max(_SLAB_VALUES // inputs, 1)
    with np.errstate(all="ignore"):  # a scale that is not finite shows in the logits, which are checked
        for first in range(0, outputs, step):
            rows = slice(first, first + step)
            data[rows] = quantize(tensor.to_float(rows), kind).view(np.uint8)
    return kind, data
