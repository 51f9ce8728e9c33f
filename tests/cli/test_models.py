import json
import shutil

import pytest

from forerun.hub import resolve
from tests.checkpoints import make_checkpoint

FILES = [
    "a/one/F16/m.gguf",
    "a/one/Q8_0/m.gguf",
    "b/two/Q4_0/m-00001-of-00002.gguf",
    "b/two/Q4_0/m-00002-of-00002.gguf",
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path))
    for name in FILES:
        path = tmp_path / "models" / "hub" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(100_000))
    return tmp_path / "models"


def listed(forerun):
    return [model["name"] for model in json.loads(forerun("models", "list", "--json").stdout)]


def test_list_shows_each_quantisation_with_the_size_of_all_its_shards(forerun, cache):
    lines = forerun("models", "list").stdout.splitlines()
    assert [" ".join(line.split()) for line in lines] == ["a/one:F16 0.1 MB", "a/one:Q8_0 0.1 MB", "b/two:Q4_0 0.2 MB"]
    last = json.loads(forerun("models", "list", "--json").stdout)[-1]
    assert last == {"name": "b/two:Q4_0", "path": str(cache / "hub" / FILES[2]), "size": 200_000}


def test_an_absent_cache_lists_nothing(forerun, cache):
    shutil.rmtree(cache)
    result = forerun("models", "list")
    assert (result.returncode, result.stdout, listed(forerun)) == (0, "", [])


def test_rm_takes_one_quantisation_or_all(forerun, cache):
    assert forerun("models", "rm", "a/one:f16").stdout == "removed a/one:F16\n"
    assert listed(forerun) == ["a/one:Q8_0", "b/two:Q4_0"]
    assert forerun("models", "rm", "a/one", "b/two").returncode == 0
    assert list(cache.rglob("*.gguf")) == []


@pytest.mark.parametrize("name", ["a/none", "a/one:Q4_0", "a", "a/..", "a/one:..", "", "/"])
def test_rm_of_an_unknown_name_fails_and_goes_on(forerun, name):
    result = forerun("models", "rm", name, "b/two")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"{name} is not in the cache" in result.stderr
    assert listed(forerun) == ["a/one:F16", "a/one:Q8_0"]


@pytest.mark.parametrize("deleted", [False, True])
def test_rm_of_a_folder_deletes_only_its_conversion(forerun, tmp_path, deleted):
    make_checkpoint(folder := tmp_path / "tiny", "llama")
    converted = resolve(folder)
    if deleted:
        shutil.rmtree(folder)
    assert forerun("models", "rm", listed(forerun)[-1]).stdout == f"removed {folder}:Q8_0\n"
    assert not converted.exists()
    assert (folder / "model.safetensors").exists() != deleted
