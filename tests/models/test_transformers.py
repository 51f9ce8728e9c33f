"""With float32 weights and cache, both backends give the logits that transformers does."""

import json

import numpy as np
import pytest
import torch

from forerun import LLM, models
from forerun.backends.reference import ReferenceBackend
from forerun.convert import convert
from forerun.engine.runner import Runner
from forerun.formats.gguf import GGUFFile
from forerun.graph.backend import BackendOptions
from forerun.graph.batch import Batch, Limits
from tests.checkpoints import FAMILIES, make_checkpoint

TOKENS = np.random.default_rng(0).integers(320, size=300).tolist()  # past one attention segment
TOLERANCE = 1e-4
STRETCHED = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
CASES = {family: (family, {}) for family in FAMILIES} | {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "odd sizes": (
        "llama",
        {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3, "num_key_value_heads": 1},
    ),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}}),
    "llama3 rope": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}},
    ),
    "yarn rope": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **STRETCHED}}),
}


def on_cpu(path):
    return LLM(path, cache_type_k="f32", cache_type_v="f32").logits(TOKENS)


def on_reference(path):
    program = models.load(GGUFFile(path)).program()
    limits = Limits(program.vocab_size, program.embedding_width, 512)
    runner = Runner(ReferenceBackend(program, BackendOptions(512)), limits, step_rows=100)
    sequence, batch = runner.cache.start(), Batch(limits, 512)
    batch.add(sequence, TOKENS, "all")
    return runner.decode(batch)[sequence]


def error(folder, model, run):
    convert(folder, folder / "model.gguf", "F32")
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    return np.abs(run(folder / "model.gguf") - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("run", [on_cpu, on_reference])
@pytest.mark.parametrize("case", CASES)
def test_logits_match(tmp_path, case, run):
    family, config = CASES[case]
    assert error(tmp_path, make_checkpoint(tmp_path, family, **config), run) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_rope_base_that_is_one_percent_off_fails(tmp_path, family):
    model = make_checkpoint(tmp_path, family)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 1.01
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert error(tmp_path, model, on_cpu) > 10 * TOLERANCE
