from functools import cache

import pytest

from forerun.chat.conversation import Chat
from forerun.chat.prepared import PreparedChat
from forerun.chat.template import ChatTemplate
from forerun.formats.gguf import GGUFFile
from forerun.sampling import SamplingOptions
from forerun.sampling.grammar import Grammar
from forerun.text import Tokenizer
from tests.chat.families import ASK, CONTROLS, FAMILIES, VISIBLE
from tests.text.vocabularies import bpe, write_vocabulary


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """It has a token for most markers. <think> takes several."""
    path = tmp_path_factory.mktemp("replies") / "vocabulary.gguf"
    return Tokenizer(GGUFFile(write_vocabulary(path, **bpe(["} <"], control=CONTROLS, user_defined=VISIBLE))))


@pytest.fixture(scope="session")
def exchange(tokenizer):
    """Makes one from a template's source, and the fields of a Chat."""
    template = cache(lambda source: ChatTemplate(tokenizer, source))
    return lambda source, messages=ASK, **fields: PreparedChat(template(source), Chat(messages, **fields))


@pytest.fixture(scope="session")
def allows(tokenizer):
    """Whether an exchange's grammar takes a text as the whole reply."""

    def check(exchange, text):
        grammar = Grammar(SamplingOptions(**exchange.constraints), tokenizer)
        for token in [*tokenizer.encode(text), tokenizer.eos]:
            if not grammar.allows(token):
                return False
            grammar.accept(token)
        return True

    return check


@pytest.fixture(params=FAMILIES.values(), ids=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def published(llama_cpp_source):
    """The source of a model's own template, by its name in llama.cpp's collection."""
    return lambda name: (llama_cpp_source / "models" / "templates" / f"{name}.jinja").read_text("utf-8")
