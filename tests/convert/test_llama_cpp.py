"""llama.cpp runs the converted files, and computes what transformers does."""

import pytest
import torch
from tokenizers import Tokenizer

from tests.checkpoints import TEXT, make_checkpoint

SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
        ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
        ("qwen3", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_llama_cpp_finds_the_perplexity_that_transformers_does(empty, llama_cpp, family, overrides):
    model = make_checkpoint(empty.path, family, **overrides)
    empty.convert()
    (text := empty.path / "text.txt").write_text(TEXT * 8)
    options = "-c 256 -b 256 --chunks 1 -t 1 -ctk f32 -ctv f32 -fa off --no-warmup"
    run = llama_cpp("perplexity", "-m", empty.outfile, "-f", text, *options.split())
    reported = float(run.stderr.partition("PPL = ")[2].split()[0])

    ids = torch.tensor(Tokenizer.from_file(str(empty.path / "tokenizer.json")).encode(TEXT * 8).ids[:256])
    with torch.no_grad():  # llama.cpp scores the second half of the chunk
        loss = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, 128:-1], ids[129:])
    assert reported == pytest.approx(loss.exp().item(), rel=1e-3)
