"""Downloads that resume.

huggingface_hub gives each attempt a new temporary file and deletes it on any failure, so it only makes the requests.
"""

import errno
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from forerun.formats.atomic import replacing
from forerun.hub.listing import HubError
from forerun.hub.other_caches import held_file
from forerun.hub.remote import DroppedError, Repository

log = logging.getLogger(__name__)

_VERSIONS = ".versions"  # for each file here: its name in the repository, and the marks of the version that was begun
_INCOMPLETE = ".incomplete"
_REQUEST_BYTES = 1 << 32  # the hub's network refuses to send more than 50 GB in one response
_PAUSES = 0, 0.5, 2  # seconds before each new attempt, while none brings a byte
_WORTH_A_LINE = 10**7  # bytes


class Download:
    """A folder that is filled from a repository, over as many runs as it takes. Use it under the repository's lock."""

    def __init__(self, repository: Repository, folder: Path, *, links: bool = False) -> None:
        """With `links`, a file that the Hugging Face cache holds is linked to, so the folder must not be kept."""
        self.repository, self.folder, self._links = repository, folder, links
        self._versions: dict[str, list[str]] = {}
        with suppress(FileNotFoundError, ValueError):
            self._versions = json.loads((folder / _VERSIONS).read_bytes())
        begun = self._versions.items()
        self.keep_only(target for target, (name, *marks) in begun if set(marks) & set(repository.marks(name)))

    def keep_only(self, targets: Iterable[str]) -> None:
        self._versions = {target: self._versions[target] for target in targets if target in self._versions}
        kept = {_VERSIONS, *self._versions, *(target + _INCOMPLETE for target in self._versions)}
        for path in list(self.folder.rglob("*")):
            if not path.is_dir() and path.relative_to(self.folder).as_posix() not in kept:
                path.unlink()

    def has(self, name: str) -> bool:
        """Whether the file takes no request."""
        return (self.folder / name).exists() or bool(self._held(name))

    def fetch(self, names: Iterable[str] | Mapping[str, str]) -> list[Path]:
        """A mapping gives each file another name in the folder."""
        targets = names if isinstance(names, Mapping) else {name: name for name in names}
        paths = {name: self.folder / target for name, target in targets.items()}
        wanted = {name: self.repository.require(name) for name, path in paths.items() if not path.exists()}
        if wanted:
            self._versions |= {targets[name]: [name, *self.repository.marks(name)] for name in wanted}
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / _VERSIONS) as partial:
                partial.write_text(json.dumps(self._versions))
        missing = [name for name in wanted if not self._link(name, paths[name])]
        needed = sum((wanted[name].size or 0) - _length(_incomplete(paths[name])) for name in missing)
        if missing and needed > (free := shutil.disk_usage(self.folder).free):
            raise OSError(errno.ENOSPC, f"the download needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        for name in missing:
            self._complete(name, paths[name])
        return list(paths.values())

    def move_to(self, folder: Path) -> None:
        self.folder.rename(folder)
        (folder / _VERSIONS).unlink()

    def _held(self, name: str) -> Path | None:
        return held_file(self.repository.name, name, self.repository.marks(name)) if self._links else None

    def _link(self, name: str, path: Path) -> bool:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # a link to a file that is gone
        if held := self._held(name):
            with suppress(OSError):  # Windows lets few users make links
                path.symlink_to(held)
        return path.exists()

    def _complete(self, name: str, path: Path) -> None:
        """The file gets its name only once it is whole, checked and on the disk."""
        incomplete, sha256 = _incomplete(path), self.repository.require(name).sha256
        incomplete.touch()
        with incomplete.open("rb+") as file:
            self._transfer(name, file)
            os.fsync(file.fileno())
            file.seek(0)
            is_damaged = sha256 and hashlib.file_digest(file, "sha256").hexdigest() != sha256
        if is_damaged:
            incomplete.unlink()
            raise HubError(f"{name} does not have the SHA-256 that the hub lists, and was deleted; try again")
        incomplete.replace(path)

    def _transfer(self, name: str, file: BinaryIO) -> None:
        console = Console(stderr=True)
        columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
        progress = Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        )
        furthest = done = file.seek(0, os.SEEK_END)
        pauses, is_first = iter(_PAUSES), True
        with progress:
            task = progress.add_task(name, total=None, completed=done)
            while True:
                try:
                    # The last byte is asked for again, so that the range is never empty.
                    with self.repository.read(name, max(done - 1, 0), _REQUEST_BYTES) as (start, size, chunks):
                        if is_first and size and size >= _WORTH_A_LINE:
                            resumed = f", from {start / size:.0%}" if start else ""
                            log.info("downloading %s (%.0f MB)%s", name, size / 1e6, resumed)
                        is_first, done = False, file.seek(start)
                        for chunk in chunks:
                            done += file.write(chunk)
                            file.flush()  # so that a kill loses nothing
                            progress.update(task, completed=done, total=size)
                    if size is None or done == size:
                        file.truncate(done)
                        return
                    if done <= furthest:
                        raise DroppedError(f"the download of {name} failed: it ends at {done:,} of {size:,} bytes")
                except DroppedError as error:
                    if done <= furthest:
                        if (pause := next(pauses, None)) is None:
                            raise HubError(f"{error}; the same command resumes it") from error
                        time.sleep(pause)
                if done > furthest:
                    furthest, pauses = done, iter(_PAUSES)


def _incomplete(path: Path) -> Path:
    return path.with_name(path.name + _INCOMPLETE)


def _length(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
