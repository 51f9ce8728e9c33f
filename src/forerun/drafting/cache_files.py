"""N-gram cache files, in forerun's format and in llama.cpp's. docs/lookup.md gives both layouts."""

import hashlib
import mmap
import os
import struct
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from forerun._lookup import MAX_VOCABULARY, FileError, Table
from forerun.errors import InputError, ModelError
from forerun.formats.atomic import replacing

_MAGIC = b"FRNGRAM\x89"  # its second int32 is negative but not -1, so no file of llama.cpp starts this way
_VERSION = 1
_HEADER = struct.Struct("<8sII32sQI")  # magic, version, id limit, vocabulary, size and CRC-32 of the body
_BODY_START = _HEADER.size + 4  # after the header's own CRC-32
_UNKNOWN = bytes(32)


class Format(StrEnum):
    FORERUN = "forerun"
    LLAMA_CPP = "llama.cpp"


@dataclass(frozen=True)
class VocabularyId:
    """What a cache's ids mean. By default that is unknown, as it is for llama.cpp's files, and any id is allowed."""

    size: int = MAX_VOCABULARY
    identity: bytes = _UNKNOWN

    @classmethod
    def of(cls, size: int, fingerprint: bytes) -> Self:
        return cls(size, hashlib.sha256(fingerprint).digest())


class CacheFile:
    """A mapped cache file of either format. Opening it reads no more than a header."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                mappable = os.fstat(file.fileno()).st_size > 0  # neither empty nor a pipe
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mappable else file.read())
        except OSError as error:
            raise ModelError(f"cannot read the n-gram cache {path}: {error.strerror}") from error

        self.format = Format.FORERUN if data[: len(_MAGIC)] == _MAGIC else Format.LLAMA_CPP
        self.identity, self._id_limit, self._checksum, self._body = _UNKNOWN, 0, 0, data
        if self.format is Format.FORERUN:
            with errors_naming(path):
                self._read_header(data)

    def table(self, vocabulary: VocabularyId, max_bytes: int) -> Table:
        """Reads and checks the whole file."""
        with errors_naming(self.path):
            if self.format is Format.LLAMA_CPP:
                return Table.unpack_llama_cpp(self._body, vocabulary.size, max_bytes)
            self._check(vocabulary)
            if zlib.crc32(self._body) != self._checksum:
                raise FileError("is damaged: its content does not match its checksum")
            return Table.unpack_index(self._body, vocabulary.size, max_bytes)

    def index(self, vocabulary: VocabularyId) -> memoryview:
        """The counts in the layout that is queried in place: the mapping itself, unless the format is llama.cpp's."""
        with errors_naming(self.path):
            if self.format is Format.LLAMA_CPP:
                return memoryview(self.table(vocabulary, sys.maxsize).pack_index())
            self._check(vocabulary)
            return self._body

    def _read_header(self, data: memoryview) -> None:
        if len(data) < _BODY_START:
            raise FileError("is cut short: it ends within its header")
        _, version, self._id_limit, self.identity, size, self._checksum = _HEADER.unpack_from(data)
        if version != _VERSION:
            raise FileError(f"is in format version {version}, and this release of forerun reads version {_VERSION}")
        if data[:_BODY_START] != _sealed(bytes(data[: _HEADER.size])):
            raise FileError("is damaged: its header does not match its checksum")
        if len(data) != _BODY_START + size:
            cause = "is cut short" if len(data) < _BODY_START + size else "is damaged"
            raise FileError(f"{cause}: it has {len(data)} bytes instead of {_BODY_START + size}")
        self._body = data[_BODY_START:]

    def _check(self, vocabulary: VocabularyId) -> None:
        if _UNKNOWN not in (self.identity, vocabulary.identity) and self.identity != vocabulary.identity:
            raise FileError("was made for another vocabulary")
        if self._id_limit > vocabulary.size:
            raise FileError(
                f"holds token id {self._id_limit - 1}, which is outside the vocabulary of {vocabulary.size} tokens"
            )


def _sealed(header: bytes) -> bytes:
    return header + zlib.crc32(header).to_bytes(4, "little")


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Puts the file's name in front of what is found to be wrong with its content."""
    try:
        yield
    except FileError as error:
        raise ModelError(f"{path} {error}") from None


def destination(path: Path) -> Path:
    """The file that saving to `path` will replace. Call this early, so that no work is lost to a mistyped name."""
    target = Path(os.path.realpath(path))  # a link stays a link, and a later change of folder does not matter
    if not target.parent.is_dir():
        raise InputError(f"cannot keep an n-gram cache at {path}: the folder {target.parent} does not exist")
    if os.path.lexists(target) and not target.is_file():
        raise InputError(f"cannot keep an n-gram cache at {path}: it is not a regular file")
    return target


def check_replaceable(path: Path) -> None:
    """A mistyped output must not cost a model, a corpus or any other file that is not a cache."""
    if not path.exists():
        return
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) == _MAGIC:
            return
    try:
        CacheFile(path).table(VocabularyId(), 1 << 20)
    except ModelError:
        raise InputError(f"will not replace {path}, which is not an n-gram cache: remove it, or name another") from None


def write_cache(path: Path, table: Table, vocabulary: VocabularyId, file_format: Format) -> None:
    """Replaces `path` in one step."""
    if file_format is Format.LLAMA_CPP:
        parts = [table.pack_llama_cpp()]
    else:
        with errors_naming(path):
            body = table.pack_index()
        header = _HEADER.pack(_MAGIC, _VERSION, table.id_limit(), vocabulary.identity, len(body), zlib.crc32(body))
        parts = [_sealed(header), body]
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            file.writelines(parts)
    except OSError as error:
        raise ModelError(f"cannot write the n-gram cache {path}: {error.strerror}") from error


def add_to_cache(path: Path, counts: Table, vocabulary: VocabularyId, max_bytes: int) -> None:
    """Adds to what the file holds now, which another process may have written, and keeps its format."""
    with locked(path):
        if not path.exists():
            write_cache(path, counts, vocabulary, Format.FORERUN)
        elif counts:
            file = CacheFile(path)
            table, file_format = file.table(vocabulary, max_bytes), file.format
            del file  # Windows does not replace a mapped file
            table.merge(counts)
            write_cache(path, table, vocabulary, file_format)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other writers, in any process, from changing the cache between a read and its replacement."""
    from filelock import FileLock

    try:
        held = FileLock(path.with_name(f".{path.name}.lock")).acquire()
    except OSError as error:
        raise ModelError(f"cannot write the n-gram cache {path}: {error.strerror}") from error
    with held:
        yield


def merge_caches(paths: Sequence[Path], max_bytes: int) -> tuple[Table, VocabularyId]:
    """Adds up the counts of one or more files. The result has the vocabulary of those that name one."""
    files = [CacheFile(path) for path in paths]
    named = {file.identity: file.path for file in files if file.identity != _UNKNOWN}
    if len(named) > 1:
        first, second, *_ = named.values()
        raise ModelError(f"{first} and {second} were made for different vocabularies")
    vocabulary = VocabularyId(identity=next(iter(named), _UNKNOWN))
    merged = files[0].table(vocabulary, max_bytes)
    for file in files[1:]:
        merged.merge(file.table(vocabulary, max_bytes))
    return merged, vocabulary
