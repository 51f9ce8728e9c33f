"""Tokenizers as transformers' own classes build and save them, against the GGUF file made from each."""

import base64
import io
import json
import re
import unicodedata
from itertools import pairwise

import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from forerun.formats.gguf import GGUFFile
from forerun.text import ChatTemplate
from forerun.text import Tokenizer as GGUFTokenizer
from forerun.text.pretokenizer import RULES, PreTokenizer
from tests.checkpoints import TEXT
from tests.text.vocabularies import reference_encoder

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


def test_mmbert_starts_a_word_at_every_space(llama, forerun):
    theirs = gemma()
    theirs.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "\n\n\n", "▁▁")])
    replace_tokenizer(llama, theirs)
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    llama.edit("tokenizer.json", pre_tokenizer=metaspace)
    ours, encode = converted(llama, forerun), reference_encoder(llama.path / "tokenizer.json")
    assert ours.file.get("tokenizer.ggml.pre", str) == "mmbert"
    for text in SAMPLE, " the\nother":
        assert ours.encode(text, add_special=True) == encode(text)


@pytest.mark.parametrize(("name", "rule"), [("tekken.json", "tekken"), ("tiktoken.model", "kimi-k2")])
def test_ranked_tokens_are_joined_as_tiktoken_joins_them(llama, forerun, name, rule):
    words = [word.encode() for word in re.findall(r" ?\w+", TEXT)[:40]]
    parts = {word[start : start + size] for word in words for size in (2, 3, 4) for start in range(len(word) - size)}
    ranked = [bytes([byte]) for byte in range(256)] + sorted(parts, key=lambda part: (len(part), part))[:130]
    spelled, (pattern,) = [base64.b64encode(token).decode() for token in ranked], RULES[rule].patterns
    for old in "tokenizer.json", "tokenizer_config.json":
        (llama.path / old).unlink()
    first = 3 * (rule == "tekken")
    tekken = {
        "config": {"pattern": pattern, "default_vocab_size": first + len(ranked), "default_num_special_tokens": first},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate([*spelled, "eHl6"])],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    lines = "".join(f"{token} {rank}\r\n" for rank, token in enumerate(spelled))
    (llama.path / name).write_text(json.dumps(tekken) if first else lines)
    llama.edit("config.json", vocab_size=400, bos_token_id=1, eos_token_id=2)
    ours, ranks = converted(llama, forerun), {token: rank for rank, token in enumerate(ranked)}

    def joined(word):
        pieces = [word] if word in ranks else [bytes([byte]) for byte in word]
        while pairs := [(ranks[a + b], at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in ranks]:
            at = min(pairs)[1]
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return [first + ranks[piece] for piece in pieces]

    text = SAMPLE + TEXT
    expected = [token for word in PreTokenizer(RULES[rule])(text) for token in joined(word.encode())]
    assert ours.encode(text, add_special=True) == [1] * bool(first) + expected
    assert ours.file.get("tokenizer.ggml.pre", str) == rule
    (llama.path / name).write_text("not a vocabulary")
    assert name in forerun("convert", llama.path, "--outfile", llama.path / "other.gguf", "--vocab-only").stderr


def test_listed_end_tokens_stop_llama_cpp_too(llama, forerun):
    theirs = transformers.AutoTokenizer.from_pretrained(llama.path)
    theirs.add_special_tokens({"extra_special_tokens": ["<|user|>", "<|observation|>"]})
    replace_tokenizer(llama, theirs)
    ends = theirs.convert_tokens_to_ids(["<|user|>", "<|observation|>"])
    (llama.path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    ours = converted(llama, forerun)
    assert [ours.eot, ours.eom] == ends
    assert ours.end_of_generation >= {*ends}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM3-3B",
        "ibm-granite/granite-4.0-350m",
        "allenai/OLMo-2-0425-1B-Instruct",
        "EleutherAI/pythia-160m",
    ],
)
def test_published_tokenizers_and_templates(llama, forerun, llama_cpp, name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    replace_tokenizer(llama, theirs)
    llama.edit("config.json", vocab_size=len(theirs))
    ours, text = converted(llama, forerun), TEXT + " 12345 THE river's\n\n   end 🦙<think><|pad|><|endoftext|>"
    assert ours.encode(text + SAMPLE, add_special=True) == theirs.encode(text + SAMPLE)
    assert theirs.encode(text) == json.loads(llama_cpp("tokenize", "-m", llama.outfile, "-p", text, "--ids").stdout)
    assert theirs.eos_token_id in ours.end_of_generation
    if theirs.chat_template:
        chat = [{"role": role, "content": f"I am the {role}."} for role in ("system", "user", "assistant", "user")]
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert ChatTemplate.of(ours.file, ours).encode(chat) == expected
