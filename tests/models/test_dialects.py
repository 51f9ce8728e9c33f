"""Files as Ollama and early converters wrote them give what today's files do."""

import base64

import numpy as np
import pytest

from forerun import LLM, ModelError, models
from forerun.formats.gguf import GGUFFile
from forerun.graph.ops import Given, Rope
from forerun.text import Tokenizer
from tests.edited_models import edited

TOKENS = list(range(3, 100))
VISION = {"v.blk.0.attn_q.weight": np.ones((4, 4)), "v.patch_embed.weight": np.ones((2, 2, 2, 2))}


def same_logits(first, second):
    return np.array_equal(*(LLM(path, n_ctx=128).logits(TOKENS) for path in (first, second)))


def renamed(path, old, new):
    tensors = {name: tensor.to_float() for name, tensor in GGUFFile(path).tensors.items() if name.endswith(old)}
    assert tensors
    return dict.fromkeys(tensors) | {name.replace(old, new): values for name, values in tensors.items()}


def as_architecture(path, name):
    """The keys that give a file another architecture's name."""
    file = GGUFFile(path)
    own = {key: value for key, value in file.metadata.items() if key.startswith(f"{file.architecture}.")}
    lists = {key: value.tolist() for key, value in own.items() if isinstance(value, np.ndarray)}
    moved = {key.replace(file.architecture, name): value for key, value in (own | lists).items()}
    return dict.fromkeys(own) | moved | {"general.architecture": name}


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_ollamas_qwen35_loads_and_says_what_it_skipped(tiny, tmp_path, caplog, family):
    ours = tiny(family, "F32")
    keys = {"rope.dimension_sections": [2, 1, 1], "attention.head_count_kv": [0, 0, 2], "ssm.v_head_reordered": True}
    keys |= {"attention.recurrent_layers": None, "vocab_size": None}
    keys |= {"mrope_sections": [2, 1, 1], "rope.mrope_section": [2, 1, 1], "rope.mrope_interleaved": True}
    keys |= {"vision.block_count": 1, "image_token_id": 5, "vision_start_token_id": 6, "norm_top_k_prob": True}
    keys |= {"feed_forward_length": 0} if family == "qwen35moe" else {}
    tensors = renamed(ours, ".ssm_dt.bias", ".ssm_dt") | VISION | {"mtp.fc.weight": np.ones((4, 4))}
    assert same_logits(ours, edited(ours, tmp_path / "m.gguf", {f"{family}.{k}": v for k, v in keys.items()}, tensors))
    assert "skipped 3 tensors" in caplog.text


