from functools import cache

import pytest

from forerun.formats.gguf import GGUFFile
from forerun.text import Tokenizer
from tests.text.vocabularies import write_vocabulary


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Makes a tokenizer from the arguments that `bpe` or `spm` return."""

    def make(arguments):
        return Tokenizer(GGUFFile(write_vocabulary(tmp_path_factory.mktemp("text") / "vocabulary.gguf", **arguments)))

    return make


@pytest.fixture(scope="session")
def real(shared_data):
    """Loads one of llama.cpp's test vocabularies by name."""
    return cache(lambda name: Tokenizer(GGUFFile(shared_data / "vocab" / f"ggml-vocab-{name}.gguf")))
