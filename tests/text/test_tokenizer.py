import json
import random
import unicodedata
from itertools import chain, islice, repeat

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex
from tokenizers.pre_tokenizers import Sequence, Split

from forerun.errors import InputError, ModelError
from forerun.text import TextStream
from forerun.text import tokenizer as tokenizer_module
from forerun.text.normalization import nfc
from forerun.text.pretokenizer import RULES, PreTokenizer
from tests.text.vocabularies import all_pairs, bpe, spm

REAL = ["bert-bge", "deepseek-coder", "falcon", "gpt-2", "llama-spm", "starcoder"]
DISTINCT_RULES = list({rule: name for name, rule in reversed(RULES.items())}.values())
COMMON = [*"aabZ  \n\r\t019'.!$`/-é中한²—🦙\0\x04", "'ll", " The", "1234", "   ", "<s>", "</s>", "<", "<|im_end|>"]
RARE = [*"~\x1c\x85\xa0\u0301\u200d\u2028\u3000\ufeff\ufffdİ▁"]


def jumble(parts, count=1500):
    return "".join(random.Random(0).choices(parts, k=count))


def spellings(tokenizer, text, **options):
    return [tokenizer.tokens[token] for token in tokenizer.encode(text, **options)]


def assert_same_as_llama_cpp(llama_cpp, tokenizer, text, folder):
    (folder / "text").write_bytes(text.encode())
    result = llama_cpp("tokenize", "-m", tokenizer.file.path, "-f", folder / "text", "--ids", "--no-escape")
    assert tokenizer.encode(text, add_special=True) == json.loads(result.stdout)


@pytest.mark.parametrize("name", REAL)
def test_published_cases_pass(real, name):
    tokenizer = real(name)
    path = tokenizer.file.path
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text, parse_special=False) for text in texts] == expected


@pytest.mark.parametrize("name", ["bert-bge", "llama-spm", "starcoder"])
def test_odd_text_gets_llama_cpps_ids(real, llama_cpp, tmp_path, name):
    departures = [*"한\x85\u0301▁"] if name == "bert-bge" else []  # for these, llama.cpp's ids are not BERT's own
    text = jumble([part for part in COMMON + RARE if part not in departures])
    assert_same_as_llama_cpp(llama_cpp, real(name), text, tmp_path)


# llama.cpp ignores case in the first two. The rest are missing from its build 9222, or differ there.
NOT_IN_LLAMA_CPP = {"kimi-k2", "youtu", "glm4", "minicpm5", "granite-embed-multi-97m", "tekken-num3"}


@pytest.mark.parametrize("name", [name for name in DISTINCT_RULES if name not in NOT_IN_LLAMA_CPP])
def test_each_rule_cuts_where_llama_cpp_does(build, llama_cpp, tmp_path, name):
    text = jumble(COMMON)
    tokenizer = build(bpe(all_pairs(text), pre=name, extra=["ĠThe"]))
    assert_same_as_llama_cpp(llama_cpp, tokenizer, text, tmp_path)


@pytest.mark.skipif(not hasattr(Sequence, "pre_tokenize_str"), reason="tokenizers 1.x does not show its words")
@pytest.mark.parametrize("name", DISTINCT_RULES)
def test_each_rule_cuts_where_the_tokenizers_library_does(name):
    text = jumble(COMMON + RARE)
    steps = Sequence([Split(Regex(pattern), "isolated") for pattern in RULES[name].patterns])
    assert PreTokenizer(RULES[name])(text) == [word for word, _ in steps.pre_tokenize_str(text)]


@pytest.mark.parametrize("name", [*DISTINCT_RULES, "spm"])
def test_pieces_give_the_ids_of_the_whole_text(build, monkeypatch, name):
    text = jumble(COMMON + RARE)
    arguments = bpe(all_pairs(text), pre=name, user_defined=["   ", "a<", "s>a"])
    tokenizer = build(spm(["▁", "a▁", "▁a", "▁▁", "\n▁", "b\n"]) if name == "spm" else arguments)
    whole = tokenizer.encode(text, add_special=True)
    for size in 1, 7, 50:
        monkeypatch.setattr(tokenizer_module, "_BLOCK", size)
        chunks = (text[start : start + 3] for start in range(0, len(text), 3))
        assert list(chain(*tokenizer.encode_pieces(chunks, add_special=True))) == whole


