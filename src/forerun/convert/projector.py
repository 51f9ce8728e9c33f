"""A checkpoint's vision encoder, as one of llama.cpp's `--mmproj` files."""

from pathlib import Path

from forerun.convert.folder import PROCESSOR_FILES, Weights, read_json
from forerun.convert.plan import PlannedFile
from forerun.convert.source import ModelPlan, add_metadata, check_sizes, files_in, native_outtype, new_writer
from forerun.convert.source_tensors import stored
from forerun.convert.writing import PlannedTensor
from forerun.errors import ModelError
from forerun.models.lazy import LazyTensor
from forerun.models.parameters import TensorError
from forerun.models.settings import Config
from forerun.models.vision import TOWERS
from forerun.models.vision.tower import TokenLimits, Tower

_CLASSES = {name: tower for tower in TOWERS.values() for name in tower.checkpoint.classes}


def tower_of(config: Config) -> type[Tower] | None:
    listed = config.get("architectures")
    return _CLASSES.get(str(listed[0])) if isinstance(listed, list) and listed else None


def read_projector(folder: Path, name: str) -> ModelPlan:
    """Like a model, it is checked by tracing it before a byte is written."""
    config = read_json(folder / "config.json")
    if not (family := tower_of(config)):
        raise ModelError(f"the checkpoint has no vision encoder that forerun converts: {', '.join(sorted(_CLASSES))}")
    apart, combined = (read_json(folder / file, optional=True) for file in PROCESSOR_FILES)
    nested = combined.get("image_processor")
    checkpoint = family.checkpoint(config, nested if isinstance(nested, dict) else apart)
    metadata, weights = check_sizes(checkpoint.metadata()), Weights(folder)

    tensors, origins = dict[str, LazyTensor](), dict[str, str]()
    for origin, shape in weights.shapes.items():
        if target := checkpoint.rename(origin):
            weights.check(origin)
            try:
                converted = checkpoint.convert(target, stored(weights, origin))
            except (ValueError, IndexError):
                raise ModelError(f"tensor {origin} has shape {list(shape)}, which does not fit config.json") from None
            tensors |= converted
            origins |= dict.fromkeys(converted, origin)
    try:
        tower = family(PlannedFile("clip", metadata, tensors), TokenLimits())
        tower.programs()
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
