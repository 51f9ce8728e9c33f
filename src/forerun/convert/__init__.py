"""From a transformers checkpoint to a GGUF file, without PyTorch and in bounded memory."""

import logging
from pathlib import Path
from typing import Any

from forerun.convert.folder import Weights, read_json
from forerun.convert.generation import add_sampling
from forerun.convert.plan import plan_tensors
from forerun.convert.pooling import read_dense_layers, read_pooling
from forerun.convert.source import ModelPlan, add_metadata, check_sizes, files_in, native_outtype, new_writer
from forerun.convert.vocabulary import add_vocabulary
from forerun.convert.writing import parse_outtype, write_model
from forerun.errors import ModelError
from forerun.models import architectures
from forerun.models.checkpoint import Checkpoint
from forerun.models.settings import Config, Settings
from forerun.models.vision import WRAPPERS, wrapped_model

log = logging.getLogger(__name__)


def convert(source: Path, outfile: Path, outtype: str = "Q8_0") -> None:
    """Converts the checkpoint in the folder `source`. `outfile` appears whole or not at all."""
    recipe = parse_outtype(outtype)
    found = read_checkpoint(source, source.resolve().name)
    log.info("converting %s to %s", source.resolve().name, recipe.name)
    write_model(found.writer, outfile, found.tensors, recipe, inputs=found.files)


def read_checkpoint(folder: Path, name: str, *, vocab_only: bool = False) -> ModelPlan:
    """With `vocab_only`, the folder need not hold any weights."""
    config = read_json(folder / "config.json")
    if not vocab_only and (pooling := read_pooling(folder)):
        config["pooling_type"] = pooling.value
    architecture, checkpoint = find_architecture(config)
    check_sizes(checkpoint.metadata())  # a fault of the config comes before one of the weights
    weights = None if vocab_only else Weights(folder)
    if weights:
        checkpoint.read_integers(weights.shapes, weights.integers)
        if layers := read_dense_layers(folder):
            checkpoint.add_dense_layers(layers)
    metadata = check_sizes(checkpoint.metadata())
    tensors = plan_tensors(weights, architecture, checkpoint) if weights else []

    writer = new_writer(architecture, "model", name)
    add_metadata(writer, metadata)
    add_sampling(writer, folder)
    add_vocabulary(writer, folder, config, checkpoint)
    return ModelPlan(writer, tensors, files_in(folder), native_outtype(weights))


def check_config(source: Path) -> None:
    """Raises what `convert` would about config.json, so that nobody downloads weights that cannot be used."""
    config = read_json(source / "config.json")
    check_sizes(find_architecture(config)[1].metadata())


def find_architecture(config: Config) -> tuple[str, Checkpoint]:
    known = {class_name for architecture in architectures().values() for class_name in architecture.checkpoint.classes}
    listed: Any = config.get("architectures")
    if not isinstance(listed, list) or not listed:
        raise ModelError("config.json does not list the model's class under 'architectures'")
    if (class_name := str(listed[0])) in WRAPPERS:
        class_name, config = wrapped_model(config)
    for name, architecture in architectures().items():
        if class_name in architecture.checkpoint.classes and architecture.checkpoint.fits(Settings(config)):
            return name, architecture.checkpoint(config)
    if class_name in known:
        raise ModelError(f"config.json describes a kind of {class_name} that is not supported")
    raise ModelError(f"unknown architecture {class_name!r}; forerun converts {', '.join(sorted([*known, *WRAPPERS]))}")
