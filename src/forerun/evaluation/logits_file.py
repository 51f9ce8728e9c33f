"""llama-perplexity's file of a base model's predictions: a header, the text's tokens, and a row for each that counts.

A row holds log-probabilities as `floor + step * code`, in 16 bits over the 16 nats below the likeliest token.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from forerun.errors import InputError
from forerun.evaluation.likelihood import scored_positions
from forerun.formats.atomic import replacing
from forerun.graph.ops import Floats

DEPTH = 16.0
_MAGIC = b"_logits_"
_HEADER = struct.Struct("<8s3i")  # the magic, the tokens in a chunk, the size of the vocabulary, the chunks
_SCALE = struct.Struct("<2f")  # a row's step and floor


def _row_bytes(vocab_size: int) -> int:
    return _SCALE.size + 2 * (vocab_size + vocab_size % 2)


def _starts_with_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return _MAGIC.startswith(file.read(len(_MAGIC)))


@contextmanager
def saving(path: Path, chunks: list[list[int]], vocab_size: int) -> Iterator[Callable[[Floats], None]]:
    """Yields a function that takes each row in turn. The file appears whole or not at all."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not (path.is_file() and _starts_with_magic(path)):
        raise InputError(f"{path} exists and is not a file of logits; choose another name")

    def save(row: Floats) -> None:
        top = float(row.max())
        floor = max(float(row.min()), top - DEPTH)
        step = (top - floor) / 0xFFFF
        codes = np.rint((np.maximum(row, floor) - floor) / (step or 1)).astype("<u2")
        file.write((_SCALE.pack(step, floor) + codes.tobytes()).ljust(_row_bytes(vocab_size), b"\0"))

    with replacing(path) as partial, partial.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, len(chunks[0]), vocab_size, len(chunks)))
        file.write(np.array(chunks, "<i4").tobytes())
        yield save


class SavedLogits:
    def __init__(self, path: Path) -> None:
        self._path, size = path, path.stat().st_size
        if not path.is_file() or size < _HEADER.size or not _starts_with_magic(path):
            raise InputError(f"{path} is not a file of logits; make one with --save-all-logits")
        with path.open("rb") as file:
            _, self.chunk_size, self.vocab_size, count = _HEADER.unpack(file.read(_HEADER.size))
            rows = len(scored_positions(self.chunk_size))
            if min(rows, self.vocab_size, count) < 1:
                raise InputError(f"{path} is damaged: its header gives {count} chunks of {self.chunk_size} tokens")
            self._start = _HEADER.size + 4 * count * self.chunk_size
            if size < (needed := self._start + count * rows * _row_bytes(self.vocab_size)):
                raise InputError(f"{path} is cut short: its {count} chunks need {needed:,} bytes, not {size:,}")
            tokens = np.fromfile(file, "<i4", count * self.chunk_size)
        if tokens.min() < 0 or tokens.max() >= self.vocab_size:
            raise InputError(f"{path} is damaged: it holds a token outside its vocabulary of {self.vocab_size}")
        self.chunks: list[list[int]] = tokens.reshape(count, -1).tolist()

    def rows(self, chunk: int) -> Iterator[Floats]:
        count, size = len(scored_positions(self.chunk_size)), _row_bytes(self.vocab_size)
        with self._path.open("rb") as file:
            file.seek(self._start + chunk * count * size)
            for _ in range(count):
                step, floor = _SCALE.unpack_from(data := file.read(size))
                if not (step >= 0 and floor >= -1e3 and floor + step * 0xFFFF <= 1e-3):
                    raise InputError(f"{self._path} is damaged: chunk {chunk + 1} does not hold log-probabilities")
                codes = np.frombuffer(data, "<u2", self.vocab_size, _SCALE.size)
                yield codes.astype(np.float32) * step + floor
