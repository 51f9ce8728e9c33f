import json

import pytest

from forerun.convert.tokenizer_json import read_tokenizer_json
from forerun.errors import ModelError
from forerun.text.pretokenizer import identify_rule

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+ENDING"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*ENDING"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = CASED_WORDS.replace("ENDING", "").replace("{1,3}", "")
GPT4O = CASED_WORDS.replace("ENDING", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
GPT2 = BYTES | {"use_regex": True}


def split(pattern, **changes):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False} | changes


def described(*steps, normalizer=None, **model):
    return {"normalizer": normalizer, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps]}, "model": model}


@pytest.fixture
def rule_of(tmp_path):
    def read(description):
        model = description.get("model", {}) | {"vocab": {"any": 0, "thing": 1, "anything": 2}}
        (path := tmp_path / "tokenizer.json").write_text(json.dumps(description | {"model": model}))
        spec = read_tokenizer_json(path)
        return identify_rule(spec.normalizers, spec.pre_tokenizers, whole_words=spec.ignore_merges)

    return read


@pytest.mark.parametrize(
    ("name", "description"),
    [
        ("gpt-2", {"pre_tokenizer": GPT2}),
        ("smollm", described({"type": "Digits", "individual_digits": True}, GPT2, merges=["any thing"])),
        ("llama-bpe", described(split(LLAMA3), BYTES, ignore_merges=True)),
        ("smaug-bpe", described(split(LLAMA3, behavior="Removed", invert=True), BYTES, ignore_merges=False)),
        ("qwen2", described(split(LLAMA3.replace("{1,3}", "")), BYTES, normalizer={"type": "NFC"})),
        ("qwen2", described(split(LLAMA3.replace("{1,3}", "").replace(r"\r\n", "\r\n")), BYTES)),
        ("tekken", described(split(TEKKEN), BYTES, ignore_merges=True)),
        ("gpt-4o", described(split(GPT4O), BYTES, ignore_merges=True)),
        ("bloom", described(split(r" ?[^(\s|[.,!?…。，、।۔،])]+"), BYTES)),
        (
            "falcon",
            described(
                {"type": "Punctuation", "behavior": "Contiguous"}, GPT2, {"type": "Digits"}, split("[0-9][0-9][0-9]")
            ),
        ),
    ],
)
def test_a_rule_is_identified_by_its_steps(rule_of, name, description):
    assert rule_of(description) == name


@pytest.mark.parametrize(
    ("cause", "description"),
    [
        ("unknown rule", described(split(r"\w+"), BYTES)),
        ("unknown rule", described(split(LLAMA3))),
        ("unknown rule", {}),
        ("Lowercase", described(GPT2, normalizer={"type": "Lowercase"})),
        ("Metaspace", described({"type": "Metaspace"})),
        ("add_prefix_space", described(GPT2 | {"add_prefix_space": True})),
        ("has 7 among", described(7)),
    ],
)
def test_anything_else_is_refused(rule_of, cause, description):
    with pytest.raises(ModelError, match=cause):
        rule_of(description)
