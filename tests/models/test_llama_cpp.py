"""llama.cpp runs our files, and we run those of its converter."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from forerun import LLM
from forerun.convert import convert
from tests.checkpoints import FAMILIES, REMOTE_CODE, TEXT, make_checkpoint
from tests.families import Family

EVERY_FAMILY = FAMILIES | dict.fromkeys(REMOTE_CODE, Family("llama"))
IN_THE_TOOLS = [name for name, family in EVERY_FAMILY.items() if not family.newer or os.environ.get("LLAMA_CPP_NEWER")]

# Its converter knows tokenizers by their fingerprints, and reads some settings under the names that real configs have.
THEIR_CONVERTER = """
import json, sys
from pathlib import Path
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion, gguf
conversion.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
for folder in map(Path, sys.argv[2:]):
    config = json.loads((folder / "config.json").read_text())
    name = config["architectures"][0].replace("Mpt", "MPT")
    config |= json.loads((folder / "further.json").read_text())
    class Model(conversion.get_model_class(name)):
        model_arch = conversion.get_model_class(name).model_arch
        no_mtp = True
        set_vocab = lambda self: self._set_vocab_gpt2()
        def modify_tensors(self, data, name, layer):  # Baichuan's calls itself without end for all but its one tensor
            skips = "Baichuan" in config["architectures"][0] and "W_pack" not in name
            return (conversion.ModelBase if skips else Model.__base__).modify_tensors(self, data, name, layer)
    Model(folder, gguf.LlamaFileType.ALL_F32, folder / "theirs.gguf", hparams=config).write()
"""


def last_logits(path):
    llm = LLM(path, n_ctx=512, cache_type_k="f32", cache_type_v="f32")
    return llm.logits(llm.tokenize(TEXT * 2))[-1]


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    selected = (item.callspec.params["family"] for item in request.session.items if item.path == request.path)
    folders = {family: tmp_path_factory.mktemp("checkpoint") for family in dict.fromkeys(selected)}
    for family, folder in folders.items():
        make_checkpoint(folder, family, **EVERY_FAMILY[family].for_llama_cpp)
        (folder / "further.json").write_text(json.dumps(EVERY_FAMILY[family].for_converter))
        convert(folder, folder / "ours.gguf", "F32")
    return folders


@pytest.fixture(scope="module")
def converted_by_llama_cpp(llama_cpp_source, folders):
    subprocess.run([sys.executable, "-c", THEIR_CONVERTER, llama_cpp_source, *folders.values()], check=True)
    return folders


@pytest.mark.parametrize("family", IN_THE_TOOLS)
def test_llama_cpp_gets_our_logits_from_our_file(llama_cpp, folders, family):
    path = folders[family] / "ours.gguf"
    options = "-c 512 -t 1 -ctk f32 -ctv f32 -fa off --no-warmup --save-logits --logits-output-dir"
    llama_cpp("debug", "-m", path, "-p", TEXT * 2, *options.split(), path.parent)
    theirs = np.fromfile(path.with_name("llamacpp-ours.bin"), np.float32)
    tolerance = 3e-3 if EVERY_FAMILY[family].gelu else 1e-4
    np.testing.assert_allclose(last_logits(path), theirs, atol=tolerance * np.abs(theirs).max(), rtol=0)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_file_of_its_converter_gives_what_ours_does(converted_by_llama_cpp, family, caplog):
    ours, theirs = (last_logits(converted_by_llama_cpp[family] / name) for name in ("ours.gguf", "theirs.gguf"))
    np.testing.assert_allclose(theirs, ours, atol=1e-5 * np.abs(ours).max(), rtol=0)
    assert "skipped" not in caplog.text
