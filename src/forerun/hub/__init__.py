"""From a model's name to a local GGUF file. What only a download or a conversion needs is imported when one starts."""

import os
from collections.abc import Callable
from pathlib import Path

from forerun.errors import ModelError
from forerun.hub import folders, ollama
from forerun.hub.listing import Check, Located
from forerun.hub.names import has_hub_address, local_path, missing, naming_errors, parse_name
from forerun.hub.on_disk import OnDisk

__all__ = ["Check", "Located", "locate", "preview", "resolve"]


def resolve(name: str | os.PathLike[str]) -> Path:
    """The file of a model that need not run here, as for its vocabulary."""
    return locate(name).path


def locate(name: str | os.PathLike[str], check: Check | None = None) -> Located:
    """Takes the path of a GGUF file or of a folder, `org/repo[:QUANT]`, or the name of a model that Ollama holds.

    Repositories are downloaded and safetensors are converted, once. `check` sees the headers before a download.
    """

    def fetch(disk: OnDisk) -> Located:
        from forerun.hub import sources

        return sources.fetch(disk, check)

    return _find(name, folders.locate, fetch)


def preview(name: str | os.PathLike[str]) -> Located:
    """Like `locate`, but of a model that is not here yet it gives only the headers, and stores nothing."""

    def peek(disk: OnDisk) -> Located:
        from forerun.hub import sources

        return sources.preview(disk)

    return _find(name, folders.preview, peek)


def _find(
    name: str | os.PathLike[str],
    in_folder: Callable[[Path, str | None], Located],
    on_hub: Callable[[OnDisk], Located],
) -> Located:
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model's name must be a string or a path, not {name!r:.40}")
    if (path := local_path(name)).is_file():
        return Located(path)
    source, quant = parse_name(text := os.fspath(name))
    if isinstance(source, str):
        with naming_errors(source):
            disk = OnDisk(source, quant, only_hub=has_hub_address(text))
            return disk.find() or on_hub(disk)
    if source.is_dir():
        return in_folder(source, quant)
    if found := ollama.find(text):
        return found
    raise ModelError(f"{source} is not a folder") if source.exists() else missing(text)
