"""A model of which only the headers are here. The loader can trace it like any other."""

import mmap
import struct
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.formats.gguf import GGUFFile, Tensor
from forerun.formats.gguf_header import Header, read_header

LARGEST_HEADER = 1 << 27  # bytes; one with the largest vocabularies has about 16 MB


def gguf_header(chunks: Iterable[bytes], size: int) -> Header:
    """Reads from the start of a file of that size, and takes at most twice the header's own length."""
    start, tried, refused = bytearray(), 0, False
    for chunk in chunks:
        start += chunk
        if len(start) >= max(2 * tried, 1024):
            try:
                if header := _parse(start, size):
                    return header
            except ModelError:
                if refused:
                    raise
                refused = True  # once may be chance: a name that is cut short can equal another
            tried = len(start)
    if header := _parse(start, size):
        return header
    raise ModelError(f"the file is damaged: its header does not end within {len(start):,} bytes")


def safetensors_header(chunks: Iterable[bytes]) -> bytes:
    """Its length in 8 bytes, and then that much JSON."""
    start = bytearray()
    for chunk in chunks:
        start += chunk
        if len(start) >= 8:
            if (end := 8 + int.from_bytes(start[:8], "little")) > LARGEST_HEADER:
                break
            if len(start) >= end:
                return bytes(start[:end])
    raise ModelError("the file is damaged: it does not begin with a safetensors header")


class HeaderFile(GGUFFile):
    """Every value of its tensors is 1, and every byte 0."""

    def __init__(self, paths: Sequence[Path], headers: Sequence[Header]) -> None:
        self.path, self.paths, first = paths[0], list(paths), headers[0]
        self.version, self.metadata, self.value_types = first.version, first.metadata, first.value_types
        if (count := self.get("split.count", int, 1)) > len(headers):
            raise ModelError(f"{self.path}: it is one of {count} shards, and its name does not lead to the others")
        entries = {name: entry for header in headers for name, entry in header.tensors.items()}
        zeros = _zeros(max((entry.size for entry in entries.values()), default=0) + 1)
        self.tensors = {name: _Absent(name, entry._replace(offset=0), zeros, 0) for name, entry in entries.items()}


class _Absent(Tensor):
    def to_float(self, rows: slice = slice(None)) -> NDArray[np.float32]:
        return np.broadcast_to(np.float32(1), self.shape or 1)[rows]


class _Start(bytes):
    """The first bytes of a file, with the whole file's length, against which the parser checks every count."""

    size: int

    def __len__(self) -> int:
        return self.size


def _parse(start: bytearray, size: int) -> Header | None:
    """None if the header goes on."""
    buffer = _Start(start)
    buffer.size = size
    try:
        header = read_header(cast(mmap.mmap, buffer))
    except (struct.error, ValueError):  # from struct and from NumPy, on reading past the bytes that are here
        return None
    return header if min(header.data_start, size) <= len(start) or header.tensors else None


def _zeros(size: int) -> mmap.mmap:
    """Pages that cannot be written cost no memory, and the system grants any number of them."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size, access=mmap.ACCESS_READ)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
