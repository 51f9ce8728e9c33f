"""Reads the text files that users give: UTF-8, or UTF-16 with its byte-order mark. The path `-` is standard input."""

import codecs
import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO

import webencodings

from forerun.errors import InputError

STDIN = Path("-")
BLOCK_SIZE = 1 << 18


def _as_surrogate(error: UnicodeError) -> tuple[str, int]:
    """Like "surrogateescape", which itself fails on the bytes below 0x80 that broken UTF-16 has."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("forerun.surrogate", _as_surrogate)


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    if path == STDIN and sys.stdin is None:
        raise InputError("standard input is closed")
    try:
        opened = nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    with opened as file:
        yield file


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """The path itself, or for standard input that of a private, temporary copy."""
    if path != STDIN:
        yield path
        return
    with open_bytes(path) as source, tempfile.NamedTemporaryFile(prefix="forerun-stdin-") as copy:
        shutil.copyfileobj(source, copy)
        copy.flush()
        yield Path(copy.name)


def read_text(path: Path, *, name: str | None = None, keep_line_ends: bool = False) -> str:
    """The whole text, with LF for CRLF and CR unless they are kept. Errors call the file `name`."""
    with open_bytes(path) as file:
        return "".join(stream_text(file, name or display_name(path), keep_line_ends=keep_line_ends))


def read_lines(path: Path, max_length: int) -> Iterator[str]:
    """One line at a time, without its end, and cut to `max_length` characters.

    A bad byte spoils only its own line, where it stands as the lone surrogate U+DC00 + byte.
    """
    line = ""
    with open_bytes(path) as file:
        for piece in stream_text(file, display_name(path), errors="forerun.surrogate"):
            first, *others = piece.split("\n")
            line += first[: max_length - len(line)]
            for other in others:
                yield line
                line = other[:max_length]
    if line:
        yield line


def stream_text(
    file: BinaryIO, name: str, block_size: int = BLOCK_SIZE, *, keep_line_ends: bool = False, errors: str = "strict"
) -> Iterator[str]:
    """The text of `read_text`, a block at a time."""
    decoder = webencodings.IncrementalDecoder(webencodings.UTF8, errors)
    lines, end, final = io.IncrementalNewlineDecoder(decoder, translate=not keep_line_ends), 0, False
    while not final:
        try:
            block = file.read(block_size)
            end += len(block)
            final = not block or (len(block) < block_size and file.isatty())  # a terminal reports its end only once
            piece = lines.decode(block, final)
        except OSError as error:
            raise InputError(f"{name}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            raise _invalid(name, decoder.encoding.name.upper(), error, end) from None
        yield piece


def decode_verbatim(data: bytes, name: str) -> str:
    """UTF-8 in which every byte counts, even a byte-order mark: an argument, or a file that is given as binary."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise _invalid(name, "UTF-8", error, len(data)) from None


def _invalid(name: str, encoding: str, error: UnicodeDecodeError, end: int) -> InputError:
    """`end` is the offset at which the bytes that the decoder was looking at end."""
    offset = end - len(error.object) + error.start
    return InputError(f"{name} is not valid {encoding}: byte 0x{error.object[error.start]:02X} at offset {offset}")
