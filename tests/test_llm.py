import asyncio
import subprocess
import sys

import numpy as np
import pytest

from forerun import LLM, ContextOverflowError, InputError

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm(smollm):
    with LLM(smollm, n_ctx=256) as llm:
        yield llm


def test_a_real_model_answers(llm):
    out = llm.chat(QUESTION, temperature=0, max_tokens=100)
    assert "Paris" in out.text
    assert (out.finish_reason, out.timings.predicted_n) == ("stop", len(out.tokens))
    assert llm.detokenize(out.tokens) == out.text


def test_the_next_turn_evaluates_only_new_text(llm):
    first = llm.chat(QUESTION, temperature=0)
    turns = [*QUESTION, {"role": "assistant", "content": first.text}, {"role": "user", "content": "And of Spain?"}]
    known = first.timings.cache_n + first.timings.prompt_n + len(first.tokens) - 1
    assert llm.chat(turns, max_tokens=1).timings.cache_n == known


def test_streams_give_the_same_text(llm):
    async def gather():
        return [piece async for piece in llm.astream(QUESTION, seed=5, max_tokens=20)]

    pieces = list(llm.stream(QUESTION, seed=5, max_tokens=20))
    assert len(pieces) > 3
    assert "".join(pieces) == "".join(asyncio.run(gather())) == llm.chat(QUESTION, seed=5, max_tokens=20).text


def test_seeds_differ_and_repeat(llm):
    texts = [llm.generate("Once upon", seed=seed, max_tokens=24).text for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_a_stop_string_ends_the_text_and_is_left_out(llm):
    out = llm.generate("1, 2, 3, 4,", temperature=0, stop=" 7,", max_tokens=50)
    assert (out.text, out.finish_reason) == (" 5, 6,", "stop")


def test_greedy_tokens_are_the_largest_logits(llm):
    prompt = llm.tokenize("Once upon")
    tokens = llm.generate(np.array(prompt), temperature=0, max_tokens=12).tokens
    assert llm.logits(prompt + tokens)[len(prompt) - 1 : -1].argmax(axis=1).tolist() == tokens


@pytest.mark.parametrize(("prompt", "max_tokens", "count"), [(1, 0, 0), (1, 1, 1), (250, None, 6), (255, 9, 1)])
def test_generation_ends_at_the_budget_or_the_context(tiny, prompt, max_tokens, count):
    out = LLM(tiny(), n_ctx=256).generate([9] * prompt, max_tokens=max_tokens, ignore_eos=True)
    assert (len(out.tokens), out.finish_reason) == (count, "length")


def test_a_prompt_that_is_too_long_gives_both_sizes(llm):
    with pytest.raises(ContextOverflowError, match=r"300 tokens.* 256"):
        llm.generate([9] * 300)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "at least one token"),
        (None, {}, "at least one token"),
        ([10**6], {}, "outside the vocabulary"),
        ("a", {"max_tokens": -5}, "max_tokens"),
        ("a", {"stop": [1]}, "stop"),
        ("a", {"temp": 0}, "unknown option 'temp'"),
    ],
)
def test_bad_requests_are_named(llm, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        llm.generate(prompt, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threads": 0}, "threads"),
        ({"threads": 5000}, "threads"),
        ({"n_ctx": -1}, "n_ctx"),
        ({"n_ctx": 10**9}, "does not fit"),
        ({"n_ctx": 10**5, "cache_ram": 1}, "does not fit"),
        ({"cache_type_k": "q4_0"}, "unknown cache type 'q4_0'"),
        ({"draft": "fast"}, "draft must be"),
    ],
)
def test_bad_settings_are_named(tiny, options, cause):
    with pytest.raises(InputError, match=cause):
        LLM(tiny(), **options)


def test_a_closed_model_says_so(tiny):
    with LLM(tiny()) as llm:
        pass
    with pytest.raises(InputError, match="closed"):
        llm.generate("a")


def test_running_needs_no_pytorch(tiny):
    program = f"import sys, forerun; forerun.LLM({str(tiny())!r}).generate('a', max_tokens=2); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "huggingface_hub"} & set(modules)
