import pytest

from forerun.errors import ModelError
from tests.text.vocabularies import CONTROLS, bpe, spm


def ends(tokenizer):
    return {tokenizer.tokens[token] for token in tokenizer.end_of_generation}


def test_defaults_depend_on_the_model_and_the_rule(build):
    tokenizer = build(spm())
    assert (tokenizer.unk, tokenizer.bos, tokenizer.eos, tokenizer.eot, tokenizer.add_bos) == (0, 1, 2, None, True)
    assert [build(bpe(pre=name)).add_bos for name in ("llama-bpe", "qwen2")] == [True, False]


def test_the_file_overrides_what_is_added(build):
    tokenizer = build(spm(add_bos_token=False, add_eos_token=True, add_space_prefix=False))
    assert tokenizer.encode("ab", add_special=True) == [tokenizer.ids["ab"], tokenizer.eos]


def test_an_id_out_of_range_warns_and_keeps_the_default(build, caplog):
    assert build(spm(eos_token_id=9999)).eos == 2
    assert "bad special token: tokenizer.ggml.eos_token_id is 9999" in caplog.text


def test_a_default_beyond_a_tiny_vocabulary_is_none(build):
    tokenizer = build({"tokens": ["a", "b", "ab"], "merges": ["a b"], "model": "gpt2", "pre": "llama-bpe"})
    assert (tokenizer.bos, tokenizer.encode("ab", add_special=True)) == (None, [2])


def test_usual_spellings_become_control_tokens(build):
    tokenizer = build(bpe(extra=["<|file_sep|>", "<|fim_prefix|>", "<end_of_turn>"]))
    assert ends(tokenizer) == {"</s>", "<|im_end|>", "<end_of_turn>", "<|file_sep|>"}
    assert (tokenizer.eot, tokenizer.fim_pre) == (tokenizer.ids["<|im_end|>"], tokenizer.ids["<|fim_prefix|>"])
    assert tokenizer.piece(tokenizer.ids["<end_of_turn>"]) == tokenizer.piece(tokenizer.fim_pre) == b""


def test_tool_formats_keep_some_spellings_from_ending_a_reply(build):
    assert ends(build(bpe(control=["<s>", "<|return|>", "<|call|>", "<|end|>"]))) == {"<|return|>", "<|call|>"}
    assert ends(build(bpe(control=["<s>", "<eos>", "</s>", "<|tool_response>"]))) == {"<eos>", "<|tool_response>"}


def test_gemmas_strikethrough_tag_does_not_end_a_reply(build):
    tokenizer = build(bpe(control=["<bos>", "<eos>", "<end_of_turn>"], user_defined=["</s>"]))
    assert ends(tokenizer) == {"<eos>", "<end_of_turn>"}
    assert tokenizer.decode(tokenizer.encode("a</s>")) == "a</s>"


def test_padding_stands_in_for_a_missing_newline(build, caplog):
    assert build(bpe()).newline == 10
    assert build(bpe(without="Ċ", padding_token_id=5)).newline == 5
    assert "no newline token" in caplog.text


def test_a_missing_rule_warns_and_means_default(build, caplog):
    tokenizer = build(bpe(["1 2", "3 4"], pre=None))
    assert [tokenizer.tokens[token] for token in tokenizer.encode("1234")] == ["12", "3", "4"]
    assert "names no splitting rule" in caplog.text


def test_the_fingerprint_follows_the_token_list(build):
    same, other = build(bpe(extra=["x1", "2"], pre="qwen2")), build(bpe(extra=["x", "12"]))
    assert build(bpe(extra=["x1", "2"])).fingerprint == same.fingerprint != other.fingerprint
    assert len(same.fingerprint) == 16


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "rwkv"}, "tokenizer model 'rwkv' is not supported"),
        ({"model": None}, "tokenizer.ggml.model is missing"),
        ({"pre": "novel"}, "unknown splitting rule 'novel'"),
        ({"merges": None}, "tokenizer.ggml.merges is missing"),
        ({"merges": [[1], [2]]}, "not a list of strings"),
        ({"token_type": [1] * len(CONTROLS)}, "token_type has 4 entries for 263 tokens"),
    ],
)
def test_a_bad_vocabulary_is_refused_with_the_cause(build, change, cause):
    with pytest.raises(ModelError, match=cause):
        build(bpe() | change)


def test_every_end_token_that_a_file_lists_ends_a_reply(build):
    tokenizer = build(bpe(control=["<s>", "</s>", "<|user|>", "<|eom|>", "<|eot|>"], eos_token_ids=[261, 9999]))
    assert ends(tokenizer) == {"</s>", "<|user|>", "<|eot|>"}


@pytest.mark.parametrize(("model", "rule"), [("llama", "gemma4"), ("gpt2", "granite-embed-multi-311m")])
def test_a_splitting_rule_can_mean_bpe_on_characters(build, model, rule):
    """Ollama's Gemma 4 has scores that only count its tokens, and calls its markup ordinary."""
    arguments = spm(["▁", "a", "b", "▁a", "ab", "<|turn>"], merges=["a b", "▁ a"], model=model, pre=rule)
    tokenizer = build(arguments)
    assert [tokenizer.tokens[token] for token in tokenizer.encode("a ab<|turn>")] == ["a", "▁", "ab", "<|turn>"]
    assert tokenizer.ids["<|turn>"] not in tokenizer.encode("<|turn>", parse_special=False)
