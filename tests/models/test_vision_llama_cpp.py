"""llama.cpp reads our projectors, and we read those of its converter."""

import base64
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.servers import serving
from forerun import LLM
from tests.vision_checkpoints import asking, convert_both, make_sighted, picture, saved

IMAGE = picture(3, 3).resize((64, 48))  # needs no scaling, which the two do differently
FLAGS = "-t 1 -ctk f32 -ctv f32 -fa off --no-warmup"
THEIR_CONVERTER = """
import json, sys
from pathlib import Path
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion, gguf
for folder in map(Path, sys.argv[2:]):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    conversion.get_model_class(name, mmproj=True)(folder, gguf.LlamaFileType.ALL_F32, folder / "theirs.gguf").write()
"""


def converted(folder, family):
    make_sighted(folder, family)
    convert_both(folder, "F32")
    return folder


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("family", ["qwen2vl", "qwen3vl"])  # for the others, build 9222 departs from transformers
def test_llama_cpp_sees_what_we_do_through_our_file(tmp_path, family, monkeypatch, sampled):
    model, projector = converted(tmp_path, family) / "model.gguf", tmp_path / "mmproj.gguf"
    template, text = "{{ messages[0].content }}", "Once upon<__media__>a time"
    LLM(model, mmproj=projector, chat_template=template).chat(asking("Once upon", IMAGE, "a time"), max_tokens=1)
    ours = np.frombuffer(sampled[0], np.float32)

    monkeypatch.setenv("LLAMA_MEDIA_MARKER", "<__media__>")
    server = shutil.which("llama-server", path=os.environ.get("LLAMA_CPP_BIN"))
    prompt = {"prompt_string": text, "multimodal_data": [base64.b64encode(saved(IMAGE)).decode()]}
    with serving(server, "-m", model, "--mmproj", projector, "-c", 512, *FLAGS.split()) as (client, _):
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"'}
        theirs = client.post("/completion", json=body).json()["completion_probabilities"][0]["top_logprobs"]
    expected = (ours - np.logaddexp.reduce(ours))[[entry["id"] for entry in theirs]]
    np.testing.assert_allclose([entry["logprob"] for entry in theirs], expected, atol=0.05)


def test_the_projectors_of_its_converter_give_what_ours_do(llama_cpp_source, tmp_path_factory, sampled):
    folders = [converted(tmp_path_factory.mktemp(name), name) for name in ("smolvlm", "qwen2vl", "qwen3vl", "qwen35")]
    subprocess.run([sys.executable, "-c", THEIR_CONVERTER, llama_cpp_source, *folders], check=True)
    for folder in folders:
        for name in "mmproj.gguf", "theirs.gguf":
            LLM(folder / "model.gguf", mmproj=folder / name).chat(asking(IMAGE, "a time"), max_tokens=1)
        np.testing.assert_allclose(*(np.frombuffer(row, np.float32) for row in sampled[-2:]), atol=1e-3)
