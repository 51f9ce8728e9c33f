import io
import json

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from forerun.text.tokenizer import Tokenizer as GGUFTokenizer
from tests.checkpoints import CHATML, TEXT, make_checkpoint

SAMPLE = "Hello there, the other engines ran é"


def keys(file):
    prefix = "tokenizer.ggml."
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def encode(file, text):
    return GGUFTokenizer(file).encode(text)


def use_sentencepiece(folder, **options):
    """Replaces the checkpoint's tokenizer by one of 310 pieces."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_writer=proto,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
        **options,
    )
    (folder.path / "tokenizer.json").unlink()
    (folder.path / "tokenizer.model").write_bytes(proto.getvalue())
    folder.edit("tokenizer_config.json", eos_token="</s>", unk_token={"content": "<unk>"})
    return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


def change_tokenizer(folder, change):
    tokenizer = Tokenizer.from_file(str(folder.path / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(str(folder.path / "tokenizer.json"))
    return tokenizer


def test_byte_level_tokens_are_typed_and_padded_to_the_embedding(empty):
    make_checkpoint(empty.path, "llama", vocab_size=324)
    tokenizer = change_tokenizer(empty, lambda tokenizer: tokenizer.add_tokens(["<think>", "<|tool|>"]))
    file = empty.convert()
    stored = keys(file)
    assert (stored["model"], stored["pre"]) == ("gpt2", "gpt-2")
    assert list(stored["tokens"]) == [*map(tokenizer.id_to_token, range(322)), "[PAD322]", "[PAD323]"]
    ending = [TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNUSED, TokenType.UNUSED]
    assert list(stored["token_type"]) == [TokenType.CONTROL] * 3 + [TokenType.NORMAL] * 317 + ending
    assert encode(file, SAMPLE + "<think>") == tokenizer.encode(SAMPLE + "<think>").ids


def test_the_splitting_rule_does_not_depend_on_the_merges(llama):
    model = json.loads((llama.path / "tokenizer.json").read_text("utf-8"))["model"]
    merges = [" ".join(pair) for pair in model["merges"][1:]]  # and in their older spelling
    llama.edit("tokenizer.json", model=model | {"merges": merges})
    stored = keys(llama.convert())
    assert (stored["pre"], list(stored["merges"])) == ("gpt-2", merges)


@pytest.mark.parametrize("space_prefix", [True, False])
def test_a_sentencepiece_model_keeps_its_tokenization(llama, space_prefix):
    model = use_sentencepiece(llama, add_dummy_prefix=space_prefix)
    llama.edit("added_tokens.json", **{"<|im_end|>": 310, "<think>": 311})
    file = llama.convert()
    stored = keys(file)
    assert (stored["model"], stored["eos_token_id"], stored["unknown_token_id"]) == ("llama", 2, 0)
    kinds = [TokenType(stored["token_type"][index]).name for index in (0, 1, 3, 309, 310, 311, 312)]
    assert kinds == ["UNKNOWN", "CONTROL", "BYTE", "NORMAL", "CONTROL", "USER_DEFINED", "UNUSED"]
    assert encode(file, SAMPLE) == model.encode(SAMPLE)


def test_added_sentencepiece_tokens_may_not_leave_a_gap(llama):
    use_sentencepiece(llama)
    llama.edit("added_tokens.json", **{"<think>": 312})
    assert "consecutively from 310" in llama.refusal()


@pytest.mark.parametrize("contents", [b"", b"IQ== 0\nIg== 1\n"])
def test_a_tokenizer_model_of_another_kind_is_refused(llama, contents):
    (llama.path / "tokenizer.json").unlink()
    (llama.path / "tokenizer.model").write_bytes(contents)
    assert "not a SentencePiece model" in llama.refusal()


def test_a_byte_fallback_tokenizer_keeps_the_order_of_its_merges(llama):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("b", "c"), ("a", "b")], unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(llama.path / "tokenizer.json"))
    file = llama.convert()
    assert list(keys(file)["token_type"][:4]) == [2, 3, 3, 6]
    assert encode(file, "abc ab é") == tokenizer.encode("abc ab é").ids


def test_a_tokenizer_of_another_kind_is_refused(llama):
    Tokenizer(models.WordPiece({"a": 0}, unk_token="a")).save(str(llama.path / "tokenizer.json"))
    assert "WordPiece" in llama.refusal()


def test_a_tokenizer_larger_than_the_embedding_is_refused(empty):
    make_checkpoint(empty.path, "llama", vocab_size=300)
    assert "320 tokens, but the model has room for 300" in empty.refusal()


@pytest.mark.parametrize("entries", [[1], {"x": {"content": "a"}}, {"3": {}}, {"3": {"content": 5}}])
def test_malformed_added_tokens_are_refused(llama, entries):
    llama.edit("tokenizer_config.json", added_tokens_decoder=entries)
    assert "malformed token" in llama.refusal()


def test_the_tokenizers_special_tokens_count_before_the_configs(llama):
    llama.edit("config.json", eos_token_id=7, bos_token_id=8, pad_token_id=[1, 2], text_config={"sep_token_id": 9})
    ids = {key: value for key, value in keys(llama.convert()).items() if key.endswith("_id")}
    assert ids == {"eos_token_id": 2, "bos_token_id": 8, "seperator_token_id": 9}


def test_a_special_id_past_the_vocabulary_is_skipped_with_a_warning(llama, caplog):
    llama.edit("config.json", pad_token_id=320)
    assert "padding_token_id" not in keys(llama.convert())
    assert "pad token: its id 320 is not below the vocabulary size 320" in caplog.text


def test_a_negative_special_id_is_refused(llama):
    llama.edit("config.json", pad_token_id=-1)
    assert "pad_token_id must not be negative" in llama.refusal()


@pytest.mark.parametrize(
    ("template", "settings", "expected"),
    [
        ("$A", {}, (False, False)),
        ("<|im_start|> $A", {}, (True, False)),
        ("$A <|im_end|>", {}, (False, True)),
        ("<|im_start|> $A", {"add_bos_token": False, "add_eos_token": True}, (False, True)),
    ],
)
def test_automatic_bos_and_eos_follow_the_post_processor_and_the_settings(llama, template, settings, expected):
    processor = processors.TemplateProcessing(template, special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)])
    change_tokenizer(llama, lambda tokenizer: setattr(tokenizer, "post_processor", processor))
    llama.edit("tokenizer_config.json", **settings)
    stored = keys(llama.convert())
    assert (stored["add_bos_token"], stored["add_eos_token"]) == expected


def test_template_files_count_before_the_settings(llama):
    assert llama.convert().metadata["tokenizer.chat_template"] == CHATML
    llama.edit("chat_template.json", chat_template="from JSON")
    assert llama.convert().metadata["tokenizer.chat_template"] == "from JSON"
    (llama.path / "chat_template.jinja").write_text("from Jinja")
    assert llama.convert().metadata["tokenizer.chat_template"] == "from Jinja"


def test_named_templates_are_all_kept(llama):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    llama.edit("tokenizer_config.json", chat_template=templates)
    metadata = llama.convert().metadata
    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.chat_template.tool_use"]) == ("plain", "tools")
