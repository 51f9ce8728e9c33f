import tracemalloc

import numpy as np
import pytest

from forerun import LLM, ModelError, models
from forerun.formats.gguf import GGUFFile
from forerun.models.parameters import Parameters
from tests.edited_models import edited


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "mamba9"}, {}, "unknown architecture 'mamba9'; known: .*llama"),
        ({"llama.block_count": 2**31 - 1}, {}, "llama.block_count is 2147483647"),
        ({"llama.block_count": 2**24}, {}, "tensor blk.2.attn_norm.weight is missing"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.attention.head_count_kv": 3}, {}, "cannot share 3 key heads"),
        ({"llama.embedding_length": None}, {}, "llama.embedding_length is missing"),
        ({"llama.rope.dimension_count": 64}, {}, "rope cannot turn 64"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "unknown rope scaling 'spiral'"),
        ({"llama.swiglu_clamp": 7.0}, {}, r"key 'llama.swiglu_clamp' \(set to 7.0\) may change the result"),
        ({"llama.residual_scale": 0.5}, {}, "key 'llama.residual_scale'"),
        ({"llama.attention.rope_pattern": [True, False]}, {}, "key 'llama.attention.rope_pattern'"),
        ({"llama.embedding_length_out": 32}, {}, "key 'llama.embedding_length_out'"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_ext_factor": 0.5}, {}, "yarn_ext_factor"),
        ({"llama.a\nb": "c\nd", "llama.e": 1}, {}, r"^[^\n]*, like 1 more, may change the result[^\n]*$"),
        ({"prism.hadamard.version": 1}, {}, "key 'prism.hadamard.version' changes the arithmetic"),
        ({}, {"blk.1.attn_q_norm.weight": np.ones(16)}, "tensor 'blk.1.attn_q_norm.weight' may change the result"),
        ({}, {"blk.2.attn_norm.weight": np.ones(64)}, "tensor 'blk.2.attn_norm.weight' may change"),
        ({}, {"blk.1.ffn_up.weight": None}, "tensor blk.1.ffn_up.weight is missing"),
        ({}, {"blk.0.attn_k.weight": np.ones((5, 64))}, r"attn_k.weight has shape \(5, 64\)"),
        ({}, dict.fromkeys(["token_embd.weight", "output.weight"], np.ones((9, 64))), "vocabulary has 320 tokens"),
    ],
)
def test_a_damaged_model_is_refused_by_cause(tiny, tmp_path, keys, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(edited(tiny(), tmp_path / "m.gguf", keys, tensors))


def test_bundled_vision_tensors_are_skipped_with_a_word(tiny, tmp_path, caplog):
    llm = LLM(edited(tiny(), tmp_path / "m.gguf", tensors={"v.blk.0.attn_q.weight": np.ones((4, 4))}))
    assert "v.blk.0.attn_q.weight" in caplog.text
    assert np.array_equal(llm.logits([5, 6]), LLM(tiny()).logits([5, 6]))


def test_what_cannot_change_the_result_is_skipped_quietly(tiny, tmp_path, caplog):
    keys = {"tensor_data_layout": "Meta AI original pth", "expert_count": 0, "expert_used_count": 0}
    keys |= {"attention.causal": True, "attention.rope_pattern": [True, True], "embedding_scale": 1.0}
    keys |= {"rope.scaling.finetuned": True, "rope.scaling.yarn_beta_fast": 8.0, "rope.freq_base_swa": 5.0}
    keys |= {"attention.layer_norm_epsilon": 0.5, "quantize.imatrix.file": "imatrix.dat", "embedding_length_out": 64}
    keys = {f"llama.{key}": value for key, value in keys.items()} | {"publisher.note": "anything"}
    scales = "blk.0.attn_q.input_scale", "blk.0.attn_k.k_scale", "blk.0.attn_v.v_scale"
    llm = LLM(edited(tiny(), tmp_path / "m.gguf", keys, dict.fromkeys(scales, np.ones(1))))
    assert not caplog.text
    assert np.array_equal(llm.logits([5, 6]), LLM(tiny()).logits([5, 6]))


def test_weights_that_are_not_finite_give_an_error_and_no_text(tiny, tmp_path):
    llm = LLM(edited(tiny(), tmp_path / "m.gguf", tensors={"blk.0.ffn_norm.weight": np.full(64, np.nan)}))
    with pytest.raises(ModelError, match="NaN"):
        llm.generate("Hello")


@pytest.mark.parametrize("value", [5e-324, 1e308, -1.0, np.nan])
def test_a_number_that_float32_cannot_hold_is_refused(tiny, value):
    file = GGUFFile(tiny())
    file.metadata |= {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_beta_fast": value}
    with pytest.raises(ModelError, match="yarn_beta_fast is"):
        models.load(file).program()


def test_nested_arrays_are_no_list_of_numbers(tiny):
    file = GGUFFile(tiny())
    file.metadata["llama.sections"] = [np.ones(1), np.ones(2)]
    with pytest.raises(ModelError, match="must list numbers"):
        Parameters(file).numbers("sections")


def test_decoder_layers_that_are_not_there_cost_no_memory(encoder):
    file = GGUFFile(encoder("t5"))
    file.metadata["t5.decoder_block_count"] = 2**18
    model = models.load(file)
    tracemalloc.start()
    with pytest.raises(ModelError, match=r"dec\.blk\.3\.cross_attn_k\.weight is missing"):
        model.program()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 22
