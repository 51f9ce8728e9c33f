import json

import numpy as np
import pytest

from forerun import ModelError
from forerun.convert import check_config
from tests.checkpoints import make_checkpoint

YARN_SCALE = 1 + 0.1 * np.log(4)  # what every engine applies unasked
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def hyperparameters(file, prefix):
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}


def test_hyperparameters_have_llama_cpps_keys(empty):
    make_checkpoint(empty.path, "qwen3")
    assert hyperparameters(empty.convert(), "qwen3.") == {
        "vocab_size": 320,
        "block_count": 2,
        "context_length": 512,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 32,
        "attention.value_length": 32,
        "attention.layer_norm_rms_epsilon": pytest.approx(1e-5),
        "rope.dimension_count": 32,
        "rope.freq_base": 10000,
    }


@pytest.mark.parametrize("spelling", ["transformers 4", "transformers 5"])
@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({}, {}),
        ({"type": "linear", "factor": 2}, {"type": "linear", "factor": 2}),
        (YARN, {"type": "yarn", "factor": 4, "original_context_length": 128}),
        ({"type": "yarn", "factor": 4}, {"type": "yarn", "factor": 4, "original_context_length": 512}),
        (
            YARN | {"factor": None, "attention_factor": 1.5, "beta_fast": 16, "beta_slow": 2},
            {"type": "yarn", "factor": 4, "original_context_length": 128}
            | {"attn_factor": pytest.approx(1.5 / YARN_SCALE), "yarn_beta_fast": 16, "yarn_beta_slow": 2},
        ),
    ],
)
def test_rope_settings_are_read_in_both_spellings(llama, spelling, rope, expected):
    if spelling == "transformers 4":
        llama.edit("config.json", rope_parameters=None, rope_theta=500, rope_scaling=rope or None)
    else:
        llama.edit("config.json", rope_parameters=rope | {"rope_theta": 500})
    file = llama.convert()
    assert file.metadata["llama.rope.freq_base"] == 500
    assert hyperparameters(file, "llama.rope.scaling.") == expected


def test_yarns_mscale_pair_becomes_the_attention_factor(empty):
    model = make_checkpoint(empty.path, "qwen2", rope_parameters=YARN | {"mscale": 2.0, "mscale_all_dim": 0.5})
    stored = empty.convert().metadata["qwen2.rope.scaling.attn_factor"]
    assert stored * YARN_SCALE == pytest.approx(model.model.rotary_emb.attention_scaling)


def test_llama3_divisors_give_transformers_frequencies(empty):
    rope = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 8.0, "rope_theta": 1000.0}
    model = make_checkpoint(empty.path, "llama", rope_parameters=rope)
    divisors = empty.convert("Q8_0").tensors["rope_freqs.weight"].to_float()
    assert len(set(divisors)) > 2  # some lie between "kept" and "scaled"
    np.testing.assert_allclose(1000 ** -np.arange(0, 1, 1 / 8) / divisors, model.model.rotary_emb.inv_freq, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["NewForCausalLM"]}, "'NewForCausalLM'; forerun converts BaiChuanForCausalLM, "),
        ({"architectures": None}, "'architectures'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic'"),
        ({"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "long_factor must be a list of 8"),
        ({"layer_types": ["sliding_attention"]}, "layer_types must be a list of 2"),
        ({"num_experts": 4, "num_experts_per_tok": 2}, "lacks tensor model.layers.0.mlp.gate.weight"),
        ({"rope_scaling": {"type": "linear"}}, "lacks factor"),
        ({"rope_parameters": {"full_attention": YARN}}, "for all layers"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "use_sliding_window"),
        ({"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": "64"}, "hidden_size must be a positive number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a positive number"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 1.5}, "whole number"),
        ({"num_hidden_layers": 10**7}, "lacks tensor model.layers.2."),
        ({"vocab_size": 10**7}, "model.embed_tokens.weight has shape"),
        ({"head_dim": 10**6, "rope_scaling": {"type": "llama3", "factor": 8}}, "q_proj.weight has shape"),
    ],
)
def test_a_config_that_would_be_misread_is_refused_by_name(llama, changes, message):
    llama.edit("config.json", **changes)
    assert message in llama.refusal()


@pytest.mark.parametrize("changes", [{"use_sliding_window": False}, {"max_window_layers": 2}])
def test_a_window_that_no_layer_uses_is_accepted(llama, changes):
    llama.edit("config.json", **{"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0} | changes)
    assert llama.convert().architecture == "llama"


def test_a_huge_size_is_refused_without_tensors_to_contradict_it(llama, forerun):
    llama.edit("config.json", vocab_size=2**31 - 1)
    assert "makes vocab_size 2147483647" in forerun("convert", llama.path, "--vocab-only", "-o", llama.outfile).stderr


def test_gemma2_has_its_caps_unless_the_config_says_null(empty):
    make_checkpoint(empty.path, "gemma2")
    config = json.loads((empty.path / "config.json").read_text())
    del config["final_logit_softcapping"]
    (empty.path / "config.json").write_text(json.dumps(config))
    empty.edit("config.json", attn_logit_softcapping=None, sliding_window=None)
    keys = hyperparameters(empty.convert(), "gemma2.")
    assert (keys["final_logit_softcapping"], keys["attention.sliding_window"]) == (30, 0)
    assert "attn_logit_softcapping" not in keys


@pytest.mark.parametrize(
    ("text", "cause"),
    [("```json\n{}\n```", "line 1 column 1 .* reads '```json'"), ("// mine\n{}", "'// mine'"), (" \n", "it is empty")],
)
def test_a_config_that_is_not_json_shows_where_it_fails(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ModelError, match=f"config.json is not valid JSON: .*{cause}"):
        check_config(tmp_path)
