"""How much to draft: the number of rows that gives the most expected tokens per second."""

import heapq
import math
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence

_KNOTS = [1, 2, 4, 8, 16, 32, 128, 8192]
_REMEASURE_AFTER = 64  # steps without a plain one, after which the cost of a plain one is in doubt


class StepCosts:
    """The time of a step by its number of rows, learned from the steps themselves.

    It is a scale, which follows the depth and the machine's load quickly, times a shape, which changes slowly. The
    shape starts out optimistic, so that longer steps get tried.
    """

    def __init__(self) -> None:
        self._scale = 0.0
        self._shape = [max(1 + 0.04 * (rows - 1), rows / 8) for rows in _KNOTS]
        self._evidence = [0.0] * len(_KNOTS)

    def seconds(self, rows: int) -> float:
        """0 until a step has been recorded."""
        at, share = self._place(rows)
        return self._scale * (self._shape[at] * (1 - share) + self._shape[at + 1] * share)

    def record(self, rows: int, seconds: float) -> None:
        if not self._scale:
            self._scale = 1.0
            self._scale = seconds / self.seconds(rows)
            return
        # Another process can make a step look slow, but nothing makes it look fast.
        surprise = min(math.log(seconds / self.seconds(rows)), 0.3)
        self._scale *= math.exp((0.5 if rows == 1 else 0.1) * surprise)
        at, share = self._place(rows)
        for knot, weight in (at, 1 - share), (at + 1, share):
            if knot:
                self._evidence[knot] += weight
                self._shape[knot] *= math.exp(weight * surprise * max(1 / (1 + self._evidence[knot]), 0.05))
        for knot in range(1, len(_KNOTS)):  # a row is never free, and never dearer than a step of its own
            before, growth = self._shape[knot - 1], _KNOTS[knot] / _KNOTS[knot - 1]
            self._shape[knot] = min(max(self._shape[knot], before * 1.01), before * growth * 0.95)

    @staticmethod
    def _place(rows: int) -> tuple[int, float]:
        at = min(bisect_right(_KNOTS, rows), len(_KNOTS) - 1) - 1
        return at, (rows - _KNOTS[at]) / (_KNOTS[at + 1] - _KNOTS[at])


class DraftPolicy:
    def __init__(self) -> None:
        self._costs = StepCosts()
        self._steps_since_plain = _REMEASURE_AFTER

    def record(self, rows: int, seconds: float) -> None:
        self._costs.record(rows, max(seconds, 1e-9))
        self._steps_since_plain += 1

    def choose(
        self, proposals: Sequence[Iterator[tuple[int, float]]], rows: int, room: int, widths: Sequence[int]
    ) -> list[list[int]]:
        """Takes guesses, likeliest first, while each raises the rate of a step that already has `rows` rows.

        One rule covers a lone request and a busy batch: where a row is dear, only a near-certain guess pays for it.
        `widths` says how many rows one guess takes, for each proposal.
        """
        drafts: list[list[int]] = [[] for _ in proposals]
        offers: list[tuple[float, int, int]] = []  # minus the chance that the token is reached and right, whose, token
        started, expected, known = time.perf_counter(), float(len(proposals)), rows
        only_certain = self._steps_since_plain >= _REMEASURE_AFTER

        def ask(index: int, reach: float) -> None:
            if guess := next(proposals[index], None):
                heapq.heappush(offers, (-reach * guess[1], index, guess[0]))

        def pays(chance: float, index: int, delay: float = 0.0) -> bool:
            if chance >= 1 or only_certain:
                return chance >= 1
            cost = self._costs.seconds(rows)
            extra = self._costs.seconds(rows + widths[index]) - cost + delay
            return chance * (cost + time.perf_counter() - started) > (expected + known - sum(widths)) * extra

        for index in range(len(proposals) if room > 0 else 0):
            ask(index, 1.0)
        while offers and rows - known + widths[offers[0][1]] <= room and pays(-offers[0][0], offers[0][1]):
            negated, index, token = heapq.heappop(offers)
            drafts[index].append(token)
            rows, expected = rows + widths[index], expected - negated
            seconds_per_guess = (time.perf_counter() - started) / (rows - known + len(offers))
            if pays(-negated, index, seconds_per_guess):  # the next guess is no likelier, and asking takes time
                ask(index, -negated)
        if rows == known:
            self._steps_since_plain = 0
        return drafts
