import json
import re
import sys

import gguf
import numpy as np
import pytest

from forerun.drafting.cache_files import CacheFile, Format, VocabularyId
from forerun.formats.gguf import GGUFFile
from forerun.text import Tokenizer
from tests.drafting import ngram_twin as twin

TEXT = "".join(f"Line {n % 7} says\\t{n * n % 11}, and <s>stops</s> at the café.\n" for n in range(40))


def write_model(path, tokens, describe_vocabulary):
    """The smallest model that llama.cpp's lookup tools load. Only its vocabulary matters."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(tokens)
    describe_vocabulary(writer)
    writer.add_context_length(512)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tensor("token_embd.weight", np.zeros((len(tokens), 32), np.float16))
    for norm in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{norm}.weight", np.zeros(32, np.float32))
    for matrix in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
        writer.add_tensor(f"blk.0.{matrix}.weight", np.zeros((32, 32), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_byte_model(path, last_token):
    def describe(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([0.0] * 260)
        kinds = gguf.TokenType
        writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256, kinds.NORMAL])

    return write_model(
        path, ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), last_token], describe
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("model") / "bytes.gguf", "▁")


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_bytes(TEXT.encode())
    return tmp_path / "corpus.txt"


@pytest.fixture
def lookup(forerun):
    def run(*arguments):
        result = forerun("lookup", *arguments)
        assert result.returncode == 0, result.stderr
        return result

    return run


def counts(path):
    return twin.unpack(CacheFile(path).table(VocabularyId(), sys.maxsize).pack_llama_cpp())


def report_counts(report):
    return {name: int(value) for name, value in re.findall(r"\b(n_\w+) += (\d+)$", report, re.MULTILINE)}


@pytest.mark.parametrize("file_format", Format)
@pytest.mark.parametrize(
    ("flag", "text"), [("--escape", TEXT.replace("\\t", "\t")), ("--no-escape", TEXT)], ids=["e", "n"]
)
def test_create_counts_the_followers_of_every_two_tokens(flag, text, file_format, lookup, model, corpus, tmp_path):
    result = lookup("create", "-m", model, "-f", corpus, "-lcs", tmp_path / "out", "--format", file_format, flag)
    expected = twin.count(Tokenizer(GGUFFile(model)).encode(text[:-1], add_special=True), [2])
    assert counts(tmp_path / "out") == expected
    assert CacheFile(tmp_path / "out").format == file_format
    assert result.stdout == ""
    assert f"wrote {len(expected)} keys" in result.stderr


def test_a_windows_file_and_a_prompt_give_the_same_index_as_a_clean_file(lookup, model, corpus, tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    indexes = set()
    for source in ("-f", corpus), ("-f", tmp_path / "windows.txt"), ("-p", TEXT[:-1]):
        lookup("create", "-m", model, *source, "-lcs", tmp_path / "out")
        indexes.add((tmp_path / "out").read_bytes())
    assert len(indexes) == 1


def test_create_shows_progress_on_a_terminal(lookup, model, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "Indexing" in lookup("create", "-m", model, "-f", corpus, "-lcs", tmp_path / "out").stderr


def test_merge_needs_no_model_and_may_replace_an_input(lookup, tmp_path):
    first, second = twin.count([1, 2, 3, 1, 2, 4]), twin.count([1, 2, 3, 70000])
    lookup("merge", twin.write(tmp_path / "a", first), twin.write(tmp_path / "b", second), tmp_path / "a")
    assert counts(tmp_path / "a") == twin.merge(first, second)


def test_max_memory_drops_rare_keys_and_says_so(lookup, tmp_path):
    large = twin.write(tmp_path / "large", {(0, 0): {1: 50}} | {(token, 1): {2: 1} for token in range(30_000)})
    result = lookup("merge", large, tmp_path / "out", "--max-memory", 1)
    kept = counts(tmp_path / "out")
    assert kept[0, 0] == {1: 50}
    assert f"dropped {30_001 - len(kept)} rare keys" in result.stderr


def test_stats_reports_on_stderr_or_as_json(lookup, model, corpus):
    arguments = "stats", "-m", model, "-f", corpus, "--spec-draft-n-max", 4
    result = lookup(*arguments)
    assert result.stdout == ""
    assert re.fullmatch(
        r"n_draft      = 4\nn_predict    = 1536\nn_drafted    = \d+\nt_draft_flat = \d+\.\d\d ms\n"
        r"t_draft      = \d+\.\d\d ms, \d+\.\d\d us per token, \d+\.\d\d tokens per second\n"
        r"n_accept     = \d+\naccept       = \d+\.\d{3}%\n",
        result.stderr,
    )
    report = json.loads(lookup(*arguments, "-c", 257, "--json").stdout)  # rounded up to the model's own 512
    assert report_counts(result.stderr).items() <= report.items()
    assert 0 < report["n_accept"] < report["n_drafted"]


def test_stats_uses_both_caches_and_writes_neither(lookup, model, corpus, tmp_path):
    def accepted(*caches):
        return json.loads(lookup("stats", "-m", model, "-f", corpus, "--json", *caches).stdout)["n_accept"]

    cache = tmp_path / "cache"
    alone = accepted("-lcd", cache)
    assert not cache.exists()
    lookup("create", "-m", model, "-f", corpus, "-lcs", cache)
    before = cache.read_bytes()
    assert accepted("-lcs", cache) > alone
    assert accepted("-lcd", cache) > alone
    assert cache.read_bytes() == before


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required: ACTION"),
        ("create -m MODEL -lcs out", "no text was given"),
        ("create -m MODEL -f absent.txt -lcs out", "absent.txt"),
        ("create -m MODEL -f empty.txt -lcs out", "nothing to count"),
        ("create -m MODEL -f corpus.txt -lcs absent/out", "does not exist"),
        ("create -m MODEL -f corpus.txt -lcs corpus.txt", "would replace its own corpus"),
        ("merge index", "required: OUTPUT"),
        ("merge index corpus.txt out", "corpus.txt is not an n-gram cache"),
        ("merge index absent out", "absent: No such file"),
        ("stats -m MODEL -f corpus.txt -lcs absent", "absent: No such file"),
        ("stats -m other.gguf -f corpus.txt -lcs index", "index was made for another vocabulary"),
        ("stats -m MODEL -f corpus.txt -c 4096", "needs more than one context of 4096"),
        ("stats -m MODEL -f corpus.txt --spec-draft-n-max -1", "--spec-draft-n-max"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(command, cause, forerun, lookup, model, corpus, monkeypatch):
    monkeypatch.chdir(corpus.parent)
    corpus.with_name("empty.txt").touch()
    write_byte_model(corpus.with_name("other.gguf"), "x")
    lookup("create", "-m", model, "-f", corpus, "-lcs", "index")
    before = {path: path.read_bytes() for path in corpus.parent.iterdir()}
    result = forerun("lookup", *(model if word == "MODEL" else word for word in command.split()))
    assert result.returncode != 0
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1
    assert {path: path.read_bytes() for path in corpus.parent.iterdir()} == before


@pytest.fixture(scope="module")
def wikitext(shared_data, llama_cpp, tmp_path_factory):
    """A folder with a model that has GPT-2's vocabulary, two parts of WikiText-2, and llama.cpp's cache of one."""
    folder = tmp_path_factory.mktemp("wikitext")
    source = GGUFFile(shared_data / "vocab" / "ggml-vocab-gpt-2.gguf")

    def describe(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_merges(source.get("tokenizer.ggml.merges", list))

    model = write_model(folder / "model.gguf", source.get("tokenizer.ggml.tokens", list), describe)
    for name, lines in ("test.txt", 300), ("valid.txt", 600):
        (folder / name).write_bytes(b"\n".join((shared_data / "wikitext-2" / name).read_bytes().split(b"\n")[:lines]))
    llama_cpp("lookup-create", "-m", model, "-f", folder / "valid.txt", "-lcs", folder / "theirs")
    return folder


def test_create_and_merge_write_what_llama_cpp_writes_and_reads(wikitext, lookup, llama_cpp, tmp_path):
    ours, theirs = tmp_path / "ours", wikitext / "theirs"
    lookup("create", "-m", wikitext / "model.gguf", "-f", wikitext / "valid.txt", "-lcs", ours, "--format", "llama.cpp")
    assert twin.unpack(ours.read_bytes()) == twin.unpack(theirs.read_bytes())
    llama_cpp("lookup-merge", ours, theirs, tmp_path / "by-them")
    lookup("merge", ours, theirs, tmp_path / "by-us")
    assert counts(tmp_path / "by-us") == twin.unpack((tmp_path / "by-them").read_bytes())


@pytest.mark.parametrize("tier", [None, "-lcs", "-lcd"])
def test_stats_counts_what_llama_cpp_counts(tier, wikitext, lookup, llama_cpp):
    arguments = ["-m", wikitext / "model.gguf", "-f", wikitext / "test.txt", "-c", 2000, "--spec-draft-n-max", 8]
    arguments += [tier, wikitext / "theirs"] if tier else []
    expected = report_counts(llama_cpp("lookup-stats", *arguments).stderr)
    ours = report_counts(lookup("stats", *arguments).stderr)
    assert ours == pytest.approx({name: expected[name] for name in ours}, rel=0.001)  # its ties follow its hash tables
    assert len(ours) == 4


def test_only_a_cache_is_replaced_and_it_keeps_its_permissions(forerun, model, corpus, tmp_path):
    cache, create = tmp_path / "cache", ("lookup", "create", "-m", model, "-p", "one two one two", "-lcs")
    for file_format in "llama.cpp", "forerun", "llama.cpp":
        assert forerun(*create, cache, "--format", file_format, "-t", 2, "-c", 256).returncode == 0
    cache.chmod(0o640)
    assert forerun("lookup", "merge", cache, cache).returncode == 0
    assert cache.stat().st_mode & 0o777 == 0o640
    for other in model, corpus:
        content = other.read_bytes()
        for command in create, ("lookup", "merge", cache):
            assert "not an n-gram cache" in forerun(*command, other).stderr
        assert "not an n-gram cache" in forerun("lookup", "stats", "-m", model, "-p", "a", "-lcs", other).stderr
        assert other.read_bytes() == content
