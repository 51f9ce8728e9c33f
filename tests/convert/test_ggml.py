import json
import struct

import gguf
import numpy as np
import pytest

from forerun.formats.gguf import GGUFFile
from forerun.text import Tokenizer

MAGICS = {"GGML": b"lmgg", "GGMF1": b"fmgg\1\0\0\0"} | {f"GGJT{n}": b"tjgg%c\0\0\0" % n for n in (1, 2, 3, 4)}
PIECES = [b" \xe2\x81\x87 ", b"", b"", *(bytes([byte]) for byte in range(256)), b" a", b"ab", b" ", b"a", b"b", b""]
LAYER = {
    "attention_norm": ("attn_norm", (64,)),
    "attention.wq": ("attn_q", (64, 64)),
    "attention.wk": ("attn_k", (32, 64)),
    "attention.wv": ("attn_v", (32, 64)),
    "attention.wo": ("attn_output", (64, 64)),
    "ffn_norm": ("ffn_norm", (64,)),
    "feed_forward.w1": ("ffn_gate", (96, 64)),
    "feed_forward.w2": ("ffn_down", (64, 96)),
    "feed_forward.w3": ("ffn_up", (96, 64)),
}
MODULES = {
    "tok_embeddings": ("token_embd", (len(PIECES), 64)),
    "norm": ("output_norm", (64,)),
    "output": ("output", (len(PIECES), 64)),
    **{f"layers.{n}.{old}": (f"blk.{n}.{new}", shape) for n in (0, 1) for old, (new, shape) in LAYER.items()},
}


def write_old(path, version="GGJT3", kind="F16", modules=MODULES):
    """Returns each tensor's bytes, by its name in GGUF."""
    random, stored = np.random.default_rng(0), {}
    data = MAGICS[version] + struct.pack("<7I", len(PIECES), 64, 32, 4, 2, 16, gguf.LlamaFileType[f"MOSTLY_{kind}"])
    for index, piece in enumerate(PIECES):
        data += struct.pack("<I", len(piece)) + piece + (b"" if version == "GGML" else struct.pack("<f", -index))
    for old, (new, shape) in modules.items():
        code, name = gguf.GGMLQuantizationType[kind if len(shape) > 1 else "F32"], f"{old}.weight".encode()
        data += struct.pack(f"<{3 + len(shape)}I", len(shape), len(name), code, *shape[::-1]) + name
        stored[f"{new}.weight"] = gguf.quantize(random.normal(0, 0.3, shape).astype("f4"), code).tobytes()
        data += bytes(-len(data) % 32 if version.startswith("GGJT") else 0) + stored[f"{new}.weight"]
    path.write_bytes(data)
    return stored


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old.bin"


@pytest.fixture
def refusal(forerun, old):
    def refused(*options):
        result = forerun("convert", old, "--outfile", old.parent, *options)
        assert (result.returncode, result.stderr.count("\n"), list(old.parent.iterdir())) == (1, 1, [old])
        return result.stderr

    return refused


@pytest.mark.parametrize(
    ("version", "kind"), [("GGML", "F16"), ("GGMF1", "F16"), ("GGJT1", "F16"), ("GGJT2", "Q5_1"), ("GGJT3", "Q4_0")]
)
def test_tensors_and_tokens_survive(forerun, old, version, kind):
    stored = write_old(old, version, kind)
    assert "--eps" in forerun("convert", old, "--outfile", old.parent).stderr
    file = GGUFFile(old.with_name(f"old-{kind}.gguf"))
    assert {name: tensor.data.tobytes() for name, tensor in file.tensors.items()} == stored
    tokenizer = Tokenizer(file)
    assert tokenizer.encode("ab bab\n</s>", add_special=True) == [1, 259, 263, 261, 263, 260, 3 + ord("\n"), 2]


def test_llama_cpp_runs_the_result_as_we_do(forerun, llama_cpp, old):
    write_old(old)
    path = old.with_suffix(".gguf")
    forerun("convert", old, "--outfile", path, "--gqa", 2, "--eps", "1e-5", "--context-length", 300)
    keys = "attention.head_count_kv", "attention.layer_norm_rms_epsilon", "context_length"
    assert [GGUFFile(path).metadata[f"llama.{key}"] for key in keys] == pytest.approx([2, 1e-5, 300])
    arguments = "-m", path, "-p", "ab bab a, or 12 " * 10, "-c", 32
    ours = json.loads(forerun("perplexity", *arguments, "--json").stdout)["perplexity"]
    assert ours == pytest.approx(float(llama_cpp("perplexity", *arguments).stderr.split("PPL = ")[1].split()[0]), 0.01)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": "GGJT2", "kind": "Q4_0"}, "'tok_embeddings.weight' has type Q4_0, which GGUF does not store as"),
        ({"version": "GGJT1", "kind": "Q5_0"}, "has type Q5_0"),
        ({"version": "GGJT4"}, "GGJT v4 is not supported"),
        ({"modules": dict(list(MODULES.items())[:-1])}, "lacks tensor layers.1.feed_forward.w3.weight"),
        ({"modules": MODULES | {"output": ("", (9, 64))}}, "output.weight has shape [9, 64], not [265, 64]"),
        ({"modules": MODULES | {"novel": ("", (1,))}}, "unknown tensor 'novel.weight'"),
    ],
)
def test_a_file_that_cannot_be_copied_is_refused_by_name(old, refusal, changes, cause):
    write_old(old, **changes)
    assert cause in refusal()


def test_a_cut_or_absurd_file_is_refused(old, refusal):
    write_old(old)
    whole = old.read_bytes()
    for length in 6, 20, 100, whole.index(b"tok_embeddings") + 3, len(whole) - 1:
        old.write_bytes(whole[:length])
        assert "cut short" in refusal()
    for at in 8, 12, 20, 24, 36, whole.index(b"tok_embeddings") - 20:
        old.write_bytes(whole[:at] + b"\xff" * 4 + whole[at + 4 :])
        assert "damaged" in refusal()


def test_options_that_do_not_fit_are_refused(old, refusal):
    write_old(old)
    assert "--gqa 8 does not fit" in refusal("--gqa", 8)
    assert "copied as they are" in refusal("--outtype", "q8_0")
    assert "is part of the input" in refusal("--outfile", old, "--eps", "1e-6")