@pytest.mark.parametrize("digits", [200_000, 200_001, 200_002])  # on which the published pattern takes minutes
def test_digits_are_grouped_from_the_right_across_blocks(build, digits):
    tokenizer = build(bpe(["1 1", "11 1"], pre="tekken-num3"))
    ids = tokenizer.encode("a " + "1" * digits)
    groups = [tokenizer.tokens[token] for token in ids if "1" in tokenizer.tokens[token]]
    assert groups == ["1" * (digits % 3)] * bool(digits % 3) + ["111"] * (digits // 3)


@pytest.mark.parametrize("unit", ["some words ", "中文。", "12 ", "<s>"])
def test_pieces_come_before_the_text_ends(build, unit):
    chunks = repeat(unit * 1000, 1000)
    assert all(islice(build(bpe()).encode_pieces(chunks), 2))
    assert len(list(chunks)) > 900


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["a", " ", "1", "\n", "!", "<s>"])
@pytest.mark.parametrize("arguments", [bpe(pre="deepseek-llm"), bpe(pre="gpt-4o"), spm()], ids=["llm", "4o", "spm"])
def test_a_long_run_of_one_thing_survives(build, arguments, unit):
    tokenizer, text = build(arguments), unit * (70_000 // len(unit)) + "x"
    assert tokenizer.decode(tokenizer.encode(text), special=True) == text


@pytest.mark.parametrize("arguments", [bpe(), spm()], ids=["bpe", "spm"])
def test_decoding_undoes_encoding(build, arguments):
    tokenizer = build(arguments)

    @given(st.lists(st.sampled_from(COMMON) | st.characters(codec="utf-8", exclude_characters="▁")).map("".join))
    def check(text):
        assert tokenizer.decode(tokenizer.encode(text), special=True) == text
        assert tokenizer.decode(tokenizer.encode(text, add_special=True, parse_special=False)) == text

    check()


def test_sentencepiece_joins_by_score_then_from_the_left(build):
    tokenizer = build(spm(["bc", "ab", "aa", "a", "b", "c"], add_space_prefix=False))
    assert spellings(tokenizer, "abcaaad") == ["a", "bc", "aa", "a", "<0x64>"]


def test_sentencepiece_tokens_may_span_a_space(build):
    assert spellings(build(spm(["a▁", "a▁b", "▁"])), "a b") == ["▁", "a▁b"]


def test_wordpiece_is_framed_and_takes_the_longest_match(build):
    tokens = ["▁cafe", "▁ca", "s", "▁,"]
    ids = {"unknown_token_id": 4, "bos_token_id": 5, "seperator_token_id": 6}
    tokenizer = build({"tokens": tokens, "control": ["[UNK]", "[CLS]", "[SEP]"], "model": "bert"} | ids)
    assert spellings(tokenizer, "Cafés,cat", add_special=True) == ["[CLS]", "▁cafe", "s", "▁,", "[UNK]", "[SEP]"]
    assert [len(tokenizer.encode("ca" + "s" * count)) for count in (98, 99)] == [99, 1]  # BERT's limit on a word


def test_a_byte_without_a_token_is_unknown_and_keeps_its_neighbours_apart(build):
    tokenizer = build(bpe(without="x", extra=["?!"], unknown_token_id=258))
    assert spellings(tokenizer, "axb ab") == ["a", "?!", "b", "Ġ", "ab"]


@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4", "bert", "t5"])
def test_text_without_a_token_is_never_dropped_and_never_ends_the_text(build, model):
    keys = {"tokens": ["a", "▁", "▁a", "Ġ", "aa"], "control": ["<unk>", "<s>", "</s>"], "model": model, "pre": "gpt-2"}
    keys |= {"merges": ["a a"], "scores": [0.0] * 8, "bos_token_id": 6, "eos_token_id": 7}
    assert "<unk>" in spellings(build(keys | {"unknown_token_id": 5}), "a x")
    for unknown in [7] + [None] * (model in ("gpt2", "gemma4", "bert")):  # the others have a default
        with pytest.raises(InputError, match="no token for 'x', and none for unknown text"):
            build(keys | {"unknown_token_id": unknown}).encode("a x")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"pre": "qwen2"}, "\u00e9"),
        ({"pre": "qwen2", "normalizer.nfc": False}, "e\u0301"),
        ({"pre": "gpt-2"}, "e\u0301"),
        ({"pre": "gpt-2", "normalizer.nfc": True}, "\u00e9"),
        ({"pre": "gpt-2", "tokens": ["<|endoftext|>", "<|padding|>", *bpe()["tokens"]]}, "\u00e9"),
    ],
)
def test_a_file_that_does_not_say_gets_the_normal_form_of_its_family(build, keys, expected):
    tokenizer = build(bpe() | keys)
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == expected


