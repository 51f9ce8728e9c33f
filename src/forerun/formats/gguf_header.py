"""Parses the header of one GGUF file. No count in it is believed before the bytes it implies are known to exist."""

import math
import struct
from collections.abc import Callable
from mmap import mmap
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from forerun.errors import ModelError
from forerun.formats.weight_types import BLOCK_SIZES, BY_NUMBER, StoredType

_MAX_DIMENSIONS = 4
_MAX_NESTING = 8
_MAX_ALIGNMENT = 1 << 30
_MAX_EXTENT = 1 << 40

_NUMBERS: dict[int, str] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}

# What people get instead of a model, by its first bytes in lower case.
_IMPOSTORS = {
    (b"version https://git-lfs",): "it is a Git LFS pointer; fetch the real file with `git lfs pull`",
    (b"<!doctype", b"<html", b"<?xml"): "it is a web page; download the file itself, not the page about it",
    (
        b"lmgg",
        b"fmgg",
        b"tjgg",
        b"algg",
    ): "it is in the old GGML format; `forerun convert` makes a GGUF file of a llama model",
    (b"pk\x03\x04",): "it is a zip archive, perhaps a PyTorch checkpoint",
}

T = TypeVar("T")


class TensorEntry(NamedTuple):
    """Where a tensor lies. `shape` is in NumPy's order; `offset` counts from the start of the data section."""

    type: StoredType
    shape: tuple[int, ...]
    offset: int
    size: int


class Header(NamedTuple):
    version: int
    metadata: dict[str, Any]
    value_types: dict[str, str]
    tensors: dict[str, TensorEntry]
    data_start: int


def read_header(buffer: mmap) -> Header:
    """Returns a header whose tensors all lie inside `buffer`, or raises ModelError."""
    _check_magic(buffer[:256])
    reader = _Reader(buffer, 4)
    version = reader.number("<I")
    _check_version(version)
    tensor_count, key_count = reader.count("tensors", 24), reader.count("metadata keys", 13)
    fields = reader.table(key_count, "key", reader.field)
    metadata = {key: value for key, (_, value) in fields.items()}
    value_types = {key: kind for key, (kind, _) in fields.items()}
    tensors = reader.table(tensor_count, "tensor", reader.tensor)

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment <= _MAX_ALIGNMENT or alignment.bit_count() != 1:
        raise ModelError(f"general.alignment is {alignment!r:.40}; it must be a power of two up to {_MAX_ALIGNMENT}")
    data_start = reader.position + -reader.position % alignment
    _check_layout(tensors, alignment, max(len(buffer) - data_start, 0))
    return Header(version, metadata, value_types, tensors, data_start)


def _check_magic(start: bytes) -> None:
    if b"GGUF".startswith(start[:4]):
        return
    causes = (cause for prefixes, cause in _IMPOSTORS.items() if start.lstrip().lower().startswith(prefixes))
    raise ModelError(f"not a GGUF file: {next(causes, f'it starts with {start[:12]!r}')}")


def _check_version(version: int) -> None:
    if version and version % 0x10000 == 0:
        raise ModelError("the file is big-endian; only little-endian GGUF files are supported")
    if version not in (2, 3):
        raise ModelError(f"GGUF version {version} is not supported, only 2 and 3")


def _check_layout(tensors: dict[str, TensorEntry], alignment: int, available: int) -> None:
    end = 0
    for name, entry in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].size)):
        if entry.offset % alignment:
            raise ModelError(f"tensor {name!r:.80} has offset {entry.offset}, not a multiple of {alignment}")
        if entry.offset < end:  # else a small file could stand for any amount of weights
            raise ModelError(f"tensor {name!r:.80} overlaps the tensor before it")
        end = entry.offset + entry.size
    if end > available:
        raise ModelError(f"the file is cut short: its tensors need {end:,} bytes, and {available:,} are there")


