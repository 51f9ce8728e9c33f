import argparse
import io
import json

import pytest

from forerun.cli.prompts import add_prompt_options, expand_escapes, read_prompt
from tests.text.vocabularies import bpe, write_vocabulary

BOS = 259


@pytest.fixture
def model(tmp_path):
    return write_vocabulary(tmp_path / "vocabulary.gguf", **bpe(add_bos_token=True))


def prompt(*arguments):
    parser = argparse.ArgumentParser()
    add_prompt_options(parser)
    return read_prompt(parser.parse_args(map(str, arguments)))


def test_each_token_gets_a_line(forerun, model):
    result = forerun("tokenize", "-m", model, "-p", "ab c", "--show-count")
    assert result.stdout == "   259 -> '<s>'\n   256 -> 'ab'\n    32 -> ' '\n    99 -> 'c'\nTotal number of tokens: 4\n"


@pytest.mark.parametrize(
    ("arguments", "ids"),
    [
        ([r"\n<s>"], [BOS, 10, BOS]),
        ([r"\n", "--no-escape"], [BOS, *rb"\n"]),
        (["<s>", "--no-parse-special"], [BOS, *b"<s>"]),
        (["", "--no-bos"], []),
    ],
)
def test_flags_change_the_ids(forerun, model, arguments, ids):
    assert forerun("tokenize", "-m", model, "--ids", "-p", *arguments).stdout == f"{ids}\n"


def test_line_ends_are_kept_and_a_binary_file_keeps_its_mark_too(forerun, model, tmp_path, monkeypatch):
    data = b"\xef\xbb\xbfx\r\ny\n"
    (path := tmp_path / "text").write_bytes(data)
    for *source, kept in ("-f", path, data[3:]), ("-f", "-", data[3:]), ("--stdin", data[3:]), ("-bf", path, data):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        assert json.loads(forerun("tokenize", "-m", model, "--ids", *source).stdout) == [BOS, *kept]


def test_the_output_is_llama_tokenizes(forerun, llama_cpp, model):
    arguments = "-m", model, "-p", r"ab\t</s> \x41\q", "--show-count"
    assert forerun("tokenize", *arguments).stdout == llama_cpp("tokenize", *arguments).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "exactly one of"),
        (["-p", "a", "--stdin"], "exactly one of"),
        (["-f", "absent.txt"], "absent.txt: No such file"),
        (["-f", "latin.txt"], "latin.txt is not valid UTF-8: byte 0xE9 at offset 3"),
        (["-p", "\udcff"], "the prompt is not valid UTF-8"),
    ],
)
def test_a_mistake_gets_one_line(forerun, model, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9!")
    result = forerun("tokenize", "-m", model, *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr


@pytest.mark.parametrize(
    "data", ["a\r\nb\r\n\r\n".encode("utf-16"), b"a\nb\n\n", b"a\r\nb\r\n\r\n", b"\xef\xbb\xbfa\nb\n\n", rb"a\nb\n"]
)
def test_a_prompt_file_loses_one_newline_and_its_editors_marks(tmp_path, data):
    (path := tmp_path / "prompt").write_bytes(data)
    assert prompt("-f", path) == "a\nb\n"


def test_two_files_cannot_both_be_standard_input(forerun):
    result = forerun("run", "-m", "absent.gguf", "-f", "-", "-sysf", "-")
    assert (result.returncode, "only one file may be given as -" in result.stderr) == (2, True)


def test_an_empty_prompt_differs_from_none():
    assert (prompt(), prompt("-p", "")) == (None, "")


def test_known_escapes_expand_and_others_stay():
    assert expand_escapes(r"""\n\r\t\'\"\\n\xc3\xA9 \q\x4g""" + "\\") == "\n\r\t'\"\\né \\q\\x4g\\"
