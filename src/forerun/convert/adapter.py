"""LoRA adapters of PEFT and mlx-lm. Whatever conversion does to a weight's rows and columns is done to B and to A."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.convert import find_architecture
from forerun.convert.adapter_settings import read_settings
from forerun.convert.folder import ADAPTER_FILES, Weights
from forerun.convert.source import ModelPlan, files_in, new_writer
from forerun.convert.writing import SLAB_VALUES, PlannedTensor
from forerun.errors import ModelError
from forerun.graph.ops import Floats
from forerun.models.checkpoint import SOURCE_NAME, Checkpoint
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Config

log = logging.getLogger(__name__)

_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(?:\.default)?\.weight")
_MLX_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[ab])")  # stored transposed


class _Layout(NamedTuple):
    """The outputs and the inputs of a checkpoint's product that one GGUF matrix holds, in its order."""

    outputs: NDArray[np.intp]
    inputs: NDArray[np.intp]


def read_adapter(folder: Path, name: str, base_config: Config) -> ModelPlan:
    settings = read_settings(folder)
    architecture, checkpoint = find_architecture(base_config)
    weights, tensors = Weights(folder, ADAPTER_FILES), list[PlannedTensor]()
    layouts: dict[tuple[str, int, int], list[_Layout]] = {}  # the layers repeat them
    for module, down, up in _pairs(weights):
        (rank, inputs), outputs = down.shape, up.shape[0]
        if not (targets := _targets(checkpoint, module, outputs, inputs)):
            continue
        if (kind := (re.sub(r"\.\d+\.", ".", module), outputs, inputs)) not in layouts:
            layouts[kind] = _find_layouts(checkpoint, module, outputs, inputs)
        scale = settings.scale_of_b(module, rank)
        for target, layout in zip(targets, layouts[kind], strict=True):
            tensors += _factors(target, down, up, layout, scale)
    if len({tensor.name for tensor in tensors}) < max(len(tensors), 1):
        raise ModelError("the adapter changes a weight twice" if tensors else "the adapter leaves the text model alone")

    writer = new_writer(architecture, "adapter", name)
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", settings.alpha)
    return ModelPlan(writer, tensors, files_in(folder), "F32")


def _pairs(weights: Weights) -> Iterator[tuple[str, LazyTensor, LazyTensor]]:
    """Each adapted module, with its A of (rank, inputs) and its B of (outputs, rank)."""
    sides: dict[str, dict[str, LazyTensor]] = {}
    for name, shape in weights.shapes.items():
        if factor := _FACTOR.fullmatch(name) or _MLX_FACTOR.fullmatch(name):
            weights.check(name)
            if re.search(r"\.(experts|switch_mlp|switch_glu)", module := factor["module"]):
                raise ModelError(f"adapters of experts are not supported: {module}; merge the adapter into its model")
            stored, transposed = _stored(weights, name), factor.re is _MLX_FACTOR and len(shape) == 2
            sides.setdefault(module, {})[factor["side"].upper()] = stored.transposed() if transposed else stored
        elif not name.endswith(".base_layer.weight"):  # PEFT saves an adapted head's own weights too
            raise ModelError(f"tensor {name:.200} is not the A or B of a product; merge the adapter into its model")
    for module, pair in sides.items():
        if len(pair) < 2:
            raise ModelError(f"the adapter has only lora_{min(pair)} of {module}")
        down, up = pair["A"].shape, pair["B"].shape
        if len(down) != 2 or len(up) != 2 or down[0] != up[1] or 0 in (*down, *up):
            raise ModelError(f"lora_B and lora_A of {module} are no product: they are {list(up)} and {list(down)}")
        yield module, pair["A"], pair["B"]


def _targets(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> list[str]:
    if not (targets := checkpoint.rename(f"{module}.weight")):
        log.warning("skipping %s, which is not part of the text model", module)
        return []
    if "token_embd.weight" in targets or (checkpoint.tied and "output.weight" in targets):
        raise ModelError(f"adapters of the embedding, or of a head that is tied to it, are not supported: {module}")
    parts = SOURCE_NAME.fullmatch(module)
    widths = checkpoint.width, *map(checkpoint.settings.get, ("q_lora_rank", "kv_lora_rank"))  # latent attention's
    if not (outputs in widths or inputs in widths) or (parts and int(parts["layer"] or 0) >= checkpoint.layers):
        base = f"{checkpoint.layers} layers of width {checkpoint.width}"
        raise ModelError(f"{module} is {outputs} by {inputs}, which does not fit a base model with {base}")
    return targets


def _find_layouts(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> list[_Layout]:
    """Converts a stand-in for the weight whose values number its places, and sees where they end up."""
    places: Any = LazyTensor(
        (outputs, inputs), lambda rows: _places(np.arange(outputs)[rows], np.arange(inputs), inputs)
    )
    for stand_in in places, places.transposed():  # GPT-2 keeps its weights with the outputs last
        try:
            return [_layout(part, inputs) for part in checkpoint.convert(f"{module}.weight", stand_in).values()]
        except (ValueError, IndexError):
            continue
    raise ModelError(f"{module} does not fit the base model, or is no plain product in GGUF: merge the adapter instead")


def _places(outputs: NDArray[np.intp], inputs: NDArray[np.intp], width: int) -> Any:
    return outputs[:, None] * float(width) + inputs  # float64, which holds them exactly


def _layout(converted: LazyTensor, width: int) -> _Layout:
    if converted.shape == (width,):  # GGUF keeps a product with one output as a vector
        return _Layout(np.zeros(1, np.intp), converted.read(slice(0, width)).astype(np.intp))
    rows, step = converted.shape[0], max(1, SLAB_VALUES // width)
    inputs, outputs = converted.read(slice(0, 1))[0].astype(np.intp) % width, []
    for start in range(0, rows, step):
        slab = converted.read(slice(start, min(start + step, rows)))
        outputs.append(slab[:, 0].astype(np.intp) // width)
        if not np.array_equal(slab, _places(outputs[-1], inputs, width)):
            raise ValueError("not a choice of whole rows and columns")
    return _Layout(np.concatenate(outputs), inputs)


def _stored(weights: Weights, name: str) -> LazyTensor:
    return LazyTensor(weights.shapes[name], lambda rows: weights.read(name, rows.start, rows.stop))


def _factors(target: str, down: LazyTensor, up: LazyTensor, layout: _Layout, scale: float) -> Iterator[PlannedTensor]:
    def scaled(rows: Floats) -> Floats:
        return rows * np.float32(scale)

    down, up = down.map(lambda rows: rows[:, layout.inputs]), up.take(layout.outputs).map(scaled)
    yield PlannedTensor(f"{target}.lora_a", down.shape, down.read)
    yield PlannedTensor(f"{target}.lora_b", up.shape, up.read)
