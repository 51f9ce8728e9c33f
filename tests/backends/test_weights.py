"""Which matrices are packed, and which are left in the file."""

from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from forerun.backends.cpu import CpuBackend
from forerun.backends.weights import Matrices, packed_size
from forerun.formats.gguf import GGUFFile
from forerun.graph.backend import BackendOptions
from forerun.graph.ops import MatMul
from forerun.models import load
from tests.edited_models import edited
from tests.random_weights import random_weights
from tests.weight_files import weight_file

NAMES = "blk.0.ffn_up.weight", "blk.0.ffn_down.weight", "output.weight"
SIZE, GROWN, FLOATS = 4 * 66, 4 * 90, 4 * 1024


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (2 * GROWN + FLOATS, "packed packed packed"),
        (GROWN + SIZE + FLOATS, "packed mapped packed"),
        (2 * SIZE + FLOATS, "mapped mapped packed"),
        (2 * GROWN, "mapped mapped mapped"),
    ],
)
def test_a_type_that_packing_enlarges_never_crowds_out_other_weights(tmp_path, monkeypatch, room, expected):
    small = random_weights(Type.IQ2_XXS, 4, 256, np.random.default_rng(0)), Type.IQ2_XXS
    path = edited(weight_file(tmp_path / "floats.gguf"), tmp_path / "m.gguf", tensors=dict.fromkeys(NAMES[:2], small))
    tensors = [GGUFFile(path).tensors[name] for name in NAMES]
    monkeypatch.setattr("forerun.backends.weights.free_memory", lambda: (room + 1) / 0.8)
    executor = SimpleNamespace(packed_matrix=lambda *_: "packed", mapped_matrix=lambda *_: "mapped")
    matrices = Matrices(executor, SimpleNamespace(ops=[MatMul(None, tensor) for tensor in tensors]), None)
    assert " ".join(matrices[tensor] for tensor in tensors) == expected
    assert packed_size(Type.IQ2_XXS, SIZE) == GROWN


@pytest.mark.parametrize(("kind", "suffix"), [(Type.IQ2_XXS, " IQ2_XXS"), (Type.Q2_K, "")])
def test_only_a_type_that_once_ran_as_q8_0_changes_the_identity_of_saved_states(tiny, tmp_path, kind, suffix):
    table = random_weights(kind, 320, 256, np.random.default_rng(1)), kind
    path = edited(tiny("llama", "F32", hidden_size=256), tmp_path / "m.gguf", tensors={"token_embd.weight": table})
    assert CpuBackend(load(GGUFFile(path)).program(), BackendOptions(64)).arithmetic == "cpu 1 f16 f16" + suffix