class _Reader:
    def __init__(self, buffer: mmap, position: int) -> None:
        self.buffer, self.position = buffer, position

    def advance(self, size: int) -> int:
        """Steps over `size` bytes and returns where they start."""
        start, self.position = self.position, self.position + size
        if self.position > len(self.buffer):
            raise ModelError("the file is cut short inside its header")
        return start

    def number(self, layout: str) -> Any:
        return struct.unpack_from(layout, self.buffer, self.advance(struct.calcsize(layout)))[0]

    def count(self, what: str, least_size: int) -> int:
        count: int = self.number("<Q")
        if count * least_size > len(self.buffer) - self.position:
            raise ModelError(f"the file is cut short or damaged: it has no room for {count:,} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        # The hot loop: a vocabulary and its merges are some 300,000 strings.
        buffer, position, length_at = self.buffer, self.position, struct.Struct("<Q").unpack_from
        limit, strings = len(buffer), []
        for _ in range(count):
            start = position + 8
            if start > limit or (position := start + length_at(buffer, position)[0]) > limit:
                raise ModelError("the file is cut short or damaged: a string runs past its end")
            strings.append(buffer[start:position].decode("utf-8", "surrogateescape"))  # tokens may be any bytes
        self.position = position
        return strings

    def kind(self) -> GGUFValueType:
        code = self.number("<I")
        if code > GGUFValueType.FLOAT64:
            raise ModelError(f"unknown value type {code}")
        return GGUFValueType(code)

    def field(self) -> tuple[str, Any]:
        """A value with the name of its type, such as UINT32 or [STRING]."""
        kind = self.kind()
        if kind != GGUFValueType.ARRAY:
            return kind.name, self.number(_NUMBERS[kind]) if kind in _NUMBERS else self.strings(1)[0]
        kind = self.kind()
        return f"[{kind.name}]", self.array(kind)

    def array(self, kind: GGUFValueType, depth: int = 1) -> Any:
        if kind in _NUMBERS:
            dtype = np.dtype(_NUMBERS[kind])
            count = self.count("numbers", dtype.itemsize)
            return np.frombuffer(self.buffer, dtype, count, self.advance(count * dtype.itemsize))
        if kind == GGUFValueType.STRING:
            return self.strings(self.count("strings", 8))
        if depth == _MAX_NESTING:
            raise ModelError(f"arrays are nested more than {_MAX_NESTING} deep")
        return [self.array(self.kind(), depth + 1) for _ in range(self.count("arrays", 12))]

    def tensor(self) -> TensorEntry:
        dimensions = self.number("<I")
        if dimensions > _MAX_DIMENSIONS:
            raise ModelError(f"{dimensions} dimensions are more than the {_MAX_DIMENSIONS} allowed")
        shape = tuple(reversed([self.number("<Q") for _ in range(dimensions)]))
        elements = math.prod(shape)
        if math.prod(filter(None, shape)) > _MAX_EXTENT:  # NumPy minds the other axes of an empty array too
            raise ModelError(f"the shape {shape} is absurdly large")
        code = self.number("<I")
        if code not in BY_NUMBER:
            raise ModelError(f"unknown tensor type {code}")
        kind, row = BY_NUMBER[code], shape[-1] if shape else 1
        block, block_bytes = BLOCK_SIZES[kind]
        if row % block:
            raise ModelError(f"its row length {row} is not a multiple of {block}, the block size of {kind.name}")
        return TensorEntry(kind, shape, self.number("<Q"), elements // block * block_bytes)

    def table(self, count: int, what: str, read_entry: Callable[[], T]) -> dict[str, T]:
        """Reads `count` pairs of a name and an entry."""
        table: dict[str, T] = {}
        for _ in range(count):
            [name] = self.strings(1)
            if name in table:
                raise ModelError(f"{what} {name!r:.80} appears twice")
            try:
                table[name] = read_entry()
            except ModelError as error:
                raise ModelError(f"{what} {name!r:.80}: {error}") from None
        return table
