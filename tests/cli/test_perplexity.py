import json
import re

import pytest


@pytest.mark.parametrize("recipe", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_perplexity_is_within_a_percent_of_llama_cpp(forerun, llama_cpp, smollm, shared_data, tmp_path, recipe):
    llama_cpp("quantize", "--allow-requantize", smollm, tmp_path / "model.gguf", recipe)
    arguments = "-m", tmp_path / "model.gguf", "-f", shared_data / "wikitext-2" / "test.txt", "-c", 256, "--chunks", 6
    arguments += "-t", 1
    theirs = llama_cpp("perplexity", *arguments)
    ours, expected = (
        [float(number) for number in re.search(r"Final estimate: PPL = (\S+) \+/- (\S+)", text).groups()]
        for text in (forerun("perplexity", *arguments).stdout, theirs.stdout + theirs.stderr)
    )
    assert ours == pytest.approx(expected, rel=0.01)


def test_json_counts_the_second_half_of_each_chunk(forerun, tiny):
    result = json.loads(forerun("perplexity", "-m", tiny(), "-p", "~" * 1900, "-c", 600, "--json").stdout)
    assert (result["chunks"], result["scored"]) == (3, 3 * 299)


def test_a_short_text_is_refused_with_both_sizes(forerun, tiny):
    result = forerun("perplexity", "-m", tiny(), "-p", "~~~")
    assert result.returncode == 1
    assert "has 3 tokens, but a context of 512 needs at least 1024" in result.stderr
