"""Weights on a device. They keep their type and size, and only the order of their bytes changes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from forerun.backends.opencl.device import Device, Source, Tuning, source
from forerun.backends.opencl.launches import Grid, Memory, rounded
from forerun.formats.gguf import Tensor
from forerun.formats.weight_types import BLOCK_SIZES, StoredType

# A block's fields, as runs of (bytes in a field, fields). Plain numbers are taken 32 to a block.
FIELDS: dict[StoredType, list[tuple[int, int]]] = {
    Type.F32: [(4, 32)],
    Type.F16: [(2, 32)],
    Type.BF16: [(2, 32)],
    Type.Q4_0: [(2, 1), (4, 4)],
    Type.Q4_1: [(2, 2), (4, 4)],
    Type.Q5_0: [(2, 1), (4, 5)],
    Type.Q5_1: [(2, 2), (4, 5)],
    Type.Q8_0: [(2, 1), (4, 8)],
    Type.Q2_K: [(4, 20), (2, 2)],
    Type.Q3_K: [(4, 27), (2, 1)],
    Type.Q4_K: [(2, 2), (4, 35)],
    Type.Q5_K: [(2, 2), (4, 43)],
    Type.Q6_K: [(4, 52), (2, 1)],
}
TILE = 64  # no work-group takes more outputs or rows, so both are padded to it
_PANEL = 16
_SLAB_BYTES = 256 << 20  # packing needs this much of the host's memory, twice
_FEW_ROWS = 24  # beyond it, a tile wastes less than further passes over the weights would


@dataclass(frozen=True)
class Slab:
    """Consecutive outputs of a matrix, as many as one buffer may hold."""

    outputs: range
    memory: Memory


def source_for(kind: StoredType) -> Source:
    values, size = _block(kind)
    return source("weights", "products", block_values=values, block_bytes=size, **{kind.name: 1})


def slabs_of(tensor: Tensor, device: Device) -> list[Slab]:
    (outputs, inputs), (values, size) = tensor.shape, _block(tensor.type)
    row_bytes = rounded(inputs, values) // values * size
    height = max(min(device.largest_buffer, _SLAB_BYTES) // row_bytes // TILE, 1) * TILE
    parts = (range(first, min(first + height, outputs)) for first in range(0, outputs, height))
    return [
        Slab(part, Memory(device, rounded(len(part), TILE) * row_bytes, partial(_pack, tensor, part, row_bytes)))
        for part in parts
    ]


def product_grid(tuning: Tuning, slab: Slab) -> Callable[[int], Grid]:
    vectors = rounded(len(slab.outputs), TILE) // tuning.lanes

    def grid(rows: int) -> Grid:
        if rows > _FEW_ROWS:
            down = rounded(rows, 4 * tuning.tile_height) // 4
            return "tiles", (vectors, down), (tuning.tile_width, tuning.tile_height)
        together = min(1 << (rows - 1).bit_length(), 8)
        items = vectors, tuning.segments, rounded(rows, together) // together
        return f"rows{together}", items, (tuning.panel_items, tuning.segments, 1)

    return grid


def _block(kind: StoredType) -> tuple[int, int]:
    return max(BLOCK_SIZES[kind][0], 32), sum(size * count for size, count in FIELDS[kind])


def _pack(tensor: Tensor, outputs: range, row_bytes: int) -> NDArray[np.uint8]:
    """Into panels of 16 outputs, in which each field of a block is followed by the same field of the other 15."""
    rows = tensor.data.reshape(tensor.shape[0], -1)[outputs.start : outputs.stop]
    if rows.shape != (whole := (rounded(len(rows), TILE), row_bytes)):
        rows = np.pad(rows, [(0, wanted - given) for wanted, given in zip(whole, rows.shape, strict=True)])
    blocks = rows.reshape(len(rows) // _PANEL, _PANEL, -1, _block(tensor.type)[1])
    panels, _, count, block_bytes = blocks.shape
    packed, start = np.empty((panels, count, block_bytes, _PANEL), np.uint8), 0
    for size, fields in FIELDS[tensor.type]:
        run = slice(start, start := start + size * fields)
        target = packed[:, :, run].reshape(panels, count, fields, size * _PANEL).view(f"u{size}")
        target[:] = blocks[..., run].view(f"u{size}").transpose(0, 2, 3, 1)
    tensor.release()
    return packed
