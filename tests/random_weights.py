"""Matrices of any stored type, made without an encoder."""

import gguf
import numpy as np

from forerun import _native
from forerun.formats.weight_types import BLOCK_SIZES, BY_NUMBER, NewerType, dequantize

TYPES = [BY_NUMBER[number] for number in _native.weight_types()]


def random_weights(kind, outputs, inputs, rng, limit=8):
    """Random bytes, from which blocks with wild scales are left out."""
    block, size = BLOCK_SIZES[kind]
    if block == 1 and kind != NewerType.F8_E4M3:
        return gguf.quantize(rng.normal(0, limit / 8, (outputs, inputs)).astype(np.float32), kind).view(np.uint8)
    blocks = rng.integers(256, size=(8192, size), dtype=np.uint8)
    if kind == gguf.GGMLQuantizationType.NVFP4:  # its four scales are seldom all small by chance
        blocks[:, :4] >>= rng.integers(5, size=(len(blocks), 1), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(dequantize(blocks, kind)).max(axis=1)
    tame = blocks[(largest > 0.01) & (largest < limit)]
    return tame[rng.integers(len(tame), size=outputs * inputs // block)].reshape(outputs, -1)


def teach_gguf_newer_types(monkeypatch):
    """So that its writer takes them."""
    for kind in NewerType:
        monkeypatch.setitem(gguf.GGML_QUANT_SIZES, kind, BLOCK_SIZES[kind])
