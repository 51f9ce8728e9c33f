"""Which tensors the GGUF will hold. The whole checkpoint is checked here, before a byte is written."""

import re
from collections.abc import Iterator
from functools import partial

import gguf
import numpy as np
from numpy.typing import NDArray

from forerun.convert.folder import Weights
from forerun.convert.writing import PlannedTensor
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint, Config


def plan_tensors(weights: Weights, architecture: str, checkpoint: Checkpoint, config: Config) -> list[PlannedTensor]:
    """The tensors, layer by layer. Names one that is missing, misshapen or unknown."""
    planned = []
    shapes = checkpoint.shapes(config)
    # Old checkpoints saved their rope frequencies, which follow from the config.
    unused = {name for name in weights.shapes if not name.endswith(".rotary_emb.inv_freq")}
    for source in _expected_names(weights, architecture, checkpoint, config):
        if source not in unused:
            raise ModelError(f"the checkpoint lacks tensor {source}")
        unused.remove(source)
        name = checkpoint.rename(source)
        *_, module, suffix = name.split(".")
        shape = shapes[module][:1] if suffix == "bias" else shapes[module]
        if (found := weights.shapes[source]) != shape:
            raise ModelError(f"tensor {source} has shape {list(found)}, but config.json implies {list(shape)}")
        order = checkpoint.row_order(name, config)
        planned.append(PlannedTensor(name, shape, partial(_read_rows, weights, source, order)))
    if unused:
        raise ModelError(f"unknown tensor {min(unused)}: config.json describes a {architecture} model without it")
    derived = checkpoint.derived_tensors(config)
    return [PlannedTensor(name, values.shape, values.__getitem__) for name, values in derived.items()] + planned


def _expected_names(weights: Weights, architecture: str, checkpoint: Checkpoint, config: Config) -> Iterator[str]:
    """The tensors that the checkpoint must hold. Lazy, so that an absurd layer count ends at the first gap."""
    # Families share one table of names, and GGUF's registry says which of its entries each of them has.
    registered = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    used = {gguf.TENSOR_NAMES[tensor].format(bid="{}") for tensor in gguf.MODEL_TENSORS[registered]}
    found = {re.sub(r"\.\d+\.", ".{}.", name) for name in weights.shapes}
    patterns = []
    for module, target in checkpoint.tensors.items():
        tied = target == "output" and config.get("tie_word_embeddings") and f"{module}.weight" not in found
        if target in used and not tied:
            patterns.append(f"{module}.weight")
            # A layer's projections may have biases, and then have them in every layer.
            if f"{module}.bias" in found and "{}" in module and not target.endswith("norm"):
                patterns.append(f"{module}.bias")
    yield from (pattern for pattern in patterns if "{}" not in pattern)
    for layer in range(int(config["num_hidden_layers"])):
        yield from (pattern.format(layer) for pattern in patterns if "{}" in pattern)


def _read_rows(weights: Weights, name: str, order: NDArray[np.intp] | None, rows: slice) -> NDArray[np.float32]:
    if order is None:
        return weights.read(name, rows.start, rows.stop)
    wanted = order[rows]
    first = int(wanted.min())
    return weights.read(name, first, int(wanted.max()) + 1)[wanted - first]
