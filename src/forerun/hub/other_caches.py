"""What the caches of Hugging Face's libraries and of llama.cpp hold. They are only ever read.

Their folders are worked out here, since importing huggingface_hub would slow the start of every model that they hold.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

from forerun.hub.listing import GGUFListing
from forerun.hub.names import children, local_path


def listings(repository: str) -> Iterator[GGUFListing]:
    """Each has files of one commit, as far as that can be told, so that shards belong together."""
    for folder in _repository_folders(repository):
        for snapshot in _snapshots(folder):
            files = (path for path in snapshot.rglob("*") if _is_readable(path))
            yield GGUFListing({path.relative_to(snapshot).as_posix(): path for path in files})
    yield _flat_listing(repository)


def main_snapshot(repository: str) -> Path | None:
    """The folder of what has been downloaded from the main branch, if that has a config.json."""
    for folder in _repository_folders(repository):
        if (commit := _refs(folder).get("main")) and _is_readable(folder / "snapshots" / commit / "config.json"):
            return folder / "snapshots" / commit
    return None


def held_file(repository: str, name: str, marks: list[str]) -> Path | None:
    """A file with one of these digests, or of one of these commits."""
    for folder, mark in product(_repository_folders(repository), marks):
        for path in folder / "blobs" / mark, folder / "snapshots" / mark / name:
            if _is_readable(path):
                return path.resolve()
    return None


def _repository_folders(repository: str) -> list[Path]:
    """llama.cpp uses Hugging Face's layout too, in LLAMA_CACHE if that is set."""
    home = _variable("HF_HOME") or (_variable("XDG_CACHE_HOME") or local_path("~/.cache")) / "huggingface"
    roots = _variable("HF_HUB_CACHE") or _variable("HUGGINGFACE_HUB_CACHE") or home / "hub", _variable("LLAMA_CACHE")
    name = f"models--{repository.replace('/', '--')}".lower()  # the hub ignores case, and the caches keep it as typed
    return [path for root in dict.fromkeys(roots) if root for path in _open_folders(root) if path.name.lower() == name]


def _snapshots(folder: Path) -> list[Path]:
    """The main branch's, newest first. Its ref moves on with each download, and leaves earlier files behind."""
    refs = _refs(folder)
    main = refs.pop("main", None)
    ours = (path for path in _open_folders(folder / "snapshots") if path.name == main or path.name not in refs.values())
    return sorted(ours, key=lambda path: (path.name != main, -path.stat().st_mtime_ns))


def _refs(folder: Path) -> dict[str, str]:
    refs = {}
    for path in (folder / "refs").rglob("*"):
        with suppress(OSError):
            refs[path.relative_to(folder / "refs").as_posix()] = os.fsdecode(path.read_bytes()).strip()
    return refs


def _flat_listing(repository: str) -> GGUFListing:
    """Earlier builds of llama.cpp keep ORG_REPO_FILE, and manifest=ORG=REPO=TAG.json for what was asked for."""
    from platformdirs import user_cache_path

    files = children(_variable("LLAMA_CACHE") or user_cache_path("llama.cpp", appauthor=False, opinion=False))
    prefix = f"{repository.replace('/', '_')}_".lower()
    manifests = (path.name.lower().split("=") for path in files if path.name.startswith("manifest="))
    # The files of org/repo_v2 begin like those of org/repo.
    longer = tuple(other for parts in manifests if len(other := "_".join([*parts[1:3], ""])) > len(prefix))
    ours = (path for path in files if path.name.lower().startswith(prefix) and not path.name.lower().startswith(longer))
    return GGUFListing({path.name[len(prefix) :]: path for path in ours})


def _open_folders(parent: Path) -> list[Path]:
    """A cache may be shared, or filled from a container, and what another user keeps closed counts as absent."""
    return [path for path in children(parent) if os.access(path, os.R_OK | os.X_OK)]


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()


def _variable(name: str) -> Path | None:
    return local_path(os.path.expandvars(value)).absolute() if (value := os.environ.get(name)) else None
