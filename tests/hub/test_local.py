import json
import subprocess
import sys
from pathlib import Path

import pytest

from forerun.errors import ModelError
from forerun.formats.gguf import GGUFFile
from forerun.hub import resolve
from forerun.hub.cache import cached_models


@pytest.fixture
def folder(tmp_path, checkpoint_files):
    (path := tmp_path / "org" / "tiny").mkdir(parents=True)
    for name, contents in checkpoint_files.items():
        (path / name).write_bytes(contents)
    return path


def test_a_file_is_returned_as_it_is(tmp_path, cache):
    (path := tmp_path / "model.bin").touch()
    assert resolve(path) == resolve(str(path)) == path
    assert not cache.exists()


def test_files_and_cached_models_import_nothing_heavy(folder, hub, ready):
    hub.repositories["org/repo"] = ready("m.gguf")
    names = [str(resolve("org/repo")), "org/repo", str(folder)]
    resolve(folder)
    script = "import sys, forerun.hub; [*map(forerun.hub.resolve, sys.argv[1:])]; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script, *names], capture_output=True, text=True, check=True).stdout
    assert not {"huggingface_hub", "filelock", "safetensors", "rich", "forerun.convert"} & set(imported.split())


@pytest.mark.parametrize(
    "name",
    [
        "models/foo.gguf",
        "models/foo.GGUF",
        "foo",
        "./a/b",
        "a/b/c",
        "../b",
        "a/..",
        "a/b:../c",
        "a/b:..",
        "a/b:",
        "~x/y",
    ],
)
def test_a_name_that_is_no_repository_stays_off_the_network_and_out_of_the_cache(hub, cache, name):
    with pytest.raises(ModelError) as caught:
        resolve(name)
    assert str(caught.value).partition(", and short names")[0] == f"{name} does not exist"
    assert hub.requests == []
    assert not cache.exists()


def test_an_empty_name_is_not_the_working_folder():
    with pytest.raises(ModelError, match="name is empty"):
        resolve("")


def test_a_folder_is_converted_once_and_wins_over_a_repository(folder, hub):
    path = resolve(folder)
    written = path.stat().st_mtime_ns
    (folder / "notes.txt").touch()
    assert resolve("org/tiny") == path
    assert path.stat().st_mtime_ns == written
    assert GGUFFile(path).tensors["token_embd.weight"].type.name == "Q8_0"
    assert hub.requests == []


def test_a_folder_takes_a_quantisation(folder):
    assert GGUFFile(resolve(f"{folder}:bf16")).tensors["token_embd.weight"].type.name == "BF16"


def test_a_changed_folder_is_converted_again_in_place_of_the_old_file(folder):
    old = resolve(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 99}))
    new = resolve(folder)
    assert GGUFFile(new).metadata["llama.context_length"] == 99
    assert not old.exists()
    assert [(model.name, model.path) for model in cached_models()] == [(f"{folder}:Q8_0", new)]


def test_a_folder_of_gguf_files_is_used_in_place(tmp_path):
    for name in ("m-Q8_0.gguf", "m-F16.gguf"):
        (tmp_path / name).touch()
    assert (resolve("."), resolve(".:F16")) == (Path("m-Q8_0.gguf"), Path("m-F16.gguf"))


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ModelError) as caught:
        resolve(tmp_path)
    assert str(caught.value) == f"{tmp_path}: the checkpoint has no config.json"
