"""Evaluates inputs for their hidden states, many to a step, in turns with the engine's own steps.

No page is held between two turns, so generations never go short for it.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from forerun.cache.scope import Scope
from forerun.cache.sequence import Sequence
from forerun.engine.engine import Engine
from forerun.engine.scheduler import PROMPT_ROWS_BESIDE_STREAMS
from forerun.errors import CacheFullError
from forerun.graph.batch import Batch
from forerun.graph.ops import Floats
from forerun.graph.prompt import Prompt


@dataclass(eq=False)
class Reading:
    """One input."""

    tokens: list[int]
    wanted: range  # the indices whose rows are the result
    second: int | None = None  # where the second text of a pair starts
    done: int = 0
    rows: list[Floats] = field(default_factory=list)


class Reader:
    def __init__(self, engine: Engine, scope: Scope, *, whole: bool, hidden: bool) -> None:
        """`whole` is for an encoder, whose tokens all see each other. Without `hidden`, rows are those of its head."""
        self._engine, self._runner, self._cache = engine, engine.runner, engine.runner.cache
        self._scope, self._whole, self._hidden = scope, whole, hidden

    def read(self, readings: Iterable[Reading]) -> Iterator[Floats | None]:
        """Yields each input's rows in order, and None after each turn. The work goes only as far as it is asked for."""
        queue, coming = deque[Reading](), iter(readings)
        while True:
            queue += islice(coming, self._runner.step_rows - len(queue))
            if not queue:
                return
            with self._engine.lock.alone():
                self._engine.sweep()
                self._take_turn(queue)
            while queue and queue[0].done == len(queue[0].tokens):
                rows, queue[0].rows = queue[0].rows, []
                queue.popleft()
                yield np.concatenate(rows)
            yield None

    def _take_turn(self, queue: deque[Reading]) -> None:
        room = (
            min(self._runner.step_rows, PROMPT_ROWS_BESIDE_STREAMS) if self._engine.is_busy else self._runner.step_rows
        )
        shares: dict[Reading, tuple[Sequence, int]] = {}
        try:
            for reading in queue:
                if room <= 0 or (self._whole and shares and len(reading.tokens) > room):
                    break
                shares[reading] = sequence, end = self._share(reading, room)
                room -= end - len(sequence)
        except CacheFullError:
            if not shares and not self._engine.is_busy:
                raise
        if not shares:
            self._engine.step()  # the pool is full of generations, whose callers may all be waiting for this thread
            return
        try:
            self._evaluate(shares)
        finally:
            for sequence, _ in shares.values():
                self._cache.release(sequence)

    def _share(self, reading: Reading, room: int) -> tuple[Sequence, int]:
        """A sequence with pages up to where this turn takes the input."""
        tokens = reading.tokens
        known = [] if self._whole else tokens[: max(reading.done, reading.wanted.start)]
        sequence = self._cache.start(Prompt(known), self._scope)
        end = len(tokens) if self._whole else min(max(len(sequence), reading.done) + room, len(tokens))
        try:
            self._cache.reserve({sequence: end})
        except CacheFullError:
            self._cache.release(sequence)
            raise
        return sequence, end

    def _evaluate(self, shares: dict[Reading, tuple[Sequence, int]]) -> None:
        batch = Batch(self._runner.limits, sum(end for _, end in shares.values()))
        for reading, (sequence, end) in shares.items():
            if self._whole:
                batch.add_whole(sequence, reading.tokens, reading.wanted, _places(reading))
            else:  # what is wanted of a decoder reaches the end of its input
                wanted = max(end - max(reading.done, reading.wanted.start), 0)
                batch.add(sequence, reading.tokens[len(sequence) : end], wanted)
        rows = self._runner.decode(batch, hidden=self._hidden)
        for reading, (sequence, end) in shares.items():
            reading.rows.append(rows[sequence])
            if end < len(reading.tokens):  # the next turn goes on from the prefix index
                self._cache.commit(sequence, len(sequence.pending))
                self._cache.publish(sequence, finished=True)
            elif reading.done:  # a corpus would otherwise fill the pool
                self._cache.forget(Prompt(reading.tokens), self._scope)
            reading.done = end


def _places(reading: Reading) -> np.ndarray:
    """The second part of a position says which text of a pair the token is in."""
    places = np.zeros((len(reading.tokens), 3), np.int32)
    places[:, 0] = np.arange(len(places))
    places[reading.second or len(places) :, 1] = 1
    return places
