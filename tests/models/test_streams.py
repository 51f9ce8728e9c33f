"""What Gemma 3n and Qwen4-Exp have that the shared suites do not reach."""

import json
import math
import os
import struct

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from forerun import LLM, models
from forerun.convert import convert
from forerun.errors import ModelError
from forerun.formats.gguf import GGUFFile
from forerun.graph.chunks import Chunk
from tests.checkpoints import make_checkpoint
from tests.edited_models import edited
from tests.families.streams import GEMMA3N_AS_RELEASED

TOKENS = np.random.default_rng(0).integers(3, 320, size=100).tolist()
END, IMAGE = 2, 9


def exact(path):
    return LLM(path, n_ctx=512, cache_type_k="f32", cache_type_v="f32")


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max(), rtol=0)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen4exp")
    model = make_checkpoint(folder, "qwen4exp", image_token_id=IMAGE, ngram_size=4, ple_embed_dim=60)
    convert(folder, folder / "model.gguf", "F32")
    return model.requires_grad_(False), folder / "model.gguf"


def test_no_ngram_reaches_back_past_an_end_of_text(qwen):
    model, path = qwen
    tokens = [END, 5, 6, 7, END, 8, END, END, 1, 3, END, 0, 4, 5, 6, END]
    assert_close(exact(path).logits(tokens), model(torch.tensor([tokens])).logits[0].numpy())


def test_a_picture_is_hashed_as_its_token_and_indexed_by_its_grid(qwen):
    model, path = qwen
    before, after, chunk = TOKENS[:6], TOKENS[6:], Chunk(-5, 35, columns=7)
    rows = np.random.default_rng(1).normal(0, 0.15, (35, 64)).astype(np.float32)
    with exact(path).context() as context:
        batch, sequence = context.batch(), context.sequence()
        batch.add(sequence, before, "none")
        batch.add_cells(sequence, chunk, range(35), rows)
        batch.add(sequence, after, "all")
        logits = context.decode(batch)[sequence]

    ids = torch.tensor([[*before, *[IMAGE] * 35, *after]])
    embedded = model.model.embed_tokens(ids)
    embedded[0, 6:41] = torch.from_numpy(rows)
    text = np.arange(13 + len(after))[:, None].repeat(3, axis=1)
    places = torch.from_numpy(np.vstack([text[:6], chunk.places(6), text[13:]]).T[:, None])
    expected = model(inputs_embeds=embedded, ple_input_ids=ids, position_ids=places).logits
    assert_close(logits, expected[0, 41:].numpy())


def test_layers_without_a_compress_ratio_attend_to_every_token(qwen, tmp_path):
    path = qwen[1]
    sparse = exact(path).logits(TOKENS)
    dense = exact(edited(path, tmp_path / "dense.gguf", {"qwen4exp.attention.compress_ratios": None})).logits(TOKENS)
    assert dense[:51].tobytes() == sparse[:51].tobytes()  # the budget, and an unfinished block
    assert np.abs(dense - sparse)[51:].max(axis=1).min() > 0


def test_the_table_of_ngrams_may_have_a_scale(qwen, tmp_path):
    path, name = qwen[1], "per_layer_token_embd"
    tensors = {f"{name}.weight": GGUFFile(path).tensors[f"{name}.weight"].to_float() * 4, f"{name}.scale": [0.25]}
    scaled = edited(path, tmp_path / "scaled.gguf", tensors=tensors)
    assert exact(scaled).logits(TOKENS).tobytes() == exact(path).logits(TOKENS).tobytes()


