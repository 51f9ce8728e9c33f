import os
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from forerun.convert import pytorch_files
from forerun.convert.folder import Weights
from forerun.errors import ModelError


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder.path / "model.safetensors").items()}
    (folder.path / "model.safetensors").unlink()
    return tensors


@pytest.mark.parametrize(("shards", "zipped"), [(1, True), (3, True), (2, False)])
def test_bin_files_give_the_bytes_that_safetensors_give(llama, monkeypatch, shards, zipped):
    monkeypatch.setattr(pytorch_files, "_MAPPED_VALUES", 10_000)
    tensors = {name: tensor.bfloat16() for name, tensor in take_tensors(llama).items()}
    save_file(tensors, llama.path / "model.safetensors")
    expected = llama.convert().path.read_bytes()
    take_tensors(llama)
    homes = {name: f"part{at % shards}.bin" if shards > 1 else "pytorch_model.bin" for at, name in enumerate(tensors)}
    for home in set(homes.values()):
        by_columns = {name: torch.nn.Parameter(t.t().contiguous().t()) for name, t in tensors.items()}
        part = {name: tensor for name, tensor in by_columns.items() if homes[name] == home}
        torch.save(part, llama.path / home, _use_new_zipfile_serialization=zipped)
    if shards > 1:
        llama.edit("pytorch_model.bin.index.json", weight_map=homes)
    assert llama.convert().path.read_bytes() == expected


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_holds_code_is_refused_and_not_run(llama, zipped):
    tensors = take_tensors(llama) | {"extra": Payload(llama.path / "ran")}
    torch.save(tensors, llama.path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert "pytorch_model.bin holds code (posix.mkdir)" in llama.refusal()
    assert not (llama.path / "ran").exists()


def test_a_damaged_file_is_named(llama):
    path = llama.path / "pytorch_model.bin"
    torch.save(take_tensors(llama), path)
    path.write_bytes(path.read_bytes()[:5000])
    assert "pytorch_model.bin is damaged or cut short" in llama.refusal()
    torch.save([torch.ones(1)], path)
    assert "does not hold named tensors" in llama.refusal()


def test_without_pytorch_the_message_says_what_to_install(llama, monkeypatch):
    torch.save(take_tensors(llama), llama.path / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install 'forerun[torch]'" in llama.refusal()


@pytest.mark.parametrize(("name", "save"), [("pytorch_model.bin", torch.save), ("model.safetensors", save_file)])
def test_a_type_is_refused_only_when_it_is_used(tmp_path, name, save):
    blocks = torch.arange(250, 256, dtype=torch.uint8).reshape(3, 2)
    save({"mask": torch.ones(2, 2, dtype=torch.bool), "scalar": torch.tensor(1.0), "blocks": blocks}, tmp_path / name)
    weights = Weights(tmp_path)
    assert weights.shapes == {"mask": (2, 2), "scalar": (), "blocks": (3, 2)}
    np.testing.assert_array_equal(weights.read("blocks", 1, 3), np.float32([[252, 253], [254, 255]]), strict=True)
    with pytest.raises(ModelError, match="blocks has type U8"):
        weights.check("blocks")
    with pytest.raises(ModelError, match="mask has type"):
        weights.read("mask", 0, 1)
