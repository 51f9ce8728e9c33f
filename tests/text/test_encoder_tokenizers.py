"""WordPiece and Unigram, converted from real checkpoints, against the tokenizers that those were trained with."""

import json

import pytest

from forerun.cli import main
from forerun.formats.gguf import GGUFFile
from forerun.text import Tokenizer
from tests.text.test_tokenizer import COMMON, RARE, jumble
from tests.text.vocabularies import reference_encoder

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small"]


@pytest.fixture(scope="module", params=MODELS)
def both(request, download, tmp_path_factory):
    folder, path = download(request.param), tmp_path_factory.mktemp("vocabulary") / "vocabulary.gguf"
    assert main(["convert", str(folder), "--outfile", str(path), "--vocab-only"]) == 0
    return Tokenizer(GGUFFile(path)), reference_encoder(folder / "tokenizer.json")


def test_prose_gets_the_original_ids(both, shared_data):
    ours, theirs = both
    text = (shared_data / "wikitext-2" / "test.txt").read_text("utf-8")[:100_000].replace("<unk>", "").strip()
    assert ours.encode(text, add_special=True) == theirs(text)


def test_odd_text_gets_the_original_ids(both):
    """`tokenizers` departs from SentencePiece for an accent that follows a character which is normalised."""
    ours, theirs = both
    left_out = ("</s>", "▁", "\u0301") if ours.model == "t5" else ()
    text = jumble([part for part in COMMON + RARE if part not in left_out]) + "a"
    assert ours.encode(text, add_special=True) == theirs(text)


def test_llama_cpp_reads_our_vocabulary(both, llama_cpp):
    """Its tool frames a text only if the model wants a first token."""
    ours, text = both[0], "Café  au lait, isn't it 中文?\nIt costs $3.50."
    theirs = json.loads(llama_cpp("tokenize", "-m", ours.file.path, "-p", text, "--ids").stdout)
    assert ours.encode(text, add_special=ours.add_bos) == theirs
