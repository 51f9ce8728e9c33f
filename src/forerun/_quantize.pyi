"""Native encoders for GGUF's quantised types. Types go by GGUF's numbers."""

import numpy as np
from numpy.typing import NDArray

TYPES: tuple[int, ...]

def encode(
    source: int, values: NDArray[np.uint8], type: int, importance: NDArray[np.float32], out: NDArray[np.uint8]
) -> float:
    """Encodes whole blocks of F32, F16 or BF16 into `out`, without the GIL. A wrong type or size is a ValueError.

    `importance` is empty, or has a value for each column. Returns the largest magnitude among the values, or NaN;
    if the type cannot hold that, the bytes mean nothing.
    """