@given(
    st.lists(st.sampled_from("\u0301\u0316\u0344\u0f73\u0338\u1ea1\u2260\u1100\u1161🦙" + 9 * "\u0323"), min_size=70)
)
def test_long_runs_of_marks_get_unicodes_normal_form(characters):
    assert nfc(text := "a" + "".join(characters)) == unicodedata.normalize("NFC", text)


def test_a_merge_that_makes_no_token_falls_back_to_bytes(build):
    assert spellings(build(bpe(["a b", "b c"], without=["ab"])), "abc") == ["a", "b", "c"]


def test_a_merge_longer_than_every_token_does_not_crash_the_library(build):
    merges = ["abcdefgh abcdefgh"]
    assert build(bpe(merges, without=["abcdefgh" * 2], extra=["abcdefgh"], control=[])).encode("a") == [97]
    with pytest.raises(ModelError, match="the merges are not valid"):
        build(spm(["abcdefgh"], model="gemma4", merges=merges)).encode("a")


def test_a_repeated_merge_keeps_its_first_rank(build):
    assert spellings(build(bpe(["a b", "b c", "a b"])), "abc") == ["ab", "c"]


def test_the_longest_special_token_wins_wherever_it_starts(build):
    assert spellings(build(bpe(user_defined=["xy", "yzz"])), "xyzzxy") == ["x", "yzz", "xy"]


def test_only_user_defined_tokens_are_found_without_special_parsing(build):
    tokenizer = build(bpe(user_defined=["<u>"]))
    assert spellings(tokenizer, "<s><u>") == ["<s>", "<u>"]
    assert spellings(tokenizer, "<s><u>", parse_special=False) == ["<", "s", ">", "<u>"]


@pytest.mark.parametrize("arguments", [bpe(["< s", "<s >"], pre="bloom"), spm(["<s"])], ids=["bpe", "spm"])
def test_plain_text_never_merges_into_a_control_token(build, arguments):
    tokenizer = build(arguments)
    assert tokenizer.control.isdisjoint(tokenizer.encode("<s>", parse_special=False))


@pytest.mark.parametrize("clue", [{"metadata": {"general.name": "Phi3"}}, {"architecture": "phi3"}])
def test_phi3_tokens_swallow_the_blanks_after_them(build, clue):
    tokenizer = build(spm(add_space_prefix=False) | clue)
    assert spellings(tokenizer, "</s>\n ab<s> ") == ["</s>", "ab", "<s>", "▁"]


def test_gemma4_merges_by_rank_and_always_begins_with_bos(build):
    merges = ["b c", "a b", "▁ a", "< s", "<s >"]
    pieces = [*"▁abc<s>", "ab", "bc", "▁a", "<s"]
    tokenizer = build(spm(pieces, model="gemma4", merges=merges, bos_token_id=1, add_bos_token=False))
    found = spellings(tokenizer, "abc aé<s>", add_special=True, parse_special=False)
    assert found == ["<s>", "a", "bc", "▁a", "<0xC3>", "<0xA9>", "<", "s", ">"]
    with pytest.raises(ModelError, match="the merges are not valid"):
        build(spm(model="gemma4", merges=merges)).encode("a")


def test_control_tokens_have_a_piece_only_on_request(build):
    tokenizer = build(bpe())
    assert (tokenizer.piece(tokenizer.bos), tokenizer.piece(tokenizer.bos, special=True)) == (b"", b"<s>")


def test_bad_input_is_refused(build):
    tokenizer = build(bpe())
    for token in -1, len(tokenizer):
        with pytest.raises(InputError, match=f"token id {token} is out of range"):
            tokenizer.decode([token])
    with pytest.raises(InputError, match=r"lone surrogate U\+D83D at 2"):
        tokenizer.encode("ab\ud83d")
    with pytest.raises(InputError, match="must be a string, not bytes"):
        tokenizer.encode(b"ab")


def test_merges_that_are_not_utf8_are_refused(build):
    with pytest.raises(ModelError, match="merges is not valid UTF-8"):
        build(bpe() | {"merges": [b"a \xff"]}).encode("a")


def test_a_stream_gives_whole_characters(build):
    stream = TextStream(build(bpe()))
    assert [stream.push(byte) for byte in "🦙".encode() + b"\xffa\xf0\x9f"] == ["", "", "", "🦙", "\ufffd", "a", "", ""]
    assert (stream.flush(), stream.flush()) == ("\ufffd", "")
