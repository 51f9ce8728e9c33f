"""The low-level interface: what it can do, and the mistakes that it refuses."""

import numpy as np
import pytest

from forerun import LLM, CacheFullError, ContextOverflowError, InputError
from forerun.formats.gguf import GGUFFile

TOKENS = list(range(10, 150))


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny(), n_ctx=256)


@pytest.fixture
def context(llm):
    with llm.context() as context:
        yield context


def feed(context, sequence, entries, keep=None):
    batch = context.batch()
    batch.add(sequence, entries, "all")
    logits = context.decode(batch)[sequence]
    context.commit(sequence, len(entries) if keep is None else keep)
    return logits


def test_tokens_that_were_not_committed_leave_no_trace(llm, context):
    sequence = context.sequence()
    feed(context, sequence, TOKENS[:60] + [7] * 30, keep=60)
    assert np.array_equal(feed(context, sequence, TOKENS[60:]), llm.logits(TOKENS)[60:])


def test_forks_and_cuts_continue_like_fresh_sequences(llm, context):
    parent = context.sequence()
    feed(context, parent, TOKENS[:100])
    child = context.fork(parent)
    context.truncate(child, 30)
    assert np.array_equal(feed(context, child, [5, 6]), llm.logits([*TOKENS[:30], 5, 6])[30:])
    context.release(child)
    assert np.array_equal(feed(context, parent, TOKENS[100:]), llm.logits(TOKENS)[100:])


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("way", ["release", "close"])
def test_what_a_released_sequence_committed_is_reused(tiny, family, way):
    llm = LLM(tiny(family))
    with llm.context() as context:
        feed(context, sequence := context.sequence(), TOKENS, keep=130)
        if way == "release":
            context.release(sequence)
            assert len(context.sequence(TOKENS)) == 130
    out = llm.generate(TOKENS, max_tokens=5, seed=1)
    assert (out.timings.cache_n, out.tokens) == (130, LLM(tiny(family)).generate(TOKENS, max_tokens=5, seed=1).tokens)


def test_embedding_rows_stand_for_tokens(llm, context, tiny):
    rows = GGUFFile(tiny()).tensors["token_embd.weight"].to_float()[TOKENS[:5]]
    sequence, batch = context.sequence(), context.batch()
    batch.add(sequence, rows, "none")
    rows[:] = 0  # the batch has its own copy
    batch.add(sequence, TOKENS[5:9], "last")
    batch.request_output(sequence, 2)
    assert np.array_equal(context.decode(batch)[sequence], llm.logits(TOKENS[:9])[[2, 8]])


def test_a_batch_can_be_decoded_in_views_that_outlive_it(llm, context):
    sequence, batch = context.sequence(), context.batch()
    batch.add(sequence, TOKENS, "all")
    views, rows = [batch.view(0, 100), batch.view(100, 40)], []
    batch.clear()
    for view in views:
        rows.append(context.decode(view)[sequence])
        context.commit(sequence, len(view))
    assert np.array_equal(np.concatenate(rows), llm.logits(TOKENS))


@pytest.mark.parametrize(
    ("entries", "output", "cause"),
    [
        ([], "last", "at least one token"),
        (None, "last", "at least one token"),
        ([320], "last", "320 is outside the vocabulary"),
        ([-1], "last", "-1 is outside the vocabulary"),
        ([1.5], "last", "whole numbers"),
        ([[1, 2], [3]], "last", "one length"),
        (np.zeros((2, 63)), "last", "63 wide, not 64"),
        (np.full((1, 64), np.nan), "last", "NaN"),
        ([1], "first", "output must be"),
        ([1] * 8, "last", "holds 1 of 8"),
    ],
)
def test_a_refused_entry_leaves_the_batch_as_it_was(context, entries, output, cause):
    sequence, batch = context.sequence(), context.batch(8)
    batch.add(sequence, [3])
    with pytest.raises(InputError, match=cause):
        batch.add(sequence, entries, output)
    assert len(batch) == 1


def test_the_context_holds_exactly_its_size(context):
    sequence = context.sequence()
    assert len(feed(context, sequence, [3] * 256)) == 256
    with pytest.raises(ContextOverflowError, match="257 tokens"):
        context.batch().add(sequence, [3])


def test_stale_batches_and_sequences_are_refused(llm, context):
    sequence, batch = context.sequence(), context.batch()
    with pytest.raises(InputError, match="empty"):
        context.decode(batch)
    batch.add(sequence, [1, 2])
    with pytest.raises(InputError, match="not within"):
        batch.view(1, 2)
    context.decode(batch)
    with pytest.raises(InputError, match="cannot commit 3"):
        context.commit(sequence, 3)
    context.commit(sequence, 2)
    with pytest.raises(InputError, match="clear the batch"):
        context.decode(batch)
    with llm.context() as other, pytest.raises(InputError, match="another context"):
        other.fork(sequence)
    context.release(sequence)
    with pytest.raises(InputError, match="released"):
        context.release(sequence)


def test_a_full_pool_changes_nothing(tiny):
    llm = LLM(tiny(num_hidden_layers=32), cache_ram=1)  # four pages
    with llm.context() as context:
        first, second = context.sequence(), context.sequence()
        feed(context, first, TOKENS)
        with pytest.raises(CacheFullError):
            feed(context, second, TOKENS)
        with pytest.raises(CacheFullError):
            llm.generate(TOKENS)
        context.release(first)
        logits = feed(context, second, TOKENS)
    assert np.array_equal(logits, llm.logits(TOKENS))
