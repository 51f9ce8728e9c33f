"""The hybrids and deepseek2 as they are published: older layouts, real configs, and quantised with long rows."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from forerun import LLM, ModelError, _native
from forerun.convert import check_config, convert
from forerun.formats.gguf import GGUFFile
from tests.checkpoints import make_checkpoint
from tests.edited_models import edited
from tests.models.test_dialects import TOKENS, renamed, same_logits
from tests.models.test_llama_cpp import IN_THE_TOOLS

RECIPES = "Q8_0", "Q4_K_M"
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
LONG_ROWS = {
    "qwen3next": WIDE | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4},
    "lfm2moe": WIDE,
    "lfm3": WIDE | {"head_dim": 128},
    "granitehybrid-moe": WIDE | {"mamba_d_state": 128},
    "deepseek3": WIDE | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}


def reconfigure(folder, changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def converted(folder, name):
    convert(folder, folder / name, "F32")
    return folder / name


def test_the_first_qwen3next_files_give_what_todays_do(tiny, tmp_path):
    ours = tiny("qwen3next", "F32")
    source, tensors = load_file(ours.with_name("model.safetensors")), renamed(ours, ".ssm_dt.bias", ".ssm_dt")
    for layer in 0, 1:
        tensors |= dict.fromkeys(f"blk.{layer}.{name}.weight" for name in ("attn_qkv", "attn_gate"))
        tensors[f"blk.{layer}.ssm_in.weight"] = source[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        gate = f"blk.{layer}.ffn_gate_inp_shexp.weight"
        tensors[gate] = GGUFFile(ours).tensors[gate].to_float()[None]
    keys = {"attention.recurrent_layers": None, "full_attention_interval": None, "attention.head_count_kv": [0, 0, 2]}
    assert same_logits(ours, edited(ours, tmp_path / "m.gguf", {f"qwen3next.{k}": v for k, v in keys.items()}, tensors))


@pytest.mark.parametrize("family", ["lfm2", "lfm2moe"])
def test_ollamas_lfm2_has_another_name_for_its_last_norm_and_a_wrong_width(tiny, tmp_path, family):
    ours = tiny(family, "F32")
    tensors = renamed(ours, "token_embd_norm.weight", "output_norm.weight")
    assert same_logits(ours, edited(ours, tmp_path / "m.gguf", {f"{family}.feed_forward_length": 144}, tensors))


@pytest.mark.parametrize("family", ["lfm2", "qwen35", "granitehybrid"])
def test_recurrent_layers_cannot_see_ahead(tiny, tmp_path, family):
    with pytest.raises(ModelError, match=r"attention\.causal is false"):
        LLM(edited(tiny(family, "F32"), tmp_path / "m.gguf", {f"{family}.attention.causal": False}))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "lfm2",
            {"layer_types": None, "full_attn_idxs": [1], "block_ff_dim": 110, "intermediate_size": 7}
            | {"rope_parameters": None, "tie_word_embeddings": None, "tie_embedding": True},
        ),
        ("granitehybrid", {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}),
        ("granitehybrid", {"time_step_limit": [0.0, float("inf")]}),
        ("qwen3next", {"layer_types": None, "full_attention_interval": 3}),
        ("glm-flash", {"mlp_layer_types": None, "topk_method": "noaux_tc", "rope_interleave": None}),
    ],
)
def test_a_config_as_transformers_4_saved_it_converts_alike(tmp_path, family, changes):
    make_checkpoint(tmp_path, family)
    expected = converted(tmp_path, "new.gguf")
    reconfigure(tmp_path, changes)
    assert same_logits(expected, converted(tmp_path, "old.gguf"))


def test_deepseeks_token_predictor_is_left_out(tmp_path):
    make_checkpoint(tmp_path, "deepseek3")
    expected = converted(tmp_path, "plain.gguf")
    names = "eh_proj", "shared_head.head", "self_attn.kv_b_proj", "mlp.experts.0.up_proj", "mlp.experts.1.up_proj"
    further = {f"model.layers.2.{name}.weight": np.ones((4, 4), "f4") for name in names}
    save_file(load_file(tmp_path / "model.safetensors") | further, tmp_path / "model.safetensors")
    reconfigure(tmp_path, {"num_nextn_predict_layers": 1})
    assert same_logits(expected, converted(tmp_path, "predicting.gguf"))


@pytest.mark.parametrize("family", ["lfm2", "lfm3"])
def test_the_text_model_is_taken_from_a_vision_checkpoint(tmp_path, family):
    make_checkpoint(tmp_path, family)
    expected, text = converted(tmp_path, "text.gguf"), json.loads((tmp_path / "config.json").read_text())
    config = {"architectures": [f"{family.title()}VlForConditionalGeneration"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model."): values for name, values in tensors.items()}
    others = "model.vision_tower.patchifier.weight", "model.multi_modal_projector.linear_1.bias"
    save_file(tensors | dict.fromkeys(others, np.ones(3, "f4")), tmp_path / "model.safetensors")
    assert same_logits(expected, converted(tmp_path, "whole.gguf"))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3next", "mlp_only_layers", [0]),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("lfm2moe", "routed_scaling_factor", 2.0),
        ("lfm3", "use_attention_gate", False),
        ("granitehybrid", "time_step_limit", [0.0, 0.1]),
        ("granitehybrid", "layer_types", ["mamba", "sliding_attention", "mamba"]),
        ("deepseek2", "topk_method", "noaux_tc"),
        ("deepseek3", "rope_interleave", False),
        ("deepseek3", "rope_scaling", {"type": "yarn", "factor": 4, "mscale": 1.3, "mscale_all_dim": 0.6}),
        ("glm-flash", "mlp_layer_types", ["sparse", "dense"]),
    ],
)
def test_a_setting_that_the_file_could_not_record_is_refused(tiny, tmp_path, family, key, value):
    (tmp_path / "config.json").write_text(tiny(family, "F32").with_name("config.json").read_text())
    reconfigure(tmp_path, {key: value})
    with pytest.raises(ModelError, match="mscale" if key == "rope_scaling" else key):
        check_config(tmp_path)


def error_of_running(path):
    """Against the same weights as floats. What is left is the rounding of activations."""
    floats = {name: tensor.to_float() for name, tensor in GGUFFile(path).tensors.items()}
    exact = LLM(edited(path, path.with_suffix(".floats"), tensors=floats), n_ctx=128).logits(TOKENS)
    return np.median(np.abs(LLM(path, n_ctx=128).logits(TOKENS) - exact)) / exact.std()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", LONG_ROWS)
def test_long_quantised_rows_keep_the_logits_near_and_the_bits_alike(tiny, tmp_path, monkeypatch, family, recipe):
    convert(tiny(family, "F32", **LONG_ROWS[family]).parent, path := tmp_path / "model.gguf", recipe)
    assert error_of_running(path) < 0.1
    expected = LLM(path, n_ctx=128, threads=1).logits(TOKENS)
    for options in {"threads": 3, "n_ubatch": 1}, {"repack": False, "n_ubatch": 17}:
        assert LLM(path, n_ctx=128, **options).logits(TOKENS).tobytes() == expected.tobytes(), options
    for kernel_set in _native.kernel_sets():
        monkeypatch.setenv("FORERUN_ISA", kernel_set)
        assert LLM(path, n_ctx=128).logits(TOKENS[:20]).tobytes() == expected[:20].tobytes(), kernel_set


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", [family for family in LONG_ROWS if family in IN_THE_TOOLS])
def test_llama_quantize_chooses_the_same_types_and_its_file_runs(tiny, tmp_path, llama_cpp, family, recipe):
    source = tiny(family, "F32", **LONG_ROWS[family])
    convert(source.parent, ours := tmp_path / "ours.gguf", recipe)
    llama_cpp("quantize", source, theirs := tmp_path / "theirs.gguf", recipe, 1)
    types = [{name: tensor.type for name, tensor in GGUFFile(path).tensors.items()} for path in (ours, theirs)]
    assert types[0] == types[1]
    assert error_of_running(theirs) < 0.1
