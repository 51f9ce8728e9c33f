"""Turning a repository or a local folder into a cached GGUF file."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.errors import ModelError
from forerun.hub.cache import SourceCache
from forerun.hub.listing import GGUFListing, choose_projector

if TYPE_CHECKING:
    from forerun.hub.remote import Repository

log = logging.getLogger(__name__)

_DEFAULT_OUTTYPE = "Q8_0"


def from_repository(name: str, quant: str | None) -> Path:
    """A cached model is returned as it is, with no look at the network."""
    store = SourceCache(name)
    if cached := store.find(quant):
        return cached

    from forerun.hub.remote import Repository

    with _errors_naming(name), store.locked() as scratch:
        if cached := store.find(quant):  # another process made it while this one waited
            return cached
        repository = Repository(name)
        listing = GGUFListing(repository.files)
        # Reading .bin weights needs PyTorch, so any GGUF file comes before them.
        weights = r".*\.safetensors" if listing else r".*\.safetensors|pytorch_model.*\.bin"
        convertible = "config.json" in repository.files and any(re.fullmatch(weights, f) for f in repository.files)
        if convertible and not (listing.offers(quant) if quant else listing.preferred()):
            chosen = quant or _DEFAULT_OUTTYPE
            folder = scratch / name.partition("/")[2]
            path = store.find(chosen) or store.add(chosen, _download_and_convert(repository, folder, chosen))
        elif listing:
            chosen, files = listing.choose(quant)
            files = [*files, *filter(None, [choose_projector(repository.files)])]
            path = store.find(chosen) or store.add(chosen, repository.download(files, scratch / "download"))
        else:
            raise ModelError("the repository has neither GGUF files nor safetensors or .bin weights with a config.json")
        if quant is None:
            store.set_default(chosen)
        return path


def from_folder(folder: Path, quant: str | None) -> Path:
    """A checkpoint is converted, and again whenever its files have changed. A folder of GGUF files is used in place."""
    with _errors_naming(folder):
        if not any(folder.glob("*.safetensors")) and (listing := GGUFListing(path.name for path in folder.iterdir())):
            return folder / listing.choose(quant)[1][0]
        folder, outtype = folder.resolve(), quant or _DEFAULT_OUTTYPE
        store = SourceCache(folder)
        cached = store.folder / outtype / f"{_fingerprint(folder)}.gguf"
        if not cached.exists():
            with store.locked() as scratch:
                if not cached.exists():  # another process may have made it while this one waited
                    store.add(outtype, _convert(folder, scratch / cached.name, outtype))
        return cached


@contextmanager
def downloaded(name: str, *, weights: bool) -> Iterator[Path]:
    """A folder with the repository's checkpoint or adapter, which is deleted afterwards."""
    from forerun.convert.folder import ADAPTER_CONFIG, ADAPTER_FILES, holds_only_adapter
    from forerun.hub.remote import Repository

    with SourceCache(name).locked() as scratch:
        folder = scratch / name.partition("/")[2]
        with _errors_naming(name):
            repository = Repository(name)
            if holds_only_adapter(repository.files):
                first = [name for name in ADAPTER_FILES if name in repository.files][:1]
                repository.download([ADAPTER_CONFIG, *first], folder)
            else:
                _download_checkpoint(repository, folder, weights=weights)
        yield folder


def _download_and_convert(repository: "Repository", folder: Path, outtype: str) -> list[Path]:
    from forerun.convert.writing import parse_outtype

    parse_outtype(outtype)
    _download_checkpoint(repository, folder, weights=True)
    return _convert(folder, folder / f"{folder.name}-{outtype}.gguf", outtype)


def _convert(folder: Path, outfile: Path, outtype: str) -> list[Path]:
    """The model, and its projector if it has one. That loses too much in fewer than 8 bits."""
    from forerun.convert import convert
    from forerun.convert.folder import read_json
    from forerun.convert.projector import read_projector, tower_of
    from forerun.convert.writing import parse_outtype, write_model

    convert(folder, outfile, outtype)
    if not tower_of(read_json(folder / "config.json")):
        return [outfile]
    try:
        found = read_projector(folder, folder.name)
    except ModelError as error:
        log.warning("the model will take only text: %s", error)
        return [outfile]
    recipe = parse_outtype(outtype if outtype in ("F32", "F16", "BF16") else _DEFAULT_OUTTYPE)
    return [outfile, *write_model(found.writer, outfile.with_name(f"mmproj-{recipe.name}.gguf"), found.tensors, recipe)]


def _download_checkpoint(repository: "Repository", folder: Path, *, weights: bool) -> None:
    from forerun.convert import check_config
    from forerun.convert.folder import INDEX_SUFFIX, PROCESSOR_FILES, TOKENIZER_FILES, WEIGHT_FILES, shard_names
    from forerun.convert.pooling import MODULES, pooling_file
    from forerun.convert.pytorch_files import import_torch

    repository.download(["config.json"], folder)
    check_config(folder)
    repository.download([name for name in TOKENIZER_FILES if name in repository.files], folder)
    if weights:
        repository.download([name for name in (*PROCESSOR_FILES, MODULES) if name in repository.files], folder)
        repository.download(filter(None, [pooling_file(folder)]), folder)
        first = next((name for name in WEIGHT_FILES if name in repository.files), WEIGHT_FILES[0])
        if ".bin" in first:
            import_torch()
        repository.download([first], folder)
        if first.endswith(INDEX_SUFFIX):
            repository.download(shard_names(folder / first), folder)


def _fingerprint(folder: Path) -> str:
    """Changes when a file that conversion may read does. Hashing the contents would take seconds at every start."""
    endings = (".json", ".safetensors", ".bin", ".model", ".jinja", "merges.txt", "vocab.txt")
    digest = hashlib.sha256()
    for path in sorted([*folder.iterdir(), *folder.glob("*Pooling/*")]):
        if path.name.endswith(endings) and path.is_file():
            status = path.stat()
            digest.update(ascii((path.name, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


@contextmanager
def _errors_naming(source: Path | str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from error
