"""Counting a corpus for the static tier, without holding its text or its tokens in memory."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from forerun._lookup import CorpusCounter, Table
from forerun.errors import InputError
from forerun.formats.text import BLOCK_SIZE, stream_text
from forerun.text import Tokenizer


def read_corpus(file: BinaryIO, name: str, block_size: int = BLOCK_SIZE) -> Iterator[str]:
    """A file's text as a prompt file gives it, so without its final newline.

    Every piece but the first starts with a blank, so no backslash escape is split between two.
    """
    pending: list[str] = []
    for block in stream_text(file, name, block_size):
        if (cut := max(block.rfind(" "), block.rfind("\n"))) >= 0:
            yield "".join(pending) + block[:cut]
            pending, block = [], block[cut:]
        pending.append(block)
    yield "".join(pending).removesuffix("\n")


def count_corpus(text: Iterable[str], tokenizer: Tokenizer, max_bytes: int) -> Table:
    """The followers of every two tokens of the joined text, which is tokenized as a raw prompt is."""
    counter = CorpusCounter(max_bytes)
    for tokens in tokenizer.encode_pieces(text, add_special=True, parse_special=True):
        counter.extend(tokens)
    if not counter.table:
        raise InputError("the corpus has fewer than three tokens, so there is nothing to count")
    return counter.table
