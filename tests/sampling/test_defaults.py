"""A publisher's sampling settings lie below the user's in every front end, and its suppressed tokens never come."""

import pytest

from forerun import LLM, InputError, ModelError
from tests.edited_models import edited
from tests.server.conftest import serving

KEYS = {"temp": 1.7, "top_k": 7, "top_p": 0.9, "penalty_repeat": 1.3, "sequence": "temperature;penalties;top_k;top_p"}
OPTIONS = {"temperature": 1.7, "top_k": 7, "top_p": 0.9, "repeat_penalty": 1.3}
OPTIONS |= {"samplers": ["temperature", "penalties", "top_k", "top_p"]}
ASK = {"max_tokens": 24, "seed": 1, "ignore_eos": True}


@pytest.fixture
def published(tiny, tmp_path):
    return edited(tiny(), tmp_path / "m.gguf", {f"general.sampling.{key}": value for key, value in KEYS.items()})


def test_the_library_and_run_take_the_files_defaults_below_the_users(tiny, published, forerun):
    plain, llm = LLM(tiny()), LLM(published)
    expected = plain.generate("Once", **ASK | OPTIONS)
    assert llm.generate("Once", **ASK).tokens == expected.tokens != plain.generate("Once", **ASK).tokens
    assert (
        llm.generate("Once", **ASK, top_k=40).tokens == plain.generate("Once", **ASK | OPTIONS | {"top_k": 40}).tokens
    )
    done = forerun("run", "-m", published, "-p", "Once", "-no-cnv", "-n", 24, "-s", 1, "--ignore-eos")
    assert expected.text.strip() in done.stdout


def test_a_server_shows_and_uses_them_below_its_flags(tiny, published):
    with serving(published, "--top-k", 40, "-t", 1) as server:
        shown = server.get("/props").json()["default_generation_settings"]["params"]
        reply = server.ask("/v1/completions", prompt="Once", top_p=0.5, **ASK)
    assert shown.items() >= (OPTIONS | {"top_k": 40}).items()
    expected = LLM(tiny()).generate("Once", **ASK | OPTIONS | {"top_k": 40, "top_p": 0.5})
    assert reply["choices"][0]["text"] == expected.text


@pytest.mark.parametrize(("key", "value"), [("top_p", 2.0), ("temp", "hot"), ("top_k", [1, 2]), ("sequence", "magic")])
def test_an_unsound_default_is_named_and_left_out(tiny, tmp_path, caplog, key, value):
    llm = LLM(edited(tiny(), tmp_path / "m.gguf", {f"general.sampling.{key}": value}))
    assert f"general.sampling.{key}" in caplog.text
    assert llm.generate("Once", **ASK).tokens == LLM(tiny()).generate("Once", **ASK).tokens


@pytest.mark.parametrize("options", [{"temperature": 0}, {"grammar": "root ::= [a-z ]+"}, {"mirostat": 2}])
def test_suppressed_tokens_are_banned_even_when_drafted_or_favoured(tiny, tmp_path, options):
    plain, ask = LLM(tiny(), draft="off"), ASK | options
    usual = plain.generate("Once", **ask).tokens
    banned, prompt = sorted(set(usual)), [*plain.tokenize("Once"), *usual, *plain.tokenize("Once")]
    llm = LLM(edited(tiny(), tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": [*banned, 99999]}))
    tokens = llm.generate(prompt, **ask, logit_bias={banned[0]: 100}).tokens
    assert not set(tokens) & set(banned)
    assert tokens == plain.generate(prompt, **ask, logit_bias=dict.fromkeys(banned, False)).tokens


def test_a_grammar_that_needs_a_suppressed_token_says_so(tiny, tmp_path):
    llm = LLM(edited(tiny(), tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": LLM(tiny()).tokenize("%")}))
    with pytest.raises(InputError, match="suppressed tokens"):
        llm.generate("Once", grammar='root ::= "%"')


@pytest.mark.parametrize("value", ["5", 5, [0.5], ["a"]])
def test_suppressed_tokens_must_be_ids(tiny, tmp_path, value):
    with pytest.raises(ModelError, match="suppress_tokens must list token ids"):
        LLM(edited(tiny(), tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": value}))
