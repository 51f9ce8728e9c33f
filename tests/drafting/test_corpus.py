import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.cli.prompts import expand_escapes
from forerun.drafting.corpus import read_corpus
from forerun.errors import InputError

fragments = st.sampled_from(["a", " ", "\n", "\r", "\r\n", "é", "語", "\ufeff", "\\", "\\n", r"\xc3\xa9"])


@given(st.lists(fragments, max_size=30).map("".join), st.integers(1, 9))
def test_the_pieces_join_up_to_the_text_of_a_prompt_file(text, block_size):
    pieces = list(read_corpus(io.BytesIO(text.encode()), "corpus", block_size))
    assert "".join(pieces) == text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


@pytest.mark.parametrize("block_size", range(1, 8))
def test_escapes_can_be_expanded_piece_by_piece(block_size):
    pieces = read_corpus(io.BytesIO(rb"caf\xc3\xa9 \\ a\tb\ c"), "corpus", block_size)
    assert "".join(map(expand_escapes, pieces)) == "café \\ a\tb\\ c"


def test_only_a_block_is_read_at_a_time():
    file = io.BytesIO(b"word " * 1000)
    next(read_corpus(file, "corpus", 100))
    assert file.tell() == 100


def test_a_byte_that_is_not_utf8_is_located():
    with pytest.raises(InputError, match="corpus is not valid UTF-8: byte 0xE9 at offset 503"):
        list(read_corpus(io.BytesIO(b"word " * 100 + "café au lait".encode("latin-1")), "corpus", 64))
