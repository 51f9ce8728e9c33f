import numpy as np
import pytest

from forerun import LLM, ModelError
from forerun.formats.gguf import GGUFFile
from tests.adapters import write_control_vector, write_lora

TOKENS = list(range(3, 40))
EXACT = {"cache_type_k": "f32", "cache_type_v": "f32"}


def test_an_adapter_equals_merging_it_into_the_weights(tiny, tmp_path):
    model = tiny(weights="F32")
    changes = write_lora(
        tmp_path / "lora.gguf", model, 0.1, ("attn_q", "attn_output", "ffn_gate", "ffn_down", "output")
    )
    merged = model.read_bytes()
    for name, change in changes.items():
        weight = GGUFFile(model).tensors[name].to_float()
        merged = merged.replace(weight.tobytes(), (weight + 0.5 * change).astype(np.float32).tobytes())
    (tmp_path / "merged.gguf").write_bytes(merged)

    expected = LLM(tmp_path / "merged.gguf", **EXACT).logits(TOKENS)
    np.testing.assert_allclose(
        LLM(model, lora={tmp_path / "lora.gguf": 0.5}, **EXACT).logits(TOKENS), expected, atol=1e-3
    )
    assert np.abs(LLM(model).logits(TOKENS) - expected).max() > 0.1


def test_control_vectors_add_up_and_keep_to_their_layers(tiny, tmp_path):
    model = tiny(num_hidden_layers=4)
    one, two = (write_control_vector(tmp_path / name, 4, 64, 0.5) for name in ("one", "two"))

    def logits(**options):
        return LLM(model, **options).logits(TOKENS).tobytes()

    assert logits(control_vectors=[one, two]) == logits(control_vectors={one: 2}) != logits()
    assert logits(control_vectors=one, control_vector_layers=(0, 0)) == logits()


def test_rope_overrides_equal_a_model_made_that_way(tiny):
    other = tiny(rope_parameters=frozen({"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}))
    overridden = LLM(tiny(), rope_freq_base=500, rope_freq_scale=0.25)
    assert overridden.logits(TOKENS).tobytes() == LLM(other).logits(TOKENS).tobytes()


class frozen(dict):
    def __hash__(self):
        return hash(tuple(self.items()))


def test_files_for_another_model_are_named(tiny, tmp_path):
    write_lora(tmp_path / "wide", tiny(hidden_size=128), 0.1)
    write_lora(tmp_path / "deep", tiny(num_hidden_layers=4), 0.1)
    write_lora(tmp_path / "qwen", tiny("qwen2"), 0.1)
    for options, cause in [
        ({"lora": tmp_path / "wide"}, "does not fit"),
        ({"lora": tmp_path / "deep"}, "blk.2"),
        ({"lora": tmp_path / "qwen"}, "for qwen2"),
        ({"lora": tiny()}, "not a LoRA"),
        ({"control_vectors": tmp_path / "qwen"}, "not a control vector"),
        ({"control_vectors": write_control_vector(tmp_path / "vector", 2, 32, 1)}, "width 64"),
    ]:
        with pytest.raises(ModelError, match=cause):
            LLM(tiny(), **options)
