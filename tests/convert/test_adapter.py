"""Adapters in PEFT's layout, against the model with their changes merged into it."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from forerun import LLM
from forerun.convert import convert

EXACT = {"cache_type_k": "f32", "cache_type_v": "f32", "draft": "off", "n_ctx": 64}
QUERY = "model.layers.0.self_attn.q_proj"


def save_adapter(folder, tensors, **settings):
    folder.mkdir(exist_ok=True)
    save_file({f"base_model.model.{name}": t for name, t in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 6} | settings))


def adapt_every_product(base, folder, *, rslora):
    """Writes adapter/ and merged.gguf. The first layer has its own rank and alpha."""
    weights, factors, random = load_file(base / "model.safetensors"), {}, np.random.default_rng(0)
    for name, weight in weights.items():
        if weight.ndim == 2 and not any(
            part in name for part in ("embed_tokens", "embed_in", "wte", "wpe", ".experts", "kv_b_proj")
        ):
            weight = weight.T if ".c_" in name else weight
            rank, alpha = (2, 3) if ".0." in name else (4, 6)
            down, up = (random.normal(0, 0.05, s).astype("f4") for s in ((rank, weight.shape[1]), (len(weight), rank)))
            weight += alpha / (rank**0.5 if rslora else rank) * up @ down
            factors |= {name.replace("weight", "lora_A.weight"): down, name.replace("weight", "lora_B.weight"): up}
    settings = {"use_rslora": rslora, "alpha_pattern": {r"0\..*": 3}, "base_model_name_or_path": str(base)}
    save_adapter(folder / "adapter", factors, **settings)
    save_file(weights, shutil.copytree(base, folder / "merged") / "model.safetensors")
    convert(folder / "merged", folder / "merged.gguf", "F32")


# Their conversions reorder rows, reorder columns too, make a vector of a row, regroup, and transpose.
@pytest.mark.parametrize("family", ["llama", "qwen35", "qwen35moe", "gptneox", "gpt2", "deepseek3"])
def test_an_adapter_gives_the_logits_of_the_merged_model(forerun, tiny, tmp_path, family):
    base = tiny(family, "F32")
    adapt_every_product(base.parent, tmp_path, rslora=family == "llama")
    assert forerun("convert", tmp_path / "adapter", "--outfile", tmp_path).stderr == ""
    tokens = list(range(3, 40))
    expected = LLM(tmp_path / "merged.gguf", **EXACT).logits(tokens)
    assert abs(LLM(base, **EXACT).logits(tokens) - expected).max() > 0.1
    np.testing.assert_allclose(
        LLM(base, lora=tmp_path / "adapter-F32.gguf", **EXACT).logits(tokens), expected, atol=1e-3
    )


def save_as_mlx(folder, factors, **settings):
    """mlx-lm adds scale × (x lora_a) lora_b."""
    folder.mkdir(exist_ok=True)
    stored = {name.lower().removesuffix(".weight"): np.ascontiguousarray(t.T) for name, t in factors.items()}
    save_file(stored, folder / "adapters.safetensors")
    usual = {"fine_tune_type": "lora", "num_layers": 16, "lora_parameters": {"rank": 2, "dropout": 0.0, "scale": 20.0}}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))


def test_mlx_lms_folder_gives_the_adapter_of_pefts(forerun, tiny, tmp_path):
    base, random = str(tiny("llama", "F32").parent), np.random.default_rng(0)
    shapes = pair(QUERY) | pair("model.layers.1.self_attn.k_proj", 32)
    factors = {name: random.normal(size=ones.shape).astype("f4") for name, ones in shapes.items()}
    save_adapter(tmp_path / "peft", factors, lora_alpha=40, base_model_name_or_path=base)
    save_as_mlx(tmp_path / "mlx", factors, model=base)
    for name in "peft", "mlx":
        assert forerun("convert", tmp_path / name, "-o", tmp_path / f"{name}.gguf", "--model-name", "a").stderr == ""
    assert (tmp_path / "mlx.gguf").read_bytes() == (tmp_path / "peft.gguf").read_bytes()


@pytest.mark.parametrize(
    ("module", "settings", "cause"),
    [
        (QUERY, {"fine_tune_type": "dora"}, "fine_tune_type 'dora'"),
        (QUERY, {"fine_tune_type": "full", "lora_parameters": None}, "fine_tune_type 'full'"),
        (QUERY, {"lora_parameters": {"rank": 2, "alpha": 4}}, "rank and scale need positive numbers, not None"),
        ("model.layers.0.mlp.switch_mlp.up_proj", {}, "adapters of experts"),
    ],
)
def test_what_else_mlx_lm_trains_is_refused_by_name(forerun, tiny, tmp_path, module, settings, cause):
    save_as_mlx(tmp_path, pair(module), model=str(tiny().parent), **settings)
    assert cause in forerun("convert", tmp_path, "--outfile", tmp_path).stderr


def test_llama_cpp_applies_the_adapter(forerun, llama_cpp, tiny, tmp_path):
    base, adapter = tiny("llama", "F32"), tmp_path / "lora.gguf"
    adapt_every_product(base.parent, tmp_path, rslora=True)
    forerun("convert", tmp_path / "adapter", "--base", base.parent, "--outfile", adapter, "--outtype", "f16")

    def perplexity(*model):
        report = llama_cpp("perplexity", "-m", *model, "-p", "Hello there, hello world! " * 12, "-c", 32).stderr
        return float(report.split("PPL = ")[1].split()[0])

    expected = pytest.approx(perplexity(tmp_path / "merged.gguf"), rel=2e-3)
    assert perplexity(base, "--lora", adapter) == expected != perplexity(base)


def pair(module, outputs=64, inputs=64):
    return {
        f"{module}.lora_A.weight": np.ones((2, inputs), "f4"),
        f"{module}.lora_B.weight": np.ones((outputs, 2), "f4"),
    }


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        (pair(QUERY), {"use_dora": True}, "cannot hold use_dora"),
        (pair(QUERY), {"peft_type": "IA3"}, "peft_type 'IA3'"),
        (pair(QUERY), {"lora_alpha": "8"}, "need positive numbers, not '8'"),
        (pair(QUERY), {"alpha_pattern": {"(": 1}}, "must map regular expressions"),
        (pair(QUERY), {"base_model_name_or_path": None}, "does not name its base model"),
        (pair(QUERY), {"base_model_name_or_path": "/absent/model"}, "config.json: /absent/model does not exist"),
        (dict([pair(QUERY).popitem()]), {}, f"only lora_B of {QUERY}"),
        (pair(QUERY) | {f"{QUERY}.lora_A.weight": np.ones((3, 64), "f4")}, {}, "are [64, 2] and [3, 64]"),
        (pair(QUERY) | {"lm_head.weight": np.ones((320, 64), "f4")}, {}, "lm_head.weight is not the A or B"),
        (pair(QUERY, 128, 128), {}, "does not fit a base model with 2 layers of width 64"),
        (pair(QUERY.replace("0", "2")), {}, "does not fit a base model with 2 layers"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), {}, "adapters of experts"),
        (pair("model.embed_tokens"), {}, "adapters of the embedding"),
        (pair("model.layers.0.novel"), {}, "unknown tensor model.layers.0.novel.weight"),
        (pair("model.visual.proj"), {}, "leaves the text model alone"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_a_gguf_adapter_cannot_hold_is_refused_by_name(forerun, tiny, tmp_path, tensors, settings, cause):
    save_adapter(tmp_path, tensors, **{"base_model_name_or_path": str(tiny().parent)} | settings)
    result = forerun("convert", tmp_path, "--outfile", tmp_path)
    assert (result.returncode, list(tmp_path.glob("*.gguf"))) == (1, [])
    assert cause in result.stderr
