import errno
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from forerun.formats.gguf import GGUFFile


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    """A checkpoint named tiny. The working folder is another one, and empty."""
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    return shutil.copytree(tiny().parent, tmp_path / "tiny", ignore=shutil.ignore_patterns("*.gguf"))


def written():
    return sorted(os.listdir())  # noqa: PTH208


def contents(path):
    return {name: (tensor.type, tensor.data.tobytes()) for name, tensor in GGUFFile(path).tensors.items()}


def test_auto_follows_the_weights_and_names_the_file(forerun, folder):
    assert forerun("convert", folder).stdout == "tiny-F16.gguf\n"
    path = folder / "model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(path).items()}, path)
    forerun("convert", folder, "--model-name", "My model")
    file = GGUFFile("My-model-BF16.gguf")
    assert (file.metadata["general.name"], file.tensors["output.weight"].type.name) == ("My model", "BF16")


@pytest.mark.parametrize(
    ("options", "count"),
    [("--split-max-tensors 8", 3), ("--split-max-tensors 11 --no-tensor-first-split", 3), ("--split-max-size 80K", 2)],
)
def test_shards_hold_the_tensors_of_the_whole_file(forerun, llama_cpp, tiny, folder, options, count):
    arguments = "convert", folder, "--outfile", "m-{ftype}.gguf", "--outtype", "q8_0", *options.split()
    assert f"shard {count} of {count}" in forerun(*arguments, "--dry-run").stdout
    assert written() == []
    names = forerun(*arguments).stdout.split()
    assert names == written() == [f"m-q8_0-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]
    llama_cpp("gguf-split", "--merge", names[0], "merged.gguf")
    assert contents(names[0]) == contents("merged.gguf") == contents(tiny())


def test_a_vocabulary_needs_no_weights(forerun, tiny, folder):
    (folder / "model.safetensors").unlink()
    forerun("convert", folder, "--vocab-only")
    assert contents("tiny-vocab.gguf") == {}
    ids = [forerun("tokenize", "-m", model, "-p", "Hello there").stdout for model in ("tiny-vocab.gguf", tiny())]
    assert ids[0] == ids[1] != ""


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_the_input_is_never_overwritten(forerun, folder, name):
    before = (folder / name).read_bytes()
    assert "is part of the input" in forerun("convert", folder, "--outfile", folder / name, "--vocab-only").stderr
    assert (folder / name).read_bytes() == before


def test_a_full_disk_leaves_no_file(forerun, folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "cannot write tiny-F16.gguf: No space left" in forerun("convert", folder).stderr
    assert written() == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("../absent", "../absent does not exist"),
        ("../tiny:q8_0", "use --outtype Q8_0"),
        ("../tiny/model.safetensors", "name its folder"),
        ("../tiny --outtype q9", "cannot make the type 'q9'"),
        ("../tiny --outfile absent/m.gguf", "there is no folder absent"),
        ("../tiny --split-max-size 1T", "a number with K, M or G"),
        ("../tiny --eps 1e-5", "--eps is only for GGML"),
        ("../tiny --eps nan", "a small positive number"),
    ],
)
def test_a_mistake_is_one_line(forerun, folder, arguments, cause):
    result = forerun("convert", *arguments.split())
    assert (bool(result.returncode), result.stderr.count("\n"), written()) == (True, 1, [])
    assert cause in result.stderr
