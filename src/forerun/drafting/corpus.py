"""Counting a corpus for the static tier, without holding its text or its tokens in memory."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from forerun._lookup import CorpusCounter, Table
from forerun.errors import InputError
from forerun.text import Tokenizer


def read_corpus(file: BinaryIO, name: str, block_size: int = 1 << 18) -> Iterator[str]:
    """A UTF-8 file's text as a prompt file gives it: no byte order mark, LF for CRLF, and one final newline less.

    Every piece but the first starts with a blank, so no character or backslash escape is split between two.
    """
    offset, pending = 0, b""

    def decode(data: bytes) -> str:
        try:
            text = data.decode().replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            byte, where = data[error.start], offset + error.start
            raise InputError(f"{name} is not valid UTF-8: byte 0x{byte:02X} at offset {where}") from None
        return text if offset else text.removeprefix("\ufeff")

    while block := file.read(block_size):
        pending += block
        cut = max(pending.rfind(b" "), pending.rfind(b"\n"))
        if pending[cut - 1 : cut + 1] == b"\r\n":
            cut -= 1
        if cut > 0:
            yield decode(pending[:cut])
            offset, pending = offset + cut, pending[cut:]
    yield decode(pending).removesuffix("\n")


def count_corpus(text: Iterable[str], tokenizer: Tokenizer, max_bytes: int) -> Table:
    """The followers of every two tokens of the joined text, which is tokenized as a raw prompt is."""
    counter = CorpusCounter(max_bytes)
    for tokens in tokenizer.encode_pieces(text, add_special=True, parse_special=True):
        counter.extend(tokens)
    if not counter.table:
        raise InputError("the corpus has fewer than three tokens, so there is nothing to count")
    return counter.table
