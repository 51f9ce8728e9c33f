"""Drafts with a smaller model that has the same vocabulary."""

from collections.abc import Iterator

import numpy as np

from forerun import _native
from forerun.cache.scope import Scope
from forerun.drafting.protocols import DraftSession
from forerun.errors import CacheFullError
from forerun.graph.ops import Floats
from forerun.graph.prompt import Prompt
from forerun.runner import Runner
from forerun.text.tokens import common_length

_BANDS = 10  # of the small model's confidence, each with its own record of being right


class DraftModel:
    def __init__(self, runner: Runner, vocab_size: int, scope: Scope) -> None:
        self.runner, self.scope = runner, scope
        self.vocab_size = min(vocab_size, runner.limits.vocab_size)  # the tables may be padded differently
        self.tried = [4.0] * _BANDS
        self.right = [4.0 * (band + 0.5) / _BANDS for band in range(_BANDS)]

    def begin(self) -> DraftSession:
        return ModelSession(self)


class ModelSession:
    def __init__(self, model: DraftModel) -> None:
        self._model, self._cache = model, model.runner.cache
        self._sequence = self._cache.start(scope=model.scope)
        self._agreed = 0  # how much of the sequence is known to be the request's
        self._guesses: list[tuple[int, int]] = []  # token and band

    def propose(self, tokens: list[int], limit: int) -> Iterator[tuple[int, float]]:
        model, limits = self._model, self._model.runner.limits
        if not self._sequence.tokens:
            self._cache.release(self._sequence)
            self._sequence = self._cache.start(Prompt(tokens[:-1]), model.scope)
        self._agreed += common_length(self._sequence.tokens.ids[self._agreed :], tokens[self._agreed : -1])
        self._cache.truncate(self._sequence, self._agreed)
        unseen = [min(token, model.vocab_size - 1) for token in tokens[self._agreed :]]
        for _ in range(min(limit, limits.n_ctx - len(tokens) + 1)):
            try:
                logits = model.runner.append(self._sequence, unseen)[0, : model.vocab_size]
            except CacheFullError:
                return
            if len(self._sequence) == len(tokens):  # the guesses that follow will be taken back
                self._cache.states.checkpoint(self._sequence, briefly=True)
            best = _native.top_k(logits, 16)
            if not np.isfinite(logits[best[0]]):
                return
            band = min(int(_BANDS / np.exp(logits[best] - logits[best[0]]).sum()), _BANDS - 1)
            self._guesses.append((best[0], band))
            yield best[0], model.right[band] / model.tried[band]
            unseen = best[:1]

    def observe(self, tokens: list[int], draft: list[int], accepted: int, logits: Floats) -> None:
        for (guess, band), token in zip(self._guesses, tokens[-accepted - 1 :], strict=False):
            self._model.tried[band] += 1
            self._model.right[band] += guess == token
        self._guesses = []

    def finish(self, tokens: list[int]) -> None:
        self._cache.publish(self._sequence, finished=True)
        self._cache.release(self._sequence)
