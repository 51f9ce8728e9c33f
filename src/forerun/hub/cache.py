"""The folder of downloaded and converted models. Its layout is a stored format, which docs/models.md describes."""

import errno
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from forerun.errors import ModelError
from forerun.formats.atomic import replacing
from forerun.hub.listing import is_projector
from forerun.hub.names import local_path, split_quant

log = logging.getLogger(__name__)

_DEFAULT = ".default"  # the quantisation that the bare name stands for
_SOURCE = ".source"  # the path of the folder that was converted


def cache_folder() -> Path:
    chosen = os.environ.get("FORERUN_CACHE")
    return (Path(chosen).expanduser() if chosen else user_cache_path("forerun", appauthor=False)).absolute() / "models"


@dataclass(frozen=True)
class CachedModel:
    name: str  # as `resolve` and `remove` take it
    path: Path
    size: int  # in bytes, over all shards and the projector


class SourceCache:
    """The cached models of one repository or local folder: a subfolder for each quantisation.

    A subfolder appears and disappears by one rename, so reading needs no lock. Changes are made inside `locked`.
    """

    def __init__(self, source: Path | str) -> None:
        self._source = source
        if isinstance(source, Path):
            self.folder = cache_folder() / "folders" / _digest(source)
        else:
            self.folder = cache_folder() / "hub" / source
        # Spellings that differ in case share a folder on some file systems, so they share a lock.
        self._key = _digest(str(source).lower())
        self._scratch = cache_folder() / "partial" / self._key

    def quants(self) -> list[str]:
        return sorted({path.parent.name for path in _gguf_files(self.folder, "*/*")})

    def files(self, quant: str) -> list[Path]:
        """The model's, and then its projector."""
        return sorted(_gguf_files(self.folder / quant, "*"), key=lambda path: is_projector(path.name))

    def find(self, quant: str | None) -> Path | None:
        """The model's file, or its first shard, if it is cached."""
        if quant is None:
            with suppress(FileNotFoundError):
                quant = os.fsdecode((self.folder / _DEFAULT).read_bytes()).strip()
        return self.files(quant)[0] if quant is not None and quant in self.quants() else None

    @contextmanager
    def locked(self) -> Iterator[Path]:
        """Excludes other writers, and yields an empty folder whose contents are deleted afterwards."""
        from filelock import FileLock, Timeout

        locks = cache_folder() / "locks"
        try:
            locks.mkdir(parents=True, exist_ok=True)
            for leftover in self._scratch.parent.glob("*"):  # one whose lock is free belonged to a killed process
                with suppress(Timeout), FileLock(locks / leftover.name, blocking=False):
                    shutil.rmtree(leftover, ignore_errors=True)
            lock = FileLock(locks / self._key)
            try:
                held = lock.acquire(blocking=False)
            except Timeout:
                log.info("waiting for another process that is preparing %s", self._source)
                held = lock.acquire()
            with held:
                shutil.rmtree(self._scratch, ignore_errors=True)  # that process may have been killed meanwhile
                self._scratch.mkdir(parents=True)
                try:
                    yield self._scratch
                finally:
                    shutil.rmtree(self._scratch, ignore_errors=True)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise ModelError(f"the disk of {cache_folder()} is full; free space or set FORERUN_CACHE") from error
            raise

    def add(self, quant: str, files: list[Path]) -> Path:
        """Moves finished files into the cache, in place of what `quant` held, and returns the first."""
        entry = self._scratch / ".new"
        entry.mkdir()
        for file in files:
            with file.open("rb+") as finished:  # or a power cut could leave the name without the data
                os.fsync(finished.fileno())
            file.rename(entry / file.name)
        self.folder.mkdir(parents=True, exist_ok=True)
        if isinstance(self._source, Path):
            self._note(_SOURCE, str(self._source))
        self.discard(quant)
        entry.rename(self.folder / quant)
        return self.folder / quant / files[0].name

    def set_default(self, quant: str) -> None:
        self._note(_DEFAULT, quant)

    def discard(self, quant: str) -> None:
        with suppress(FileNotFoundError):
            (self.folder / quant).rename(self._scratch / f".old-{quant}")

    def _note(self, name: str, text: str) -> None:
        with replacing(self.folder / name) as partial:
            partial.write_bytes(os.fsencode(text))


def cached_models() -> list[CachedModel]:
    models = []
    for source in _sources():
        store = SourceCache(source)
        for quant in store.quants():
            files = store.files(quant)
            models.append(CachedModel(f"{source}:{quant}", files[0], sum(file.stat().st_size for file in files)))
    return models


def remove(name: str) -> list[str]:
    """Deletes one quantisation, or all of them if none is named, and returns the names of what was deleted."""
    base, quant = split_quant(name)
    # The name is only compared with what is cached, so it cannot lead out of the cache.
    meant = (base, local_path(base).resolve())
    for source in _sources():
        store = SourceCache(source)
        if base and source in meant and (doomed := [cached for cached in store.quants() if quant in (None, cached)]):
            with store.locked():
                for cached in doomed:
                    store.discard(cached)
                if not store.quants():
                    shutil.rmtree(store.folder, ignore_errors=True)
            return [f"{source}:{cached}" for cached in doomed]
    raise ModelError(f"{name} is not in the cache; `forerun models list` shows what is")


def _sources() -> Iterator[Path | str]:
    root = cache_folder()
    yield from (f"{path.parent.name}/{path.name}" for path in sorted(root.glob("hub/*/*")))
    yield from sorted(Path(os.fsdecode(note.read_bytes())) for note in root.glob(f"folders/*/{_SOURCE}"))


def _gguf_files(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(f"{pattern}.[gG][gG][uU][fF]"))


def _digest(text: Path | str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
