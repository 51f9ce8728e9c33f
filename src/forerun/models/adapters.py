"""LoRA adapters and control vectors, in llama.cpp's GGUF layouts. Both only add to the traced program."""

import re
from pathlib import Path

import numpy as np

from forerun.errors import ModelError
from forerun.formats.gguf import GGUFFile, Tensor
from forerun.graph.ops import Floats, Function, Gated, MatMul, Op, Scales
from forerun.models.adjustments import Adjustments


class Lora:
    """Adds scale × alpha / rank × B (A x) to a product. The weights stay as they are, so nothing is requantised."""

    def __init__(self, path: Path, scale: Op, architecture: str) -> None:
        self._file, self._scale = GGUFFile(path), scale
        if self._file.get("adapter.type", str, "") != "lora":
            raise ModelError(f"{path} is not a LoRA adapter")
        if self._file.architecture != architecture:
            raise ModelError(f"{path} is an adapter for {self._file.architecture}, not for {architecture}")
        if "adapter.alora.invocation_tokens" in self._file.metadata:
            raise ModelError(f"{path} is an activated LoRA, which is not supported")
        self._unused = dict(self._file.tensors)

    def adapt(self, name: str, x: Op, y: Op) -> Op:
        """`y` is the product of `x` and the weight of that name."""
        if f"{name}.lora_a" not in self._unused or f"{name}.lora_b" not in self._unused:
            return y
        down, up = self._unused.pop(f"{name}.lora_a"), self._unused.pop(f"{name}.lora_b")
        rank = down.shape[0]
        if not rank or down.shape != (rank, x.width) or up.shape != (y.width, rank):
            shapes = f"{up.shape} × {down.shape} does not fit {name}, which is {y.width, x.width}"
            raise ModelError(f"{self._file.path} is an adapter for another model: {shapes}")
        factor = (self._file.get("adapter.lora.alpha", float, 0.0) or rank) / rank
        scaled = Gated(self._scale, MatMul(x, down), Function("identity"))
        return y + MatMul(scaled, Tensor.of(up.name, up.to_float() * np.float32(factor)))

    def check_all_used(self) -> None:
        if self._unused:
            name = next(iter(self._unused))
            raise ModelError(
                f"{self._file.path}: tensor {name!r:.80} lacks its pair, or adapts no product of this model"
            )


def loras(adjustments: Adjustments, architecture: str) -> list[Lora]:
    """Their scales are an input of the program, so that the sequences of one step may differ in them."""
    scales = Scales(np.array([scale for _, scale in adjustments.lora], np.float32))
    return [
        Lora(path, scale, architecture)
        for (path, _), scale in zip(adjustments.lora, scales.split(*[1] * scales.width), strict=True)
    ]


def control_vectors(adjustments: Adjustments, layers: int, width: int) -> dict[str, Floats]:
    """The sum of the scaled control vectors, by the name of the block whose output they are added to."""
    first, last = adjustments.control_layers or (1, layers)
    sums: dict[str, Floats] = {}
    for path, scale in adjustments.control_vectors:
        tensors = GGUFFile(path).tensors
        if not tensors:
            raise ModelError(f"{path} is not a control vector: it has no tensors")
        for name, tensor in tensors.items():
            if not (found := re.fullmatch(r"direction\.([1-9]\d{0,5})", name)):
                raise ModelError(f"{path} is not a control vector: it has a tensor {name!r:.80}")
            if tensor.shape != (width,) or int(found[1]) > layers:
                model = f"{layers} layers of width {width}"
                raise ModelError(f"{path}: {name} with shape {tensor.shape} does not fit a model with {model}")
            if first <= int(found[1]) <= last:
                block = f"blk.{found[1]}"
                sums[block] = sums.get(block, np.float32(0)) + np.float32(scale) * tensor.to_float()
    return sums
