"""A checkpoint's vision encoder, as one of llama.cpp's `--mmproj` files."""

from pathlib import Path

from forerun.convert.folder import PROCESSOR_FILES, Weights, read_json
from forerun.convert.plan import PlannedFile
from forerun.convert.source import ModelPlan, add_metadata, check_sizes, files_in, native_outtype, new_writer
from forerun.convert.source_tensors import stored
from forerun.convert.tokenizer_json import read_tokenizer_json
from forerun.convert.writing import PlannedTensor
from forerun.errors import ModelError
from forerun.models.lazy import LazyTensor
from forerun.models.parameters import TensorError
from forerun.models.settings import Config
from forerun.models.vision import TOWERS
from forerun.models.vision.checkpoint import TowerCheckpoint
from forerun.models.vision.tower import TokenLimits, Tower


def tower_of(config: Config) -> type[Tower] | None:
    return next((tower for tower in TOWERS.values() if tower.checkpoint.fits(config)), None)


def read_projector(folder: Path, name: str) -> ModelPlan:
    """Like a model, it is checked by tracing it before a byte is written."""
    family, checkpoint = _read_settings(folder)
    metadata, weights = check_sizes(checkpoint.metadata()), Weights(folder)

    tensors, origins = dict[str, LazyTensor](), dict[str, str]()
    for row, token in checkpoint.token_rows.items():
        origins[row], tensors[row] = _token_row(folder, weights, token)
    for origin, shape in weights.shapes.items():
        if target := checkpoint.rename(origin):
            weights.check(origin)
            try:
                converted = checkpoint.convert(target, _stored(weights, origin))
            except (ValueError, IndexError):
                raise ModelError(f"tensor {origin} has shape {list(shape)}, which does not fit config.json") from None
            if repeated := converted.keys() & origins.keys():
                raise ModelError(f"tensors {origins[min(repeated)]} and {origin} stand for the same weights")
            tensors |= converted
            origins |= dict.fromkeys(converted, origin)
    try:
        tower = family(PlannedFile("clip", metadata, tensors), TokenLimits())
        tower.trace()
    except TensorError as error:
        if error.name not in origins:
            raise ModelError(f"the checkpoint lacks the vision encoder's tensor {error.name}") from None
        found = f"tensor {origins[error.name]} has shape {list(weights.shapes[origins[error.name]])}"
        raise ModelError(f"{found}, but config.json implies {list(error.expected)} for {error.name}") from None
    if unknown := [origins[name] for name in tower.parameters.unused]:
        raise ModelError(f"unknown tensor {min(unknown)}: config.json describes a vision encoder without it")

    writer = new_writer("clip", "mmproj", name)
    add_metadata(writer, metadata)
    planned = [PlannedTensor(name, tensor.shape, tensor.read) for name, tensor in sorted(tensors.items())]
    return ModelPlan(writer, planned, files_in(folder), native_outtype(weights))


def _read_settings(folder: Path) -> tuple[type[Tower], TowerCheckpoint]:
    config = read_json(folder / "config.json")
    if not (family := tower_of(config)):
        classes = sorted({name for tower in TOWERS.values() for name in tower.checkpoint.classes})
        raise ModelError(f"the checkpoint has no vision encoder that forerun converts: {', '.join(classes)}")
    apart, combined = (read_json(folder / file, optional=True) for file in PROCESSOR_FILES)
    nested = combined.get("image_processor")
    return family, family.checkpoint(config, nested if isinstance(nested, dict) else apart)


def _stored(weights: Weights, name: str) -> LazyTensor:
    """A file keeps a scalar as a vector."""
    return stored(weights, name) if weights.shapes[name] else LazyTensor.vector(1, lambda: weights.read(name, 0, 1))


def _token_row(folder: Path, weights: Weights, token: str) -> tuple[str, LazyTensor]:
    """The name of the text model's embedding, and the token's row of it."""
    added = read_tokenizer_json(folder / "tokenizer.json").added
    index = next((index for index, entry in added.items() if entry["content"] == token), None)
    if index is None:
        raise ModelError(f"tokenizer.json lacks {token}, which the vision encoder needs")
    for name, shape in weights.shapes.items():
        if name.endswith("embed_tokens.weight") and len(shape) == 2 and index < shape[0]:
            weights.check(name)
            return name, LazyTensor.vector(shape[1], weights.read(name, index, index + 1).ravel)
    raise ModelError(f"the checkpoint lacks a tensor embed_tokens.weight with a row for {token}")
