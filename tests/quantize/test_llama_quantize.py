"""llama-quantize chooses the same types, and its errors are no smaller."""

import numpy as np
import pytest

from forerun.formats.gguf import GGUFFile
from forerun.quantize.importance import ActivationStats, Importance
from forerun.quantize.importance_files import write_importance
from forerun.quantize.recipes import RECIPES
from tests.weight_files import weight_file

K_MIXES = "Q2_K", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M"
MODELS = {
    "dense": ({"layers": 17}, RECIPES),
    "grouped": ({"layers": 8, "tied": True, "attention__head_count_kv": [1] * 8}, ("Q2_K", "Q2_K_S", "IQ4_XS", "Q4_0")),
    "large": ({"layers": 80, "rows": 2}, ("Q3_K_S", "Q4_K_M")),
    "eight experts": ({"layers": 8, "experts": 8}, ("Q3_K_S", "Q3_K_L", "Q4_K_M", "MXFP4_MOE")),
    "falcon": ({"architecture": "falcon", "layers": 16}, K_MIXES),
    "short rows": ({"architecture": "gpt2", "layers": 8, "width": 96}, ("Q2_K", "Q4_K_S", "Q5_K_M", "IQ4_XS")),
}


@pytest.fixture
def both(forerun, llama_cpp, tmp_path):
    def quantize(source, recipe, *options):
        llama_cpp("quantize", *options, source, tmp_path / "theirs.gguf", recipe, 1)
        assert forerun("quantize", *options, source, tmp_path / "ours.gguf", recipe, 1).returncode == 0
        ours, theirs = GGUFFile(tmp_path / "ours.gguf"), GGUFFile(tmp_path / "theirs.gguf")
        assert {n: t.type for n, t in ours.tensors.items()} == {n: t.type for n, t in theirs.tensors.items()}
        assert ours.value_types == theirs.value_types
        assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
        return ours, theirs

    return quantize


def random_importance(source, *, dat=False):
    """Returns the file, and the means that it holds."""
    importance, random = Importance(8, 1, ["sample"]), np.random.default_rng(1)
    tensors = {name: t for name, t in GGUFFile(source).tensors.items() if len(t.shape) > 1 and "blk" in name}
    for name, tensor in tensors.items():
        counts = 1.0 + np.arange(np.prod(tensor.shape[:-2], dtype=int))
        importance.tensors[name] = ActivationStats(random.lognormal(0, 1.5, (len(counts), tensor.shape[-1])), counts)
    write_importance(importance, source.with_name("imatrix"), dat=dat)
    return source.with_name("imatrix"), importance.for_model({name: t.shape for name, t in tensors.items()})


@pytest.mark.parametrize(("model", "recipe"), [(model, recipe) for model in MODELS for recipe in MODELS[model][1]])
def test_each_tensor_gets_the_same_type(both, tmp_path, model, recipe):
    source = weight_file(tmp_path / "source.gguf", **MODELS[model][0])
    guided = recipe in ("Q2_K_S", "Q4_0", "IQ4_NL")
    ours, theirs = both(source, recipe, *(("--imatrix", random_importance(source)[0]) if guided else ()))
    assert guided or ours.path.stat().st_size == theirs.path.stat().st_size


@pytest.mark.parametrize(
    "options",
    [
        "--pure",
        "--leave-output-tensor",
        "--output-tensor-type q8_0 --token-embedding-type F16",
        r"--tensor-type blk\.[01]\.attn_q=q8_0 --tensor-type attn_q=Q5_K",
        "--override-kv general.name=str:a,b --override-kv llama.context_length=int:9 --override-kv x=float:1.5",
    ],
)
def test_the_options_mean_the_same(both, tmp_path, options):
    ours, theirs = both(weight_file(tmp_path / "source.gguf", layers=3), "Q4_K_M", *options.split())
    assert ours.metadata == theirs.metadata


@pytest.mark.parametrize("guide", [None, "gguf", "dat"])
def test_no_type_has_a_larger_error(both, tmp_path, guide):
    names = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
    source = weight_file(tmp_path / "source.gguf", layers=len(names), rows=32, experts=3)
    options = [word for layer, name in enumerate(names) for word in ("--tensor-type", rf"blk\.{layer}\.={name}")]
    imatrix, means = random_importance(source, dat=guide == "dat")
    files = both(source, "Q8_0", *options, *(("--imatrix", imatrix) if guide else ()))
    for layer, kind in enumerate(names):
        name = f"blk.{layer}.ffn_up_exps.weight"
        exact, weights = GGUFFile(source).tensors[name].to_float(), means[name][:, None] if guide else 1
        ours, theirs = (((file.tensors[name].to_float() - exact) ** 2 * weights).sum() for file in files)
        assert files[0].tensors[name].type.name == kind
        assert ours <= theirs, kind
        assert ours > 0.7 * theirs or kind in ("Q8_0", "MXFP4", "IQ4_NL", "IQ4_XS"), "they did not use the matrix"
