"""llama-imatrix's two file formats: GGUF, and the older .dat."""

import math
import os
import struct
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.formats.atomic import replacing
from forerun.formats.gguf import GGUFFile
from forerun.quantize.importance import ActivationStats, Importance

_SUMS, _COUNTS = ".in_sum2", ".counts"
_KEYS = gguf.Keys.IMatrix


def read_importance(path: Path, chunk_size: int = 512) -> Importance:
    """`chunk_size` stands in where a file does not say how long its chunks were, as no .dat file does."""
    if not path.is_file():
        raise ModelError(f"{path}: {'it is not a regular file' if path.exists() else 'there is no such file'}")
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    importance = _read_gguf(GGUFFile(path), chunk_size) if is_gguf else _read_dat(path, chunk_size)
    for name, squares in importance.tensors.items():
        if not all(np.isfinite(part).all() and (part >= 0).all() for part in squares):
            raise ModelError(f"{path}: the entry for {name!r:.80} holds a negative number, NaN or infinity")
    return importance


def write_importance(importance: Importance, path: Path, *, dat: bool = False) -> None:
    with replacing(path) as partial:
        (_write_dat if dat else _write_gguf)(importance, partial)


def _read_gguf(file: GGUFFile, chunk_size: int) -> Importance:
    names = [name.removesuffix(_SUMS) for name in file.tensors if name.endswith(_SUMS) and name.isprintable()]
    if not names:
        raise ModelError(f"{file.path}: it is a GGUF file, but not an importance matrix")
    datasets = [str(name) for name in file.get(_KEYS.DATASETS, list, [])]
    importance = Importance(_count(file, _KEYS.CHUNK_SIZE) or chunk_size, _count(file, _KEYS.CHUNK_COUNT), datasets)
    for name in names:
        if name + _COUNTS not in file.tensors:
            raise ModelError(f"{file.path}: the entry for {name!r:.80} has no counts")
        sums, counts = (_widened(file.tensors[name + part].data) for part in (_SUMS, _COUNTS))
        plain = all(file.tensors[name + part].type.name == "F32" for part in (_SUMS, _COUNTS))
        if not plain or not sums.size or not counts.size or sums.size % counts.size:
            raise ModelError(f"{file.path}: the entry for {name!r:.80} is not a row of F32 sums for each count")
        importance.tensors[name] = ActivationStats(sums.reshape(counts.size, -1), counts)
    return importance


def _count(file: GGUFFile, key: str) -> int:
    if not 0 <= (count := file.get(key, int)) < 2**31:
        raise ModelError(f"{file.path}: {key} is {count}")
    return count


def _widened(data: NDArray[np.uint8] | bytes) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):  # damage may look like a signalling NaN
        return np.frombuffer(data, "<f4", len(data) // 4).astype(np.float64)


def _read_dat(path: Path, chunk_size: int) -> Importance:
    """The number of entries; each one's name, chunks and values; then perhaps all chunks and the text's name."""
    importance, size = Importance(chunk_size), path.stat().st_size
    damaged = ModelError(f"{path}: it is not an importance matrix, or it is cut short or damaged")
    with path.open("rb") as file:

        def take(count: int) -> bytes:
            if count > size - file.tell():
                raise damaged
            return file.read(count)

        def number(least: int) -> int:
            if (value := int.from_bytes(take(4), "little", signed=True)) < least:
                raise damaged
            return value

        for _ in range(number(1)):
            name, chunks = take(number(1)).decode(errors="replace"), max(number(0), 1)
            sums = _widened(take(4 * number(1)))[None] * chunk_size  # the file has each mean times the chunks
            importance.tensors[name] = ActivationStats(sums, np.array([chunks * chunk_size], np.float64))
        if file.tell() < size:
            importance.chunks = number(0)
            importance.datasets = [os.fsdecode(text)] if (text := take(number(0))) else []
        if file.tell() < size:
            raise damaged
    return importance


def _write_gguf(importance: Importance, path: Path) -> None:
    with closing(gguf.GGUFWriter(path, "")) as writer:
        writer.add_type("imatrix")
        # llama-quantize needs the list, and the writer leaves out an empty one.
        writer.add_array(_KEYS.DATASETS, [os.fsencode(name) for name in importance.datasets or [""]])
        writer.add_uint32(_KEYS.CHUNK_COUNT, min(importance.chunks, 2**31 - 1))
        writer.add_uint32(_KEYS.CHUNK_SIZE, importance.chunk_size)
        for name, (sums, counts) in sorted(importance.tensors.items()):
            writer.add_tensor(name + _SUMS, sums.astype(np.float32))
            writer.add_tensor(name + _COUNTS, counts[:, None].astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _write_dat(importance: Importance, path: Path) -> None:
    def numbers(*values: int) -> bytes:
        return struct.pack(f"<{len(values)}i", *(min(value, 2**31 - 1) for value in values))

    def text(value: str) -> bytes:
        return numbers(len(os.fsencode(value))) + os.fsencode(value)

    with path.open("wb") as file:
        file.write(numbers(len(importance.tensors)))
        for name, squares in sorted(importance.tensors.items()):
            chunks = max(math.ceil(squares.counts.max() / importance.chunk_size), 1)
            file.write(text(name) + numbers(chunks, squares.sums.size))
            file.write((squares.means() * chunks).astype("<f4").tobytes())
        file.write(numbers(importance.chunks) + text(importance.datasets[-1] if importance.datasets else ""))
