"""With float32 weights and cache, both backends give the logits that transformers does."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from forerun import LLM, models
from forerun.backends.reference import ReferenceBackend
from forerun.convert import convert
from forerun.formats.gguf import GGUFFile
from forerun.graph.backend import BackendOptions
from forerun.graph.batch import Batch, Limits
from forerun.runner import Runner
from tests.checkpoints import FAMILIES, make_checkpoint
from tests.families.classic import LONG

TOKENS = np.random.default_rng(0).integers(320, size=300).tolist()  # past one attention segment
TOLERANCE = 1e-4
CASES = {name: (name, {}) for name in [*FAMILIES, "baichuan"]}  # with rope, Baichuan computes what Llama does
CASES |= {f"{name}, {case}": (name, own) for name, family in FAMILIES.items() for case, own in family.variants.items()}


def on_cpu(path):
    return LLM(path, n_ctx=512, cache_type_k="f32", cache_type_v="f32").logits(TOKENS)


def on_reference(path):
    program = models.load(GGUFFile(path), n_ctx=512).program()
    limits = Limits(program.vocab_size, program.embedding_width, 512)
    runner = Runner(ReferenceBackend(program, BackendOptions(512)), limits, step_rows=100)
    sequence, batch = runner.cache.start(), Batch(limits, 512)
    batch.add(sequence, TOKENS, "all")
    return runner.decode(batch)[sequence]


def error(folder, model, runs=(on_cpu, on_reference), tokens=TOKENS):
    convert(folder, folder / "model.gguf", "F32")
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    return max(np.abs(run(folder / "model.gguf") - expected).max() for run in runs) / np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_logits_match(tmp_path, case):
    family, config = CASES[case]
    assert error(tmp_path, make_checkpoint(tmp_path, family, **config)) < TOLERANCE


def test_long_rope_keeps_its_short_factors_in_a_short_context(tmp_path):
    model = make_checkpoint(tmp_path, "phi3", original_max_position_embeddings=128, rope_parameters=LONG)

    def short(path):
        return LLM(path, n_ctx=128, cache_type_k="f32", cache_type_v="f32").logits(TOKENS[:128])

    assert error(tmp_path, model, [short], TOKENS[:128]) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "whole", "prefix"),
    [
        ("gemma3", "Gemma3", "language_model.model."),
        ("gemma4", "Gemma4", "model.language_model."),
        ("gemma4", "Gemma4Unified", "model.language_model."),
        ("qwen35moe", "Qwen3_5Moe", "model.language_model."),
    ],
)
def test_the_text_model_is_taken_from_a_multimodal_checkpoint(tmp_path, family, whole, prefix):
    model = make_checkpoint(tmp_path, family)
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps({"architectures": [f"{whole}ForConditionalGeneration"], "text_config": text})
    )
    tensors = load_file(tmp_path / "model.safetensors")
    tensors = {re.sub(r"^model\.(language_model\.)?", prefix, name): values for name, values in tensors.items()}
    others = [
        "model.visual.blocks.0.attn.qkv.weight",
        "vision_tower.x.bias",
        "model.vision_embedder.pos_embedding",
        "mtp.layers.0.mlp.experts.0.up_proj.weight",
    ]
    save_file(tensors | dict.fromkeys(others, np.ones(3, "f4")), tmp_path / "model.safetensors")
    assert error(tmp_path, model, [on_cpu]) < TOLERANCE


def test_experts_that_come_as_mxfp4_keep_every_bit(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    make_checkpoint(tmp_path, "gpt-oss")
    tensors, rng, expected = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype="u1")
        scales = tensors[f"{name}_scales"] = rng.integers(118, 124, size=blocks.shape[:-1], dtype="u1")
        expected[name] = convert_moe_packed_tensors(*map(torch.from_numpy, (blocks, scales)), dtype=torch.float32).mT
    save_file(tensors, tmp_path / "model.safetensors")
    convert(tmp_path, tmp_path / "model.gguf", "Q8_0")
    stored = GGUFFile(tmp_path / "model.gguf").tensors
    both, down = (expected[f"model.layers.1.mlp.experts.{name}_proj"] for name in ("gate_up", "down"))
    for name, values in {"gate": both[:, ::2], "up": both[:, 1::2], "down": down}.items():
        assert stored[f"blk.1.ffn_{name}_exps.weight"].type.name == "MXFP4"
        np.testing.assert_array_equal(stored[f"blk.1.ffn_{name}_exps.weight"].to_float(), values)


def test_the_real_gpt2_writes_what_transformers_does(download, tmp_path):
    folder = download("openai-community/gpt2")
    convert(folder, tmp_path / "gpt2.gguf", "F32")
    prompt = "The history of the steam engine begins"
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        **ids, max_new_tokens=40, do_sample=False
    )
    llm = LLM(tmp_path / "gpt2.gguf")
    assert (
        llm.tokenize(prompt, add_special=True) + llm.generate(prompt, max_tokens=40, temperature=0).tokens
        == expected[0].tolist()
    )


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_rope_base_that_is_one_percent_off_fails(tmp_path, family):
    model = make_checkpoint(tmp_path, family)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 1.01
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert error(tmp_path, model, [on_cpu]) > 10 * TOLERANCE
