"""From a transformers checkpoint to a GGUF file, without PyTorch and in bounded memory."""

import logging
from pathlib import Path
from typing import Any

import gguf

from forerun.convert.folder import Weights, read_json
from forerun.convert.plan import plan_tensors
from forerun.convert.source import Source, files_in, new_writer
from forerun.convert.vocabulary import add_vocabulary
from forerun.convert.writing import parse_outtype, write_model
from forerun.errors import ModelError
from forerun.models import architectures
from forerun.models.checkpoint import Checkpoint
from forerun.models.parameters import MAX_SIZE
from forerun.models.settings import Config, Metadata

log = logging.getLogger(__name__)

_VALUE_TYPES = {
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    bool: gguf.GGUFValueType.BOOL,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


def convert(source: Path, outfile: Path, outtype: str = "Q8_0") -> None:
    """Converts the checkpoint in the folder `source`. `outfile` appears whole or not at all."""
    recipe = parse_outtype(outtype)
    found = read_checkpoint(source, source.resolve().name)
    log.info("converting %s to %s", source.resolve().name, recipe.name)
    write_model(found.writer, outfile, found.tensors, recipe, inputs=found.files)


def read_checkpoint(folder: Path, name: str, *, vocab_only: bool = False) -> Source:
    """With `vocab_only`, the folder need not hold any weights."""
    config = read_json(folder / "config.json")
    architecture, checkpoint = find_architecture(config)
    metadata = _checked(checkpoint.metadata())
    weights = None if vocab_only else Weights(folder)
    tensors = plan_tensors(weights, architecture, checkpoint) if weights else []

    writer = new_writer(architecture, "model", name)
    for key, value in metadata.items():
        writer.add_key_value(f"{architecture}.{key}", value, _VALUE_TYPES[type(value)])
    add_vocabulary(writer, folder, config, checkpoint.settings.count("vocab_size"))
    # Of the 16-bit types, BF16 loses nothing of its own weights, and F16 least of the others.
    return Source(writer, tensors, files_in(folder), "BF16" if weights and "BF16" in weights.types.values() else "F16")


def check_config(source: Path) -> None:
    """Raises what `convert` would about config.json, so that nobody downloads weights that cannot be used."""
    config = read_json(source / "config.json")
    _checked(find_architecture(config)[1].metadata())


def _checked(metadata: Metadata) -> Metadata:
    """Tensors would bear the sizes out, but a vocabulary is converted without any."""
    for key, value in metadata.items():
        for entry in value if isinstance(value, list) else [value]:
            if isinstance(entry, int) and not 0 <= entry <= MAX_SIZE:
                raise ModelError(f"config.json makes {key} {entry}, but it must be from 0 to {MAX_SIZE}")
    return metadata


def find_architecture(config: Config) -> tuple[str, Checkpoint]:
    known = {
        class_name: (name, architecture.checkpoint)
        for name, architecture in architectures().items()
        for class_name in architecture.checkpoint.classes
    }
    listed: Any = config.get("architectures")
    if not isinstance(listed, list) or not listed:
        raise ModelError("config.json does not list the model's class under 'architectures'")
    if str(listed[0]) not in known:
        raise ModelError(f"unknown architecture {listed[0]!r}; forerun converts {', '.join(sorted(known))}")
    name, checkpoint = known[listed[0]]
    return name, checkpoint(config)
