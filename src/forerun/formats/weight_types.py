"""The types that a GGUF file stores tensors in: the gguf package's, and those that are newer than it."""

from enum import IntEnum

import gguf
import numpy as np
from numpy.typing import NDArray


class NewerType(IntEnum):
    Q2_0 = 42
    F8_E4M3 = 43


StoredType = gguf.GGMLQuantizationType | NewerType

# The values and the bytes in a block.
BLOCK_SIZES: dict[StoredType, tuple[int, int]] = {NewerType.Q2_0: (64, 18), NewerType.F8_E4M3: (1, 1)}
BLOCK_SIZES.update(gguf.GGML_QUANT_SIZES.items())
BY_NUMBER = {int(kind): kind for kind in BLOCK_SIZES}

_PLAIN = {"F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


def dequantize(data: NDArray[np.uint8], kind: StoredType) -> NDArray[np.float32]:
    """From bytes to values, along the last axis. Raises NotImplementedError for Q8_1 and Q8_K."""
    match kind.name:
        case "Q1_0":
            return _evenly_spaced(data, [-1, 1])
        case "Q2_0":
            return _evenly_spaced(data, [-1, 0, 1, 2])
        case "F8_E4M3":
            import ml_dtypes

            return np.asarray(data.view(ml_dtypes.float8_e4m3fn), np.float32)
        case name if name in _PLAIN:
            return data.view(_PLAIN[name]).astype(np.float32)
    return gguf.dequantize(data, gguf.GGMLQuantizationType(kind))


def _evenly_spaced(data: NDArray[np.uint8], levels: list[int]) -> NDArray[np.float32]:
    """Blocks of a half and 16 bytes, whose fields each choose a level, from the lowest bit on."""
    blocks, bits = data.reshape(-1, 18), len(levels).bit_length() - 1
    fields = blocks[:, 2:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & len(levels) - 1
    values: NDArray[np.float32] = np.array(levels, np.float32)[fields] * blocks[:, :2].view("<f2")[..., None]
    return values.reshape(*data.shape[:-1], data.shape[-1] // 18 * 128 // bits)
