"""A checkpoint's tensors, with those that belong together joined: experts kept one by one, and MXFP4's two halves."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType

from forerun.convert.folder import Weights
from forerun.errors import ModelError
from forerun.graph.ops import Floats
from forerun.models.checkpoint import Checkpoint
from forerun.models.lazy import LazyTensor

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\.\w+)\.weight")
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class SourceTensor(NamedTuple):
    name: str
    tensor: LazyTensor


def source_tensors(weights: Weights, checkpoint: Checkpoint) -> Iterator[SourceTensor]:
    """Leaves out what is not the text model's."""
    stacks = defaultdict[tuple[str, str], list[str]](list)
    for name in weights.shapes:
        if expert := _EXPERT.fullmatch(name):
            stacks[expert[1], expert[3]].append(name)
        elif name.endswith("_blocks"):
            yield SourceTensor(name.removesuffix("_blocks"), _mxfp4(weights, name))
        elif name.removesuffix("_scales") + "_blocks" not in weights.shapes and checkpoint.rename(name):
            weights.check(name)
            yield SourceTensor(name, stored(weights, name))
    for (module, product), found in stacks.items():
        if not checkpoint.rename(module + product):
            continue
        names = [f"{module}.{index}{product}.weight" for index in range(len(found))]
        for name in names:
            if name not in weights.shapes:
                raise ModelError(f"the checkpoint lacks tensor {name}")
            if (shape := weights.shapes[name]) != weights.shapes[names[0]]:
                raise ModelError(f"tensor {name} has shape {list(shape)}, unlike the first expert's")
            weights.check(name)
        yield SourceTensor(module + product, LazyTensor.stack([stored(weights, name) for name in names]))


def stored(weights: Weights, name: str) -> LazyTensor:
    if not (shape := weights.shapes[name]):
        raise ModelError(f"tensor {name} has shape [], which does not fit config.json")
    return LazyTensor(shape, lambda rows: weights.read(name, *rows.indices(shape[0])[:2]))


def _mxfp4(weights: Weights, name: str) -> LazyTensor:
    """As a checkpoint that is not quantised has them: (experts, inputs, outputs)."""
    scales_name = name.removesuffix("_blocks") + "_scales"
    if scales_name not in weights.shapes:
        raise ModelError(f"the checkpoint lacks tensor {scales_name}")
    blocks, scales = stored(weights, name), stored(weights, scales_name)
    if (
        len(scales.shape) != 3
        or blocks.shape != (*scales.shape, 16)
        or {weights.types[name], weights.types[scales_name]} != {"U8"}
    ):
        raise ModelError(f"tensors {name} and {scales_name} are not the blocks and scales of MXFP4")
    experts, outputs, count = scales.shape
    pairs = np.stack([_FP4[np.arange(256) & 15], _FP4[np.arange(256) >> 4]], axis=1)  # a byte's two values

    def read(rows: slice) -> Floats:
        values = pairs[blocks.read(rows).astype(np.uint8)].reshape(-1, outputs, count, 32)
        with np.errstate(over="ignore", invalid="ignore"):  # the writer names a tensor that is not finite
            values *= np.exp2(scales.read(rows) - 127)[..., None]
        return values.reshape(-1, outputs, 32 * count).swapaxes(1, 2)

    return LazyTensor((experts, 32 * count, outputs), read, GGMLQuantizationType.MXFP4)
