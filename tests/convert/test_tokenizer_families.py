"""Tokenizers as transformers' own classes build and save them, against the GGUF file made from each."""

import io
import json
import unicodedata

import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from forerun.formats.gguf import GGUFFile
from forerun.text import Tokenizer as GGUFTokenizer
from tests.checkpoints import TEXT

SAMPLE = "Hello there,  the other\n\n\n     engines ran 1234 é\u0316e\u0301\u212b🦙<b> THE river's end "
GEMMA_SPECIALS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]


def converted(folder, forerun):
    result = forerun("convert", folder.path, "--outfile", folder.outfile, "--vocab-only")
    assert result.returncode == 0, result.stderr
    return GGUFTokenizer(GGUFFile(folder.outfile))


def replace_tokenizer(folder, tokenizer, **config):
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder.path / name).unlink()
    tokenizer.save_pretrained(folder.path)
    folder.edit("config.json", vocab_size=400, **config)


def merges_of(text):
    model = json.loads(text)["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def gemma():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    specials = [*GEMMA_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=340, special_tokens=specials, show_progress=False)
    trained.train_from_iterator([TEXT, "\n\n\n", "\n\n"], trainer)
    tokenizer = transformers.GemmaTokenizer(*merges_of(trained.to_str()), add_bos_token=True)
    tokenizer.add_tokens([AddedToken("<b>", normalized=False)])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn>", "<turn|>", "<|channel>"]})
    return tokenizer


@pytest.mark.parametrize(("family", "model"), [("Gemma3", "llama"), ("Gemma4", "gemma4")])
def test_gemma_gets_the_ids_of_transformers_and_llama_cpp(llama, forerun, llama_cpp, family, model):
    replace_tokenizer(
        llama, theirs := gemma(), architectures=[f"{family}ForCausalLM"], hidden_act=None, rope_parameters=None
    )
    ours, text = converted(llama, forerun), SAMPLE + "<|turn> a<|channel>b<turn|>"
    ids = ours.encode(text, add_special=True)
    assert (ours.model, ids) == (model, theirs.encode(text))
    assert ids == json.loads(llama_cpp("tokenize", "-m", llama.outfile, "-p", text, "--ids").stdout)
    assert ours.decode(ids) == SAMPLE + " a<|channel>b"
    assert {ours.tokens[token] for token in ours.end_of_generation} == {"<eos>", "<turn|>"}


@pytest.mark.parametrize(
    ("name", "rule"), [("GPT2", "gpt-2"), ("GPTNeoX", "gpt-2"), ("Qwen2", "qwen2"), ("Qwen3_5", "qwen35")]
)
def test_byte_level_families_convert_from_either_set_of_files(llama, forerun, name, rule):
    vocabulary, merges = merges_of((llama.path / "tokenizer.json").read_text("utf-8"))
    theirs = getattr(transformers, f"{name}Tokenizer")(vocab=vocabulary, merges=merges)
    theirs.add_tokens(["    ", "  "])  # as GPT-NeoX has them
    replace_tokenizer(llama, theirs)
    text = SAMPLE + "<|endoftext|>"
    new = converted(llama, forerun)
    assert (new.file.metadata["tokenizer.ggml.pre"], new.encode(text)) == (rule, theirs.encode(text))

    (llama.path / "tokenizer.json").unlink()
    llama.edit("vocab.json", **vocabulary)
    llama.edit("added_tokens.json", **{spaces: theirs.convert_tokens_to_ids(spaces) for spaces in ("    ", "  ")})
    lines = ["#version: 0.2", *map(" ".join, merges), ""]
    (llama.path / "merges.txt").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    old = converted(llama, forerun)
    assert (old.file.metadata["tokenizer.ggml.pre"], old.encode(text)) == (rule, theirs.encode(text))
    assert old.decode(old.encode(text)) == (SAMPLE if name == "GPT2" else unicodedata.normalize("NFC", SAMPLE))


@pytest.mark.parametrize(
    ("merges", "kind", "cause"),
    [
        ("a b\n\na b c\n", "GPT2Tokenizer", "line 3 of merges.txt is not two tokens"),
        ("a c\n", "GPT2Tokenizer", "vocab.json and merges.txt are not a valid tokenizer"),
        ("a b\n", "NovelTokenizer", "how a NovelTokenizer splits words"),
    ],
)
def test_old_tokenizer_files_are_refused_with_the_cause(llama, merges, kind, cause):
    (llama.path / "tokenizer.json").unlink()
    llama.edit("vocab.json", a=0, b=1, ab=2)
    llama.edit("tokenizer_config.json", tokenizer_class=kind)
    (llama.path / "merges.txt").write_text(merges)
    assert cause in llama.refusal()


def test_sentencepieces_own_symbols_are_matched_whole(llama, forerun):
    with (llama.path / "tokenizer.model").open("wb") as file, io.StringIO(TEXT) as lines:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            user_defined_symbols=["<start_of_turn>", "<b>", "▁▁", "▁▁▁▁", "\n\n"],
            num_threads=1,
            minloglevel=2,
        )
    (llama.path / "tokenizer.json").unlink()
    llama.edit("tokenizer_config.json", added_tokens_decoder={3: {"content": "<start_of_turn>", "special": True}})
    ours, theirs = converted(llama, forerun), sentencepiece.SentencePieceProcessor(str(llama.path / "tokenizer.model"))
    ids = ours.encode("<start_of_turn>" + SAMPLE)
    assert (ids, ours.decode(ids)) == (theirs.encode("<start_of_turn>" + SAMPLE), SAMPLE)
