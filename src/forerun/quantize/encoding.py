"""From floats to the bytes of a stored type."""

from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as WeightType
from numpy.typing import NDArray

from forerun.errors import ModelError


def encode(
    name: str, values: NDArray[Any], kind: WeightType, importance: NDArray[np.float32] | None, threads: int
) -> NDArray[Any]:
    """Encodes rows of the tensor `name`."""
    largest = np.maximum(values.max(), -values.min())
    if not np.isfinite(largest):
        raise ModelError(f"the weights for {name} hold NaN or infinity")
    # The block types keep their scales and offsets as F16, so they share its range.
    if kind not in (WeightType.F32, WeightType.BF16) and largest > np.finfo(np.float16).max:
        raise ModelError(f"{name} holds {largest:g}, which is too large for {kind.name}; use BF16 or F32")
    with np.errstate(over="ignore", invalid="ignore"):  # a block of near-zeros has no finite inverse scale
        return np.ascontiguousarray(gguf.quantize(values, kind))
