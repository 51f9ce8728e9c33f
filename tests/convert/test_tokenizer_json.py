"""tokenizer.json in both its versions. Nothing here needs transformers, so it runs under `tokenizers` 1.x too."""

import json

import pytest

from forerun.formats.gguf import GGUFFile
from forerun.text import Tokenizer
from forerun.text.pretokenizer import RULES
from tests.text.vocabularies import LETTERS, reference_encoder

CONFIG = {"architectures": ["LlamaForCausalLM"], "vocab_size": 300, "hidden_size": 64}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = "ab e\u0301 \u212b a"
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
BPE = {"type": "BPE", "vocab": {text: at for at, text in enumerate([*LETTERS, "ab"])}, "merges": [["a", "b"]]}
ADDED = [{"id": 257, "content": "<s>"} | FLAGS, {"id": 258, "content": "</s>"} | FLAGS]
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
QWEN2 = {"type": "Split", "pattern": {"Regex": RULES["qwen2"].patterns[0]}, "behavior": "Isolated", "invert": False}
UNIGRAM = {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0.0], ["▁", -1.0], ["a", -2.0], ["▁ab", -3.0]]}


@pytest.fixture
def converted(forerun, tmp_path):
    def convert(description, cause=None):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG))
        (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0"} | description))
        result = forerun("convert", tmp_path, "--vocab-only", "-o", tmp_path / "out.gguf")
        assert (result.returncode, (cause or "") in result.stderr) == (bool(cause), True), result.stderr
        return None if cause else (tmp_path / "out.gguf").read_bytes()

    return convert


@pytest.mark.parametrize("normalizer", [None, {"type": "NFC"}])
@pytest.mark.parametrize("steps", [[BYTES], [QWEN2, BYTES | {"use_regex": False}]])
def test_text_is_normalized_exactly_where_the_checkpoint_does_it(converted, tmp_path, normalizer, steps):
    converted({"model": BPE, "normalizer": normalizer, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})
    ours = Tokenizer(GGUFFile(tmp_path / "out.gguf"))
    assert ours.encode(TEXT) == reference_encoder(tmp_path / "tokenizer.json")(TEXT)
    assert (ours.decode(ours.encode(TEXT)) == TEXT) == (normalizer is None)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            {"model": BPE, "added_tokens": ADDED, "pre_tokenizer": BYTES}
            | {"post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 257], "sep": ["</s>", 258]}},
            {"model": BPE | {"byte_level": True}, "added_tokens": ADDED}
            | {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": {"pattern": RULES["gpt-2"].patterns[0]}}}}
            | {
                "post_processor": {
                    "type": "TemplateProcessing",
                    "single": [{"ids": [257]}, {"seq": "A"}, {"ids": [258]}],
                    "pair": [{"ids": [257]}, {"seq": "A"}, {"ids": [258, 258]}, {"seq": "B"}, {"ids": [258]}],
                }
            },
        ),
        (
            {"model": UNIGRAM, "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}},
            {"model": UNIGRAM, "piece_normalizer": {"type": "Metaspace", "replacement": "▁", "prepend": "always"}}
            | {"pre_tokenizer": {"type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext"}},
        ),
    ],
)
def test_both_versions_give_the_same_file(converted, first, second):
    assert converted(first) == converted(second | {"version": "2.0"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": "3.0"}, "'version': Input should be '1.0' or '2.0'"),
        ({"model": BPE | {"vocab": {"a": -1}}}, "not a valid tokenizer: 'model.vocab"),
        ({"model": BPE | {"merges": ["b a"]}}, "the merge of 'b' and 'a'"),
        ({"model": UNIGRAM | {"unk_id": 9}}, "not a valid tokenizer"),
        ({"post_processor": {"type": "BertProcessing"}}, "not a valid tokenizer"),
        ({"post_processor": {"type": "Novel"}}, "post-processor that is not supported: 'Novel'"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}, "damaged precompiled_charsmap"),
        ({"piece_normalizer": {"type": "PrefixSpace"}}, "PrefixSpace"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(converted, changes, cause):
    converted({"model": BPE, "pre_tokenizer": BYTES} | changes, cause)
