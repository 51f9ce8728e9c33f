import numpy as np
import pytest
from gguf import GGMLQuantizationType

from forerun import LLM
from forerun.formats.gguf import GGUFFile
from forerun.models import default_outtype
from tests.edited_models import edited


@pytest.mark.parametrize(
    ("architecture", "millions", "outtype"),
    [
        ("t5", 77, "F16"),
        ("gpt2", 124, "F16"),
        ("gptneox", 162, "F16"),
        ("gptneox", 6900, "Q8_0"),
        ("llama", 135, "Q8_0"),
        ("bert", 23, "Q8_0"),
        ("unheard-of", 1, "Q8_0"),
    ],
)
def test_only_small_models_of_sensitive_families_keep_16_bits(architecture, millions, outtype):
    assert default_outtype(architecture, {"first": (millions, 500_000), "second": (500_000, millions)}) == outtype


def test_activations_beyond_the_range_of_f16_pass_through_f16_weights(tiny, tmp_path):
    base = tiny("gpt2", "F16")
    tensors = {name: tensor.to_float() for name, tensor in GGUFFile(base).tensors.items() if "0.ffn_" in name}
    large = {"blk.0.ffn_norm.weight": tensors["blk.0.ffn_norm.weight"] * 1e6}
    assert GGUFFile(base).tensors["blk.0.ffn_down.weight"].type == GGMLQuantizationType.F16
    narrow, wide = (
        edited(base, tmp_path / "a.gguf", tensors=large),
        edited(base, tmp_path / "b.gguf", {}, tensors | large),
    )
    np.testing.assert_allclose(*(LLM(path).logits(range(3, 60)) for path in (narrow, wide)), atol=1e-2)
