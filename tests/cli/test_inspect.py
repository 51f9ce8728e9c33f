import json

import gguf
import numpy as np
import pytest

from forerun.backends.sizing import sequence_bytes
from forerun.drafting.options import DraftOptions
from forerun.formats.gguf import GGUFFile
from forerun.graph.backend import BackendOptions
from forerun.models.adjustments import Adjustments
from forerun.runtime import Runtime


@pytest.fixture
def model(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_array("numbers", list(range(9)))
    writer.add_float32("odd", float("nan"))
    writer.add_string("key\x1b[2J", "value\x1b]0;title\a\x9b")
    writer.add_tensor("weight\n", np.zeros((2, 8), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_keys_and_tensors_are_listed(forerun, model):
    lines = forerun("inspect", model).stdout.splitlines()
    assert "      4: STRING     |        1 | general.architecture = 'llama'" in lines
    assert "      5: [INT32]    |        9 | numbers = [0, 1, 2, 3, 4, 5, ...]" in lines
    assert lines[-1] == r"      1:         16 |     8,     2,     1,     1 | F16     | 'weight\n'"
    assert forerun("inspect", "-m", model, "--no-tensors").stdout.splitlines() == lines[:-2]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_control_characters_stay_inert(forerun, model, options):
    output = forerun("inspect", model, *options).stdout
    assert "title" in output
    assert output.replace("\n", "").isprintable()


def test_json_holds_arrays_only_on_request(forerun, model):
    report = json.loads(forerun("inspect", model, "--json").stdout, parse_constant=pytest.fail)
    assert report["metadata"]["numbers"] == {"index": 4, "type": "ARRAY", "array_types": ["INT32"], "length": 9}
    assert report["tensors"] == {"weight\n": {"index": 0, "shape": [8, 2], "type": "F16"}}
    assert json.loads(forerun("inspect", model, "--json-array").stdout)["metadata"]["numbers"]["value"] == [*range(9)]


def test_a_cut_file_gets_one_line(forerun, model):
    model.write_bytes(model.read_bytes()[:-8])
    result = forerun("inspect", model)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "cut short" in result.stderr


def memory(forerun, *arguments):
    return json.loads(forerun("inspect", *arguments, "--summary", "--json").stdout)["memory"]


def test_a_file_that_cannot_run_gets_the_loaders_reason(forerun, model):
    cause = forerun("run", model, "a").stderr.removeprefix("forerun: error: ").strip()
    assert forerun("inspect", model, "--summary").stdout == f"* Runs here: no: {cause}\n"
    report = json.loads(forerun("inspect", model, "--json").stdout)
    assert (report["runs"], report["cause"], report["memory"]) == (False, cause, None)


@pytest.mark.parametrize(("kind", "value_bytes"), [("f16", 2), ("f32", 4)])
def test_the_kv_cache_grows_with_the_context_and_its_type(forerun, tiny, kind, value_bytes):
    file = GGUFFile(tiny())
    values = sum(t.shape[0] for name, t in file.tensors.items() if name.endswith(("attn_k.weight", "attn_v.weight")))
    for asked, context in (300, 512), (4096, 4096):
        found = memory(forerun, file.path, "-c", asked, "-ctk", kind, "-ctv", kind)
        assert (found["context"], found["kv_cache"]) == (context, context * values * value_bytes)
        assert found["total"] == found["weights"] + found["kv_cache"] + found["other"]


@pytest.mark.parametrize("family", ["gemma3", "qwen35"])
def test_windows_and_recurrent_states_are_sized_as_in_a_real_load(forerun, tiny, family):
    runtime = Runtime(tiny(family), BackendOptions(n_ctx=8192), DraftOptions("off"))
    assert memory(forerun, tiny(family), "-c", 8192)["kv_cache"] == sequence_bytes(runtime.backend.layout, 8192)


def test_the_weights_are_the_matrices_that_are_multiplied(forerun, tiny):
    tensors = GGUFFile(tiny()).tensors
    on_disk = ["token_embd.weight"] if "output.weight" in tensors else []
    matrices = (tensor for name, tensor in tensors.items() if len(tensor.shape) > 1 and name not in on_disk)
    assert memory(forerun, tiny())["weights"] == sum(tensor.data.size for tensor in matrices)


def test_the_answer_depends_on_free_memory(forerun, tiny, monkeypatch):
    needed = memory(forerun, tiny())
    answers = {
        needed["total"]: "yes\n",
        needed["total"] - 1: "yes, but free memory holds only a shorter context",
        needed["weights"]: "yes, but slowly",
    }
    for free, answer in answers.items():
        monkeypatch.setattr("forerun.cli.requirements.free_memory", lambda free=free: free)
        assert forerun("inspect", tiny()).stdout.startswith(f"* Runs here: {answer}")


def test_an_encoders_default_context_is_at_most_one_step(tiny):
    keys = {"llama.attention.causal": False, "llama.context_length": 262144}
    assert Runtime(tiny(), BackendOptions(), DraftOptions("off"), Adjustments(metadata=keys)).n_ctx == 65536
