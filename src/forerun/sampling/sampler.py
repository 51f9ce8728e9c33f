"""One request's filters and random stream."""

import hashlib
import secrets
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.errors import ModelError
from forerun.graph.ops import Floats
from forerun.sampling.options import SamplingOptions

_FIRST_LOOK = 256  # without top-k, the other filters nearly always stop within this many candidates


class Sampler:
    """A draw depends on the seed and the token's index alone, so it is the same however the row came to be computed."""

    def __init__(self, options: SamplingOptions, end_tokens: Collection[int]) -> None:
        self._options = options
        self.seed = secrets.randbits(32) if options.seed in (None, -1) else options.seed
        self._banned = sorted(end_tokens) if options.ignore_eos else []
        self._count = 0

    def sample(self, logits: Floats) -> int:
        """The request's next token. It may overwrite `logits`."""
        if self._banned:
            logits[self._banned] = -np.inf
        (token,) = _native.top_k(logits, 1)
        if not np.isfinite(logits[token]):
            raise ModelError("the model gave NaN or infinite logits, so its weights are damaged")
        if self._options.temperature > 0:
            candidates = self._filter(logits, float(logits[token]))
            with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to minus infinity
                scaled = (logits[candidates].astype(np.float64) - logits[token]) / self._options.temperature
            mass = np.cumsum(np.exp(scaled))
            token = int(candidates[np.searchsorted(mass, self._uniform("token") * mass[-1])])
        self._count += 1
        return token

    def _filter(self, logits: Floats, best: float) -> NDArray[np.intp]:
        """What top-k, top-p and min-p leave, in that order. Like llama.cpp's, they see logits before temperature."""
        top_k, top_p, min_p = min(self._options.top_k, len(logits)), self._options.top_p, self._options.min_p
        if top_k <= 0 and top_p >= 1:
            return np.flatnonzero(np.exp(logits.astype(np.float64) - best) >= min_p)
        count = top_k if top_k > 0 else _FIRST_LOOK
        while True:
            candidates = np.array(_native.top_k(logits, count))
            weights = np.exp(logits[candidates].astype(np.float64) - best)
            mass = np.cumsum(weights)
            total = mass[-1] if top_k > 0 else np.exp(logits.astype(np.float64) - best).sum()
            kept = min(int(np.searchsorted(mass, top_p * total)) + 1, int((weights >= min_p).sum()))
            if kept < count or top_k > 0:
                return candidates[:kept]
            count *= 16

    def _uniform(self, purpose: str) -> float:
        """In (0, 1]."""
        key = f"{self.seed} {self._count} {purpose}".encode()
        return ((int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) + 1) / 2**53
