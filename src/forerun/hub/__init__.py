"""From a model's name to a local GGUF file. What only a download or a conversion needs is imported when one starts."""

import os
from pathlib import Path

from forerun.errors import ModelError
from forerun.hub.listing import choose_projector
from forerun.hub.names import local_path, missing, parse_name


def resolve(name: str | os.PathLike[str]) -> Path:
    """Returns the GGUF file for a path to one, for a Hugging Face folder, or for `org/repo[:QUANT]`.

    Repositories are downloaded and safetensors are converted, once. For a split model the first shard is returned.
    """
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model's name must be a string or a path, not {name!r:.40}")
    if (path := local_path(name)).is_file():
        return path
    source, quant = parse_name(os.fspath(name))
    if isinstance(source, Path) and not source.is_dir():
        raise ModelError(f"{source} is not a folder") if source.exists() else missing(os.fspath(name))

    from forerun.hub import sources

    return sources.from_folder(source, quant) if isinstance(source, Path) else sources.from_repository(source, quant)


def projector_of(name: str | os.PathLike[str], model: Path) -> Path | None:
    """The projector that came with a model, if that was named as a folder or a repository."""
    if local_path(name).is_file():
        return None
    chosen = choose_projector(path.name for path in model.parent.iterdir())
    return model.with_name(chosen) if chosen else None
