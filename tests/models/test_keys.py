"""Keys and tensors that change the result have the meaning that llama.cpp or transformers gives them."""

import numpy as np
import pytest
import torch
from gguf import GGUFReader

from forerun import LLM, InputError, ModelError, models
from forerun.convert import convert
from forerun.formats.gguf import GGUFFile
from forerun.formats.weight_types import NewerType, dequantize
from forerun.graph.ops import Rope
from tests.checkpoints import make_checkpoint
from tests.edited_models import edited
from tests.families.classic import LONG, YARN

TOKENS = list(range(3, 100))
EXACT = {"cache_type_k": "f32", "cache_type_v": "f32"}


def assert_close(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max(), rtol=0)


def converted(folder, family, **config):
    model = make_checkpoint(folder, family, **config)
    convert(folder, folder / "m.gguf", "F32")
    return model.requires_grad_(False), folder / "m.gguf"


def with_scales(path, target):
    """Divides each product's weights by a power of two, which loses nothing, and stores that as its scale."""
    random, tensors, file = np.random.default_rng(0), {}, GGUFFile(path)
    for name, tensor in file.tensors.items():
        stem = name.removesuffix(".weight")
        product = stem.startswith(("blk", "output")) and not stem.endswith(("_inp", "_shexp", "conv1d"))
        if product and stem != name and len(tensor.shape) > 1 and f"{stem}.scale" not in file.tensors:
            scales = 2.0 ** random.integers(1, 6, tensor.shape[:-2] or 1)
            tensors[name] = (tensor.to_float().T / scales).T
            tensors |= {f"{stem}.scale": scales, f"{stem}.input_scale": 3 * scales}
    return edited(path, target, tensors=tensors)


@pytest.mark.parametrize("family", ["qwen2", "phi3", "mixtral", "gpt-oss", "gemma4-moe", "qwen35moe"])
def test_a_products_scale_applies_before_its_bias(tiny, tmp_path, family):
    plain = tiny(family, "F32")
    scaled = with_scales(plain, tmp_path / "m.gguf")
    assert_close(*(LLM(path, n_ctx=128, **EXACT).logits(TOKENS) for path in (scaled, plain)), 1e-5)


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_f8_weights_with_scales_give_the_logits_of_their_values(tiny, tmp_path, family):
    plain, stored, widened = tiny(family, "F32"), {}, {}
    levels = dequantize(np.arange(127, dtype=np.uint8), NewerType.F8_E4M3)
    for name, tensor in GGUFFile(plain).tensors.items():
        if name.startswith("blk") and len(tensor.shape) > 1 and "_inp" not in name:
            values = tensor.to_float()
            scales = np.abs(values).max((-2, -1), keepdims=True) / levels[-1]
            codes = (np.searchsorted(levels[:-1], np.abs(values) / scales) + 128 * (values < 0)).astype(np.uint8)
            stored |= {name: (codes.view(np.int8), NewerType.F8_E4M3), name.replace("weight", "scale"): scales.ravel()}
            widened[name] = dequantize(codes, NewerType.F8_E4M3) * scales
    paths = edited(plain, tmp_path / "f8.gguf", tensors=stored), edited(plain, tmp_path / "f32.gguf", tensors=widened)
    assert_close(*(LLM(path, n_ctx=128, **EXACT).logits(TOKENS) for path in paths))


def test_a_scale_leaves_what_an_adapter_adds_alone(tiny, tmp_path):
    plain, random = tiny("llama", "F32"), np.random.default_rng(0)
    keys = {field: None for field in GGUFReader(plain).fields if field.startswith(("llama", "tokenizer"))}
    tensors = dict.fromkeys(GGUFFile(plain).tensors)
    tensors["blk.0.attn_q.weight.lora_a"] = random.normal(size=(4, 64)) / 8
    tensors["blk.0.attn_q.weight.lora_b"] = random.normal(size=(64, 4))
    lora = edited(plain, tmp_path / "lora.gguf", keys | {"adapter.type": "lora"}, tensors)
    scaled = with_scales(plain, tmp_path / "m.gguf")
    assert_close(*(LLM(path, lora=[lora], **EXACT).logits(TOKENS) for path in (scaled, plain)), 1e-5)


def rope_scale(path):
    return next(op for op in models.load(GGUFFile(path)).program().ops if isinstance(op, Rope)).rotation.scale


