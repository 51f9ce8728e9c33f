import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from forerun.convert import convert, writing
from forerun.errors import InputError, ModelError
from tests.checkpoints import make_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_every_weight_arrives_under_the_name_that_gguf_gives_it(empty, family):
    model = make_checkpoint(empty.path, family, attention_bias=True, mlp_bias=True)
    file = empty.convert()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
    expected = {names.get_name(n, (".weight", ".bias")): t.numpy() for n, t in model.state_dict().items()}
    assert file.architecture == family
    assert file.tensors.keys() == expected.keys()
    for name, values in expected.items():
        if family == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            head_order = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15]
            values = values.reshape(-1, 16, *values.shape[1:])[:, head_order].reshape(values.shape)
        np.testing.assert_array_equal(file.tensors[name].to_float(), values)


def test_tied_embeddings_are_stored_once(empty):
    make_checkpoint(empty.path, "qwen3", tie_word_embeddings=True)
    assert "output.weight" not in empty.convert().tensors


@pytest.mark.parametrize(
    ("outtype", "error"),
    [("f16", 1e-3), ("Bf16", 4e-3), ("q8_0", 5e-3), ("Q5_1", 0.04), ("Q5_0", 0.07), ("Q4_1", 0.07), ("Q4_0", 0.13)],
)
def test_matrices_take_the_output_type_and_vectors_stay_exact(llama, outtype, error):
    exact = {name: tensor.to_float().copy() for name, tensor in llama.convert().tensors.items()}
    for name, tensor in llama.convert(outtype).tensors.items():
        matrix = "Q8_0" if name == "output.weight" and outtype[0] == "Q" else outtype.upper()
        assert tensor.type.name == (matrix if len(tensor.shape) == 2 else "F32")
        assert np.abs(tensor.to_float() - exact[name]).max() <= error * np.abs(exact[name]).max()


def test_rows_that_the_block_does_not_divide_fall_back_to_f16(empty):
    make_checkpoint(empty.path, "llama", intermediate_size=50)
    tensors = empty.convert("Q8_0").tensors
    assert (tensors["blk.0.ffn_up.weight"].type.name, tensors["blk.0.ffn_down.weight"].type.name) == ("Q8_0", "F16")


def test_an_unknown_output_type_lists_the_choices(llama):
    with pytest.raises(InputError, match=r"'IQ1_S'.*F32, F16, BF16, Q8_0"):
        llama.convert("IQ1_S")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_shards_are_read_exactly(empty, dtype):
    model = make_checkpoint(empty.path, "qwen2").to(dtype)
    (empty.path / "model.safetensors").unlink()
    model.save_pretrained(empty.path, max_shard_size="50KB")
    assert len(list(empty.path.glob("*.safetensors"))) > 2
    converted = empty.convert().tensors["blk.1.ffn_up.weight"].to_float()
    np.testing.assert_array_equal(converted, model.state_dict()[UP].float().numpy())


def test_the_slab_size_does_not_change_the_file(llama, monkeypatch):
    llama.convert("Q8_0")
    whole = llama.outfile.read_bytes()
    monkeypatch.setattr(writing, "SLAB_VALUES", 7 * 64)  # seven rows, so that slabs cut through the permuted heads
    llama.convert("Q8_0")
    assert llama.outfile.read_bytes() == whole


def test_conversion_runs_without_pytorch(llama):
    script = (
        "import sys, pathlib; sys.modules.update(torch=None, transformers=None);"
        "from forerun.convert import convert; convert(*map(pathlib.Path, sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", script, llama.path, llama.outfile], check=True)
    assert llama.outfile.read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks tensor {UP}"),
        ({"lm_head.weight": None}, "lacks tensor lm_head.weight"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(96, "f4")}, "lacks tensor model.layers.1.mlp.up_proj.bias"),
        ({UP: np.ones((64, 96), "f4")}, f"{UP} has shape [64, 96], but config.json implies [96, 64]"),
        ({"model.layers.2.mlp.up_proj.weight": np.ones((96, 64), "f4")}, "unknown tensor model.layers.2.mlp"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(16, "f4")}, "unknown tensor model.layers.0.self_attn"),
        ({UP: np.ones((96, 64), "i1")}, f"{UP} has type I8"),
        ({UP: np.full((96, 64), np.nan, "f4")}, "blk.1.ffn_up.weight hold NaN"),
        ({UP: np.full((96, 64), -1e5, "f4")}, "too large for F16"),
    ],
)
def test_a_wrong_tensor_is_named(llama, changes, message):
    llama.edit_tensors(changes)
    assert message in llama.refusal("F16")


def test_qwen3_needs_its_head_norms(llama):
    llama.edit("config.json", architectures=["Qwen3ForCausalLM"])
    assert "lacks tensor model.layers.0.self_attn.k_norm.weight" in llama.refusal()


def test_saved_rope_frequencies_are_left_out(llama):
    expected = llama.convert().tensors.keys()
    llama.edit_tensors({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")})
    assert llama.convert().tensors.keys() == expected


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["empty", "cut", "binary", "list", "pointer"])
def test_a_damaged_file_is_named(llama, name, damage):
    contents = {
        "empty": b"",
        "cut": (llama.path / name).read_bytes()[:-20],
        "binary": b"\xff" * 100,
        "list": b"[]",
        "pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    }
    (llama.path / name).write_bytes(contents[damage])
    assert (f"{name} is a Git LFS pointer" if damage == "pointer" else name) in llama.refusal()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(llama, name):
    (llama.path / name).unlink()
    assert name in llama.refusal()


@pytest.mark.parametrize(
    ("shard", "message"),
    [("second.safetensors", "has no second.safetensors"), ("../second.safetensors", "in the same folder")],
)
def test_every_shard_must_lie_beside_the_index(llama, shard, message):
    (llama.path / "model.safetensors").rename(llama.path / "first.safetensors")
    llama.edit("model.safetensors.index.json", weight_map={"a": "first.safetensors", "b": shard})
    assert message in llama.refusal()


def test_a_failure_halfway_keeps_the_earlier_output(llama):
    llama.outfile.write_bytes(b"earlier")
    llama.edit_tensors({UP: np.full((96, 64), np.inf, "f4")})
    with pytest.raises(ModelError, match="infinity"):
        llama.convert()
    assert llama.outfile.read_bytes() == b"earlier"


def test_the_weights_are_never_overwritten(llama):
    with pytest.raises(InputError, match="part of the input"):
        convert(llama.path, llama.path / "model.safetensors")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_model(llama, encoding):
    (llama.path / "chat_template.jinja").write_text("first\nsecond")
    expected = llama.convert().metadata
    for path in [*llama.path.glob("*.json"), llama.path / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding=encoding, newline="\r\n")
    np.testing.assert_equal(llama.convert().metadata, expected)
