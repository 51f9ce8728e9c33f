"""Published models start by name, and agree with transformers and llama.cpp."""

import json
import shutil

import pytest
import torch
import transformers
from torch.nn.utils import parametrize

from forerun import LLM

MODELS = [
    "EleutherAI/pythia-160m",
    "ibm-granite/granite-4.0-350m",
    pytest.param("allenai/OLMo-2-0425-1B-Instruct", marks=pytest.mark.large),
    pytest.param("HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.large),
]
PROMPT = "The history of the steam engine begins"
NEAR_TIE = 0.1  # between two logits. Pythia has large keys, whose rounding to 16 bits moves them by a few hundredths.


class Widened(torch.nn.Module):
    def forward(self, weight):
        return weight.float()


def in_float32(folder):
    """Each weight stays at its stored size until its layer runs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    for module in list(model.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, Widened(), unsafe=True)
    return model


@pytest.fixture(scope="module", params=MODELS)
def published(request, download, tmp_path_factory):
    """Our name for a model, and its checkpoint's folder."""
    folder, cache = download(request.param), tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORERUN_CACHE", str(cache))
        yield f"{request.param}:F16", folder
    shutil.rmtree(cache)


def test_each_greedy_token_is_that_of_transformers_or_nearly_ties_with_it(published, record_property):
    name, folder = published
    with LLM(name, n_ctx=256) as llm:
        prompt = llm.tokenize(PROMPT, add_special=True)
        tokens = llm.generate(PROMPT, temperature=0, max_tokens=64).tokens
    assert prompt == transformers.AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids
    assert len(tokens) == 64
    with torch.no_grad():
        logits = in_float32(folder)(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, -64:]
    gaps = logits.max(dim=1).values - logits[range(64), tokens]
    record_property("gaps", {at: gap for at, gap in enumerate(gaps.tolist()) if gap})
    assert gaps.max() < NEAR_TIE


def test_perplexity_is_within_a_percent_of_llama_cpp(published, forerun, llama_cpp, shared_data, record_property):
    name, _ = published
    text = (shared_data / "wikitext-2" / "test.txt").read_text()[:20000]
    arguments = "-p", text, "-c", 512, "--chunks", 2
    ours = json.loads(forerun("perplexity", "-m", name, *arguments, "--json").stdout)["perplexity"]
    [cached] = json.loads(forerun("models", "list", "--json").stdout)
    report = llama_cpp("perplexity", "-m", cached["path"], *arguments, "--no-warmup").stderr
    theirs = float(report.split("PPL = ")[1].split()[0])
    record_property("perplexities", (ours, theirs))
    assert ours == pytest.approx(theirs, rel=0.01)
