"""Gemma 4 and Mistral start by name with their projectors, and see."""

import pytest

from forerun import LLM
from tests.vision_checkpoints import asking, make_sighted, picture


@pytest.mark.parametrize("family", ["gemma4-small", "gemma4-unified", "mistral3"])
def test_a_repository_or_a_folder_brings_its_projector(hub, sighted, family, tmp_path, sampled):
    make_sighted(checkpoint := tmp_path / "checkpoint", family)
    hub.repositories["org/checkpoint"] = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    hub.repositories["org/ready"] = {f"{path.stem}-Q8_0.gguf": path.read_bytes() for path in sighted(family).iterdir()}
    for name in sighted(family), "org/ready", f"{checkpoint}:Q8_0", "org/checkpoint:Q8_0":
        llm = LLM(name)
        for seed in 0, 1:
            llm.chat(asking(picture(50, 30, seed), "What?"), max_tokens=1)
    assert sampled[0] != sampled[1]
    assert sampled == 4 * sampled[:2]