def test_yarn_attn_factor_counts_only_in_the_files_of_our_first_converter(tiny, tmp_path):
    ours, keys = tiny("qwen2", "F32", rope_parameters=None), {"type": "yarn", "factor": 4.0, "yarn_attn_factor": 0.878}
    keys = {f"qwen2.rope.scaling.{key}": value for key, value in keys.items()}
    assert rope_scale(edited(ours, tmp_path / "first.gguf", keys)) == pytest.approx(0.878)
    theirs = edited(ours, tmp_path / "theirs.gguf", keys | {"qwen2.vocab_size": 320})  # now after block_count
    assert rope_scale(theirs) == pytest.approx(1.1386, abs=1e-4)


def test_a_checkpoints_attention_factor_is_kept(tmp_path):
    model, path = converted(tmp_path, "qwen2", rope_parameters=YARN | {"attention_factor": 0.8})
    assert_close(LLM(path, **EXACT).logits(TOKENS), model(torch.tensor([TOKENS])).logits[0].numpy())


def test_a_t5_layer_with_its_own_distance_biases_uses_them(encoder, tmp_path):
    def first_token(name, table):
        path = edited(base, tmp_path / name, tensors={"enc.blk.1.attn_rel_b.weight": table})
        return LLM(path).generate("the little engine ran", max_tokens=1, temperature=0, logprobs=True).logprobs[0]

    base = encoder("t5")
    shared = GGUFFile(base).tensors["enc.blk.0.attn_rel_b.weight"].to_float()
    assert first_token("a.gguf", None) == first_token("b.gguf", shared) != first_token("c.gguf", -9 * shared)


def test_a_gemma4_without_a_cap_says_so_to_llama_cpp(tiny):
    assert GGUFFile(tiny("gemma4", "F32", final_logit_softcapping=None)).metadata["gemma4.final_logit_softcapping"] == 0


def test_windowed_layers_take_their_own_rope_base(tiny, tmp_path):
    base = tiny("gemma2", "F32")
    windowed = {"gemma2.attention.sliding_window_pattern": [True, True]}
    first = edited(base, tmp_path / "first.gguf", windowed | {"gemma2.rope.freq_base_swa": 50.0})
    second = edited(base, tmp_path / "second.gguf", windowed | {"gemma2.rope.freq_base": 50.0})
    assert np.array_equal(LLM(first).logits(TOKENS), LLM(second).logits(TOKENS))


@pytest.mark.parametrize(
    ("family", "config", "form"),
    [
        ("gptneox", {"hidden_act": "gelu_fast"}, "gelu"),
        ("gpt2", {"activation_function": "gelu"}, "exact_gelu"),
        ("gemma2", {"hidden_activation": "gelu"}, "exact_gelu"),
    ],
)
def test_a_checkpoints_form_of_gelu_is_kept(tmp_path, family, config, form):
    model, path = converted(tmp_path, family, **config)
    assert models.load(GGUFFile(path)).activation.name == form
    assert_close(LLM(path, **EXACT).logits(TOKENS), model(torch.tensor([TOKENS])).logits[0].numpy(), 2e-5)


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_a_decoder_that_is_not_causal_embeds_both_ways_and_does_not_generate(tmp_path, family):
    model, path = converted(tmp_path, family, is_causal=False)
    llm = LLM(path, **EXACT)
    hidden = model.model(torch.tensor([TOKENS])).last_hidden_state[0].numpy()
    assert not np.allclose(hidden[0], model.model(torch.tensor([TOKENS[:1]])).last_hidden_state[0, 0], atol=0.01)
    assert_close(llm.embed([TOKENS], normalize=-1)[0], hidden.mean(axis=0))
    with pytest.raises(InputError, match="embed"):
        llm.generate("Hello")


@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
def test_layers_that_cannot_look_ahead_refuse_to(tiny, tmp_path, family):
    with pytest.raises(ModelError, match=r"attention\.causal is false"):
        LLM(edited(tiny(family, "F32"), tmp_path / "m.gguf", {f"{family}.attention.causal": False}))


def test_longrope_keeps_its_short_factors_until_a_long_context_is_asked_for(tmp_path):
    model, path = converted(tmp_path, "phi3", original_max_position_embeddings=128, rope_parameters=LONG)
    llm = LLM(path, **EXACT)
    assert llm.n_ctx == 128
    assert_close(llm.logits(TOKENS), model(torch.tensor([TOKENS])).logits[0].numpy())
    assert_close(LLM(path, n_ctx=256, **EXACT).logits(2 * TOKENS), model(torch.tensor([2 * TOKENS])).logits[0].numpy())
