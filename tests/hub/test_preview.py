"""`forerun inspect` of a model that is not here yet says what it would say afterwards, and fetches no weights."""

import json
from pathlib import Path

import pytest

from forerun.formats.gguf_header import read_header
from forerun.hub import resolve
from forerun.hub.headers import HeaderFile
from tests.hub.files import stored
from tests.vision_checkpoints import make_sighted


def report(forerun, name):
    result = forerun("inspect", name, "-c", 1024, "--json-array")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    del found["filename"], found["memory"]["free"]
    return found


@pytest.mark.parametrize("names", [["m-Q8_0.gguf", "mmproj-F16.gguf"], [f"m-0000{n}-of-00002.gguf" for n in (1, 2)]])
def test_ready_files_are_described_from_their_headers(hub, cache, ready, forerun, names):
    hub.repositories["org/repo"] = ready(*names)
    before = report(forerun, "org/repo")
    assert (hub.peeks, hub.downloads, cache.exists()) == (names, [], False)
    resolve("org/repo")
    hub.requests.clear()
    assert (report(forerun, "org/repo"), hub.requests) == (before, [])
    assert bool(before["memory"]["projector"]) == ("mmproj-F16.gguf" in names)


@pytest.mark.parametrize("name", ["org/tiny", "org/tiny:Q4_K_M", "org/seer:F16", "./seer"])
def test_a_checkpoint_is_described_as_it_will_be_converted(hub, cache, checkpoint_files, forerun, tmp_path, name):
    make_sighted(tmp_path / "seer", "qwen2vl")
    seer = {path.name: path.read_bytes() for path in (tmp_path / "seer").iterdir()}
    hub.repositories |= {"org/tiny": checkpoint_files, "org/seer": seer}
    before = report(forerun, name)
    assert ([file for file in hub.downloads if file.endswith(".safetensors")], stored(cache)) == ([], [])
    resolve(name)
    assert report(forerun, name) == before
    assert bool(before["memory"]["projector"]) == ("seer" in name)


def test_a_repository_that_cannot_run_is_still_described(hub, ready, forerun):
    hub.repositories["org/repo"] = {"m.gguf": ready.model("m", {"general.architecture": "novel"})}
    result = forerun("inspect", "org/repo")
    assert result.stdout.startswith("* Runs here: no: org/repo/m.gguf: unknown architecture 'novel'")
    assert (result.returncode, "token_embd.weight" in result.stdout, hub.downloads) == (0, True, [])


def test_weights_without_a_header_are_not_downloaded(hub, cache, checkpoint_files, forerun):
    others = {name: data for name, data in checkpoint_files.items() if "safetensors" not in name}
    hub.repositories["org/old"] = others | {"pytorch_model.bin": b"weights"}
    result = forerun("inspect", "org/old")
    assert (result.returncode, "forerun models pull" in result.stderr) == (1, True)
    assert ("pytorch_model.bin" in hub.downloads, cache.exists()) == (False, False)


def test_a_header_may_describe_far_more_than_this_machine_holds(ready):
    header = read_header(ready.model("m"))
    table = header.tensors["token_embd.weight"]
    rows = {"per_layer.weight": table._replace(shape=(1 << 32, 64), size=68 << 32)}
    file = HeaderFile([Path("m.gguf")], [header._replace(tensors=header.tensors | rows)])
    assert file.tensors["per_layer.weight"].data.size == 68 << 32
    assert file.tensors["per_layer.weight"].to_float().shape == (1 << 32, 64)
