"""Who owns which slot of recurrent state. The bytes are the backend's.

A state is a function of the tokens alone, so a checkpoint is a state kept under the tokens that led to it. Sequences
and checkpoints may share one. A sequence that is about to advance a shared state gets a copy.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.backends.resources import locked
from forerun.cache.pool import Pool
from forerun.cache.scope import Scope
from forerun.cache.sequence import Sequence
from forerun.errors import CacheFullError
from forerun.graph.prompt import EMBEDDED, Prompt
from forerun.graph.state import State


class States:
    """With no slots, as for a model without recurrent layers, every method does nothing and any prefix can resume."""

    def __init__(self, pool: Pool, copy: Callable[[int, int], None]) -> None:
        self.pool, self._copy = pool, copy
        self._holders: Counter[State] = Counter()
        self._checkpoints: dict[State, tuple[Scope, NDArray[np.int64]]] = {}  # least recently used first

    def __bool__(self) -> bool:
        return bool(self.pool.count)

    def resumable(self, tokens: Prompt, scope: Scope) -> tuple[int, State | None]:
        """The most of `tokens` that a checkpoint can go on from, and that checkpoint."""
        if not self:
            return len(tokens), None
        return max(self.along(tokens, scope), key=lambda found: (found[0], -found[1].firm), default=(0, None))

    def along(self, tokens: Prompt, scope: Scope) -> list[tuple[int, State]]:
        """Each checkpoint that can go on from a prefix of `tokens`, with the longest such prefix."""
        wanted, found = np.array(tokens.ids, np.int64), list[tuple[int, State]]()
        for state, (within, seen) in self._checkpoints.items():
            length = min(len(seen), len(wanted)) if within == scope else 0
            different = np.flatnonzero(seen[:length] != wanted[:length])
            length = tokens.boundary(int(different[0]) if different.size else length)
            if length and state.reaches(length):
                found.append((length, state))
        return found

    @locked
    def assign(self, sequence: Sequence, state: State | None) -> None:
        """Lets go of the sequence's state, and gives it a share in another."""
        if state:
            self._holders[state] += 1
            if state in self._checkpoints:
                self._checkpoints[state] = self._checkpoints.pop(state)
        if sequence.state:
            self._drop(sequence.state)
        sequence.state = state

    @locked
    def reserve(self, sequence: Sequence, make_room: Callable[[], None]) -> None:
        """Gives the sequence a state that it may advance: its own, or the nearest before its end.

        `make_room` finds the memory for one more slot.
        """
        if not self:
            return
        length, nearest = len(sequence), sequence.state
        if not nearest or nearest.firm > length:
            length, nearest = self.resumable(sequence.tokens, sequence.scope)
            self.assign(sequence, nearest)
        try:
            own = self._unshared(nearest, make_room)
        except CacheFullError:
            if length < len(sequence):  # the rest of its log is of other tokens
                self.assign(sequence, None)
            raise
        own.end = min(own.end, length)
        self.assign(sequence, own)

    @locked
    def checkpoint(self, sequence: Sequence, *, briefly: bool = False) -> None:
        """Keeps the sequence's present state for others. One kept `briefly` lasts until the sequence's next such."""
        state = sequence.state
        if not state or not state.reaches(len(sequence)) or EMBEDDED in sequence.tokens.ids:
            return
        if briefly and sequence.fallback and sequence.fallback is not state:
            self._forget(sequence.fallback)
        length, known = self.resumable(sequence.tokens, sequence.scope)
        if known and length == len(sequence) and known.firm <= state.firm:
            self._checkpoints[known] = self._checkpoints.pop(known)
        elif sequence.tokens:
            self._holders[state] += state not in self._checkpoints
            self._checkpoints[state] = sequence.scope, np.array(sequence.tokens.ids, np.int64)
            sequence.fallback = state if briefly else sequence.fallback

    def evict(self) -> bool:
        """Forgets the checkpoint that was used longest ago, if there is one."""
        if not self._checkpoints:
            return False
        self._forget(next(iter(self._checkpoints)))
        return True

    def audit(self, sequences: set[Sequence]) -> None:
        held = Counter([*(sequence.state for sequence in sequences if sequence.state), *self._checkpoints])
        if held != self._holders:
            raise AssertionError("the cache has lost count of its states")
        self.pool.audit([state.slot for state in held])

    def _unshared(self, state: State | None, make_room: Callable[[], None]) -> State:
        """The state itself if it has, or by forgetting checkpoints gets, one holder. Otherwise a copy, or a new one."""
        while not state or self._holders[state] > 1:
            if self.pool.available:
                make_room()
                own = replace(state or State(0), slot=self.pool.take())
                if state:
                    self._copy(state.slot, own.slot)
                return own
            if not self.evict():
                advice = "release a sequence or raise the cache's cap"
                raise CacheFullError(f"all {self.pool.count} recurrent states are in use: {advice}")
        return state

    def _forget(self, state: State) -> None:
        if self._checkpoints.pop(state, None) is not None:
            self._drop(state)

    def _drop(self, state: State) -> None:
        self._holders[state] -= 1
        if not self._holders[state]:
            del self._holders[state]
            self.pool.give(state.slot)
