import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.errors import InputError
from forerun.formats.text import STDIN, read_lines, read_text, rereadable, stream_text

MARKED = ["utf-8", "utf-16-le", "utf-16-be"]
texts = st.lists(st.sampled_from(["a", "\n", "\r", "\r\n", "é", "語", "🦙", "\u2028"]), max_size=20).map("".join)


@given(texts, st.sampled_from([None, *MARKED]), st.integers(1, 9))
def test_every_encoding_gives_the_same_text_at_any_block_size(text, encoding, block_size):
    data = f"\ufeff{text}".encode(encoding) if encoding else text.encode()
    assert "".join(stream_text(io.BytesIO(data), "f", block_size)) == io.StringIO(text, newline=None).read()
    assert "".join(stream_text(io.BytesIO(data), "f", block_size, keep_line_ends=True)) == text


@pytest.mark.parametrize("block_size", [1, 2, 5, 100])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"caf\xe9 au lait", "UTF-8: byte 0xE9 at offset 3"),
        (b"\xef\xbb\xbfcaf\xc3", "UTF-8: byte 0xC3 at offset 6"),
        (b"\xff\xfea\0b", "UTF-16LE: byte 0x62 at offset 4"),
        (b"\xfe\xff\0a\xd8\0\0b", "UTF-16BE: byte 0xD8 at offset 4"),
    ],
)
def test_a_bad_byte_is_located(data, cause, block_size):
    with pytest.raises(InputError, match=rf"^notes\.txt is not valid {cause}$"):
        list(stream_text(io.BytesIO(data), "notes.txt", block_size))


@pytest.mark.parametrize("encoding", MARKED)
def test_a_bad_or_long_line_spoils_no_other(tmp_path, encoding):
    text = "\ufeffone\r\n\ud800\r\n" + "x" * 600_000 + "\rtwo"
    (path := tmp_path / "rows").write_bytes(text.encode(encoding, "surrogatepass"))
    first, bad, *rest = read_lines(path, 5)
    assert (first, *rest) == ("one", "xxxxx", "two")
    assert "\udc00" <= bad[0] <= "\udcff"


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é\r\n".encode("utf-16"))))
    with rereadable(STDIN) as copy:
        assert read_text(copy) == read_text(copy) == "é\n"
    assert not copy.exists()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xe9!")))
    with pytest.raises(InputError, match="standard input is not valid UTF-8"):
        read_text(Path("-"))


def test_a_file_that_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(InputError, match=f"{tmp_path}: Is a directory"):
        read_text(tmp_path)
