from functools import cache

import pytest

from forerun.formats.gguf import GGUFFile
from forerun.text import Tokenizer


@pytest.fixture(scope="session")
def real(shared_data):
    """Loads one of llama.cpp's test vocabularies by name."""
    return cache(lambda name: Tokenizer(GGUFFile(shared_data / "vocab" / f"ggml-vocab-{name}.gguf")))