def test_the_table_of_ngrams_may_be_larger_than_any_matrix(qwen, tmp_path):
    """The file has a hole before the rows that are used, and so takes no room."""
    path, name, hole = qwen[1], "per_layer_token_embd.weight", 2**24
    file = GGUFFile(path)
    table, starts = file.tensors[name].to_float(), file.metadata["qwen4exp.ple.head_offsets"]
    keys = {"qwen4exp.ple.head_offsets": [int(start) + hole for start in starts]}
    moved = edited(edited(path, tmp_path / "a.gguf", keys, {name: None}), tmp_path / "b.gguf", tensors={name: table})
    content = moved.read_bytes()
    shape, longer = (struct.pack("<I2Q", 2, table.shape[1], len(table) + rows) for rows in (0, hole))
    with (tmp_path / "large.gguf").open("wb") as large:
        large.write(content[: content.rindex(table.tobytes())].replace(name.encode() + shape, name.encode() + longer))
        large.seek(hole * table[0].nbytes, os.SEEK_CUR)
        large.write(table.tobytes())
    assert exact(tmp_path / "large.gguf").logits(TOKENS).tobytes() == exact(path).logits(TOKENS).tobytes()


def test_the_first_gemma3n_files_and_llama_cpps_defaults(tmp_path):
    make_checkpoint(tmp_path, "gemma3n", **GEMMA3N_AS_RELEASED | {"intermediate_size": 96})
    convert(tmp_path, path := tmp_path / "model.gguf", "F32")
    built_in = ["activation_sparsity_scale", "altup.num_inputs", "altup.active_idx", "final_logit_softcapping"]
    built_in += ["embedding_length_per_layer_input", "attention.sliding_window_pattern", "rope.freq_base_swa"]
    expected = exact(path).logits(TOKENS)
    for shared in None, 5.0:
        keys = {f"gemma3n.{key}": None for key in built_in} | {"gemma3n.attention.shared_kv_layers": shared}
        assert_close(exact(edited(path, tmp_path / f"{shared}.gguf", keys)).logits(TOKENS), expected)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3n", "altup.active_idx", 1),
        ("gemma3n", "altup.num_inputs", 1),
        ("gemma3n", "activation_sparsity_scale", [1.0, math.nan, 1.0, 1.0]),
        ("gemma3n", "activation_sparsity_scale", [1.0]),
        ("gemma3n", "attention.sliding_window", None),
        ("muse-glimmer", "attention.sliding_window", None),
        ("muse-glimmer", "logit_scale", None),
        ("qwen4exp", "attention.compress_ratios", [0, 5, 0, 5]),
        ("qwen4exp", "ple.layers", [0, 2]),
        ("qwen4exp", "ple.layers", [4]),
        ("qwen4exp", "ple.ngram_size", 1),
        ("qwen4exp", "ple.eos_token_id", None),
        ("qwen4exp", "ple.layer_multipliers", [3]),
        ("qwen4exp", "ple.head_vocab_sizes", [1, 1, 1, 0]),
        ("qwen4exp", "ple.head_offsets", [0, 0, 0, 10**6]),
    ],
)
def test_a_key_that_does_not_fit_is_named(tiny, tmp_path, family, key, value):
    path = edited(tiny(family), tmp_path / "model.gguf", {f"{family}.{key}": value})
    with pytest.raises(ModelError, match=key):
        models.load(GGUFFile(path)).program()


@pytest.mark.parametrize(
    ("family", "settings", "lost", "cause"),
    [
        ("gemma3n", {}, "altup_projections.1.weight", "lacks tensor model.altup_projections"),
        ("gemma3n", {"altup_correct_scale": False}, None, "altup_correct_scale"),
        ("gemma3n", {"num_kv_shared_layers": 3}, None, "num_kv_shared_layers"),
        ("qwen4exp", {}, "shard_3.weight", "lacks tensor per_layer_token_embd"),
        ("qwen4exp", {}, "layer_multipliers", "layer_multipliers"),
        ("qwen4exp", {"split_ngram_parts": 13}, None, "shard_13"),
        ("qwen4exp", {"output_gate_type": None}, None, "output_gate_type"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tiny, tmp_path, family, settings, lost, cause):
    source = tiny(family).parent
    (tmp_path / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    tensors = load_file(source / "model.safetensors")
    kept = {name: values for name, values in tensors.items() if not lost or not name.endswith(lost)}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        convert(tmp_path, tmp_path / "model.gguf")