def test_a_token_predictor_that_counts_as_a_layer_is_left_out(tiny, tmp_path):
    ours, keys = tiny("qwen35", "F32"), {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    assert same_logits(ours, edited(ours, tmp_path / "m.gguf", keys, {"blk.3.nextn.enorm.weight": np.ones(64)}))


@pytest.mark.parametrize("size", ["1B", "4B"])
def test_ollamas_gemma3_gets_its_rope_and_loses_the_image_token(tiny, tmp_path, size):
    base = tiny("gemma3", "F32")
    usual = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    usual |= {"rope.scaling.factor": 8.0} if size == "4B" else {"rope.freq_base": 5e5}
    usual = {f"gemma3.{key}": value for key, value in usual.items()}
    stored = GGUFFile(base).metadata
    keys = dict.fromkeys(usual) | ({} if size == "4B" else {"gemma3.rope.global.freq_base": 5e5})
    keys["tokenizer.ggml.tokens"] = [*stored["tokenizer.ggml.tokens"], "<image_soft_token>"]
    keys["tokenizer.ggml.token_type"] = [*stored["tokenizer.ggml.token_type"].tolist(), 3]
    theirs = edited(base, tmp_path / "theirs.gguf", keys, VISION if size == "4B" else {})
    assert same_logits(edited(base, tmp_path / "usual.gguf", usual), theirs)


def test_ollamas_gemma3_1b_loses_the_cap_that_its_model_lacks(tiny, tmp_path):
    keys = {"block_count": 26, "rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0}
    theirs = edited(tiny("gemma3", "F32"), tmp_path / "m.gguf", {f"gemma3.{key}": one for key, one in keys.items()})
    assert "gemma3.final_logit_softcapping" not in GGUFFile(theirs).metadata


def test_ollamas_spelling_of_yarn_is_read(tiny, tmp_path):
    def with_yarn(name, **keys):
        keys |= {"type": "yarn", "factor": 4.0}
        return edited(tiny("gemma3", "F32"), tmp_path / name, {f"gemma3.rope.scaling.{k}": v for k, v in keys.items()})

    theirs = with_yarn("theirs.gguf", beta_fast=4.0, beta_slow=1.0, extrapolation_factor=1.0)
    assert same_logits(with_yarn("usual.gguf", yarn_beta_fast=4.0), theirs)


def test_ollamas_gemma4_keeps_its_experts_scales_and_its_merges(tiny, tmp_path, forerun):
    ours = tiny("gemma4-moe", "F32")
    tensors = renamed(ours, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    assert same_logits(ours, edited(ours, tmp_path / "m.gguf", tensors=tensors))
    theirs = edited(ours, tmp_path / "theirs.gguf", {"tokenizer.ggml.model": "llama"}, tensors)
    assert GGUFFile(theirs).metadata["tokenizer.ggml.model"] == "gemma4"
    assert forerun("quantize", theirs, tmp_path / "copy.gguf", "COPY").returncode == 0
    assert (tmp_path / "copy.gguf").read_bytes() == theirs.read_bytes()


def test_ollamas_gemma3n_loses_the_tokens_that_have_no_row_for_each_layer(tiny, tmp_path):
    file = GGUFFile(ours := tiny("gemma3n", "F32"))
    keys = {"head_dim": 32, "laurel_rank": 8, "num_kv_shared_layers": 2, "altup.correct_scale": True}
    keys |= {"altup.lr_multiplier": 1.0, "rope.freq_base_local": file.metadata["gemma3n.rope.freq_base_swa"]}
    keys |= dict.fromkeys(["attention.key_length", "attention.value_length", "rope.freq_base_swa", "vocab_size"])
    keys = {f"gemma3n.{key}": value for key, value in keys.items()}
    keys["tokenizer.ggml.tokens"] = [*file.metadata["tokenizer.ggml.tokens"], "<image_soft_token>"]
    keys["tokenizer.ggml.token_type"] = [*file.metadata["tokenizer.ggml.token_type"].tolist(), 3]
    table = np.vstack([file.tensors["token_embd.weight"].to_float(), np.ones(64)])
    theirs = edited(ours, tmp_path / "m.gguf", keys, {"token_embd.weight": table})
    assert same_logits(ours, theirs)
    assert Tokenizer(GGUFFile(theirs)).model == "gemma4"


def test_ollamas_qwen25_vl_gets_its_name(sighted, tmp_path):
    ours = sighted("qwen2vl") / "model.gguf"
    keys = as_architecture(ours, "qwen25vl") | {"qwen25vl.vision.block_count": 1}
    keys["qwen25vl.rope.mrope_section"] = keys.pop("qwen25vl.rope.dimension_sections")[:3]
    assert same_logits(ours, edited(ours, tmp_path / "m.gguf", keys, VISION))


def test_ollamas_qwen3_vl_places_pictures_as_the_model_does(sighted, tmp_path):
    def picture_parts(name, keys):
        path = edited(sighted("qwen3vl") / "model.gguf", tmp_path / name, {f"qwen3vl.{k}": v for k, v in keys.items()})
        ops = models.load(GGUFFile(path)).program().ops
        return {op.rotation.parts for op in ops if isinstance(op, Rope)}, sum(isinstance(op, Given) for op in ops)

    usual = {"rope.dimension_sections": [24, 20, 20, 0], "n_deepstack_layers": 1}
    theirs = dict.fromkeys(usual) | {"vision.deepstack_visual_indexes": [8]}
    assert picture_parts("theirs.gguf", theirs) == picture_parts("usual.gguf", usual)


def test_the_published_olmo_3_files_are_not_scaled_twice(tiny, tmp_path):
    def with_factor(factor):
        keys = {"olmo2.rope.scaling.factor": 8.0, "olmo2.rope.scaling.attn_factor": factor}
        return edited(tiny("olmo3", "F32"), tmp_path / f"{factor}.gguf", keys)

    plain = with_factor(None)
    assert same_logits(plain, with_factor(1.2079441541679836))
    assert not same_logits(plain, with_factor(1.1))


@pytest.mark.parametrize("rule", [None, "default"])
def test_the_first_llama_3_files_get_their_splitting_rule(build, rule):
    tokens = [*map(str, range(128009)), "<|eot_id|>"]
    vocabulary = {"tokens": tokens, "merges": ["1 2"], "model": "gpt2", "pre": rule, "bos_token_id": 128000}
    assert build(vocabulary).encode("1234", add_special=True) == [128000, 123, 4]


def test_ollamas_arctic_embed_2_gets_its_charsmap_as_bytes(encoder, tmp_path):
    key, charsmap = "tokenizer.ggml.precompiled_charsmap", bytes(range(200))
    theirs = edited(encoder("xlm-roberta"), tmp_path / "m.gguf", {key: list(base64.b64encode(charsmap).decode())})
    assert GGUFFile(theirs).metadata[key].tobytes() == charsmap
    with pytest.raises(ModelError, match="precompiled_charsmap"):
        LLM(edited(theirs, tmp_path / "damaged.gguf", {key: ["é"]}))


def test_ollamas_gpt_oss_gets_its_name_its_yarn_and_its_splitting_rule(tiny, tmp_path):
    ours = tiny("gpt-oss", "F32")
    stored = {key: value for key, value in GGUFFile(ours).metadata.items() if key.startswith("gpt-oss.")}
    kept = {key: value for key, value in stored.items() if not key.endswith(("scaling.type", "feed_forward_length"))}
    keys = dict.fromkeys(stored) | {key.replace("gpt-oss", "gptoss"): value for key, value in kept.items()}
    tensors = renamed(ours, "attn_sinks.weight", "attn_sinks") | renamed(ours, "attn_output.bias", "attn_out.bias")
    tensors |= renamed(ours, "attn_output.weight", "attn_out.weight")
    tensors |= renamed(ours, "post_attention_norm.weight", "ffn_norm.weight")
    theirs = edited(ours, tmp_path / "m.gguf", keys | {"general.architecture": "gptoss"}, tensors)
    assert same_logits(ours, theirs)
    assert GGUFFile(theirs).metadata["tokenizer.ggml.pre"] == "gpt-4o"


def test_the_first_gemma2_files_get_their_window_and_caps(tiny, tmp_path):
    usual = {"attention.sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    base, usual = tiny("gemma2", "F32"), {f"gemma2.{key}": value for key, value in usual.items()}
    early = edited(base, tmp_path / "early.gguf", dict.fromkeys(usual))
    assert same_logits(edited(base, tmp_path / "usual.gguf", usual), early)
    assert GGUFFile(early).metadata["gemma2.attention.sliding_window"] == 4096


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"qwen35.ssm.v_head_reordered": False}, {}, "value heads are in the checkpoint's order"),
        ({"qwen35.nextn_predict_layers": 3}, {}, "leaves no layer"),
        ({}, {"blk.0.ffn_gate.0.weight": np.ones((4, 4))}, "experts one by one"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_by_cause(tiny, tmp_path, keys, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(edited(tiny("qwen35", "F32"), tmp_path / "m.gguf", keys, tensors))
