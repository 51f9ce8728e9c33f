"""The token list with media in it, against a naive list of items that stores every position."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import InputError
from forerun.cache.prefixes import PrefixIndex
from forerun.cache.scope import EVERYONE
from forerun.cache.sequence import Sequence
from forerun.graph.batch import Batch, Limits
from forerun.graph.chunks import Chunk, content_id
from forerun.graph.prompt import Prompt

# An item is a token, or an image as (rows, columns, whether it has a grid). Few values make common prefixes likely.
ITEMS = st.lists(st.integers(0, 1) | st.tuples(st.integers(1, 3), st.integers(1, 3), st.booleans()), max_size=8)


def entries(items):
    def of(item):
        if isinstance(item, int):
            return item
        return Chunk(content_id(repr(item).encode()), item[0] * item[1], columns=item[1] * item[2])

    return Prompt(map(of, items))


def places(items):
    """Of each cell, and then of the next token."""
    found = []
    for item in [*items, 0]:
        start = max(map(max, found), default=-1) + 1
        rows, columns, grid = (1, 1, False) if isinstance(item, int) else item
        cells = [(row, column) for row in range(rows) for column in range(columns)]
        found += [(start, start + r, start + c) if grid else (start + r * columns + c,) * 3 for r, c in cells]
    return found


@given(st.lists(ITEMS | st.integers(0, 40), max_size=12))
def test_appends_and_cuts(steps):
    sequence, items = Sequence(), []
    for step in steps:
        ends = [len(entries(items[:count])) for count in range(len(items) + 1)]
        if isinstance(step, list):
            sequence.tokens += entries(step)
            items += step
        elif step in ends:
            sequence.cut(step)
            del items[ends.index(step) :]
        else:
            with pytest.raises(InputError, match="cannot cut"):
                sequence.cut(step)
        assert sequence.tokens == entries(items)
        assert (sequence.next_position,) * 3 == places(items)[-1]
        assert len(sequence.tokens.chunks) == sum(not isinstance(item, int) for item in items)


@given(ITEMS, ITEMS, ITEMS, st.integers(0, 9))
def test_a_common_prefix_has_only_whole_chunks(shared, first, second, lost):
    first, second = shared + first, shared + second
    shortened = entries(second)[: max(len(entries(second)) - lost, 0)]  # as the last of a list's pages may be
    counts = [count for count in range(len(first) + 1) if first[:count] == second[:count]]
    expected = max(length for count in counts if (length := len(entries(first[:count]))) <= len(shortened))
    assert entries(first).common_prefix(shortened) == shortened.common_prefix(entries(first)) == expected
    index = PrefixIndex()  # whose pages hold 64 cells
    for page, start in enumerate(range(0, len(shortened), 64)):
        index.add(page - 1 if page else EVERYONE, tuple(shortened[start : start + 64]), page)
    assert index.match(entries(first), EVERYONE)[1] == expected


@given(ITEMS, st.integers(1, 5), st.booleans())
def test_a_batch_places_each_cell_however_it_is_cut(items, rows, commits):
    sequence, batch, found = Sequence(), Batch(Limits(2, 1, 99), 99), []
    for item in [*items, 0]:
        cells = entries([item])
        for start in range(0, len(cells), rows):
            if isinstance(item, int):
                batch.add(sequence, cells)
            else:
                batch.add_cells(
                    sequence,
                    cells.chunks[0],
                    range(len(cells))[start : start + rows],
                    np.zeros((len(cells), 1), np.float32),
                )
            span = list(batch)[-1]
            plain = [(index - span.lag,) * 3 for index in range(span.start, span.end)]
            found += plain if span.places is None else map(tuple, span.places.tolist())
            if commits:
                sequence.tokens += span.entries
                batch.clear()
    assert found == places(items)


@given(ITEMS, st.integers(0, 40))
def test_slices_join_to_the_prompt_that_they_came_from(items, cut):
    whole = entries(items)
    joined = whole[:cut] + whole[cut:]
    assert (joined.ids, joined.chunks) == (whole.ids, whole.chunks)
    assert whole[:cut].text() + whole[cut:].text() == [item for item in items if isinstance(item, int)]


def test_the_ids_of_a_chunk_do_not_pass_for_it():
    with pytest.raises(ValueError, match="join prompts"):
        Prompt([1, *entries([(2, 2, True)])])


def test_a_list_that_is_cut_within_a_chunk_is_refused():
    whole = entries([0, (2, 2, True), 1])
    assert Limits(2, 1, 99).prompt(whole) == whole
    for cut in whole[:3], whole[2:], whole[:2] + whole[3:]:
        with pytest.raises(InputError, match="within an image"):
            Limits(2, 1, 99).prompt(cut)
