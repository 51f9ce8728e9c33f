"""One request's history, filters, grammar and random stream."""

import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from forerun import _native
from forerun.errors import InputError, ModelError
from forerun.graph.ops import Floats
from forerun.sampling import candidates as filters
from forerun.sampling.candidates import Candidates
from forerun.sampling.options import SamplingOptions
from forerun.sampling.repeats import Dry, Penalties
from forerun.text import Tokenizer

if TYPE_CHECKING:
    from forerun.sampling.grammar import Grammar

Stage = Callable[[Candidates], Candidates]

_KEEP_THE_BEST = "top_n_sigma", "top_k", "top_p", "min_p"


class Sampler:
    """A draw depends on the seed and the token's index alone, so it is the same however the row came to be computed.

    Its state advances only on the tokens that it returns. `history` is the text before them, for the penalties.
    """

    def __init__(
        self, options: SamplingOptions, tokenizer: Tokenizer, history: Sequence[int], n_ctx: int, choice: int = 0
    ) -> None:
        self._options, self._choice = options, f" {choice}" if choice else ""
        self.candidates = Candidates(np.empty(0, np.float32))  # that the last token was drawn from
        self.seed = secrets.randbits(32) if options.seed in (None, -1, 2**32 - 1) else options.seed
        self._count = 0
        self._mu = 2 * options.mirostat_tau
        self._biases = _biases(options, tokenizer)
        self._repeats: dict[str, Penalties | Dry] = {}
        if options.repeat_last_n and (
            options.repeat_penalty != 1 or options.frequency_penalty or options.presence_penalty
        ):
            window = options.repeat_last_n if options.repeat_last_n > 0 else n_ctx
            self._repeats["penalties"] = Penalties(options, window, history)
        if options.dry_penalty_last_n and options.dry_multiplier:
            window = options.dry_penalty_last_n if options.dry_penalty_last_n > 0 else n_ctx
            self._repeats["dry"] = Dry(options, window, history, lambda token: tokenizer.piece(token, special=True))
        self._chain = self._build_chain()
        self._grammar: Grammar | None = None
        if options.constrained:
            from forerun.sampling import grammar

            self._grammar = grammar.Grammar(options, tokenizer)

    def sample(self, logits: Floats, negative: Floats | None = None) -> int:
        """The request's next token. `negative` is the row of the guidance prompt. It may overwrite `logits`."""
        if not all(math.isfinite(row[_native.top_k(row, 1)[0]]) for row in (logits, negative) if row is not None):
            raise ModelError("the model gave NaN or infinite logits, so its weights are damaged")
        if negative is not None:
            logits, negative = _log_softmax(logits), _log_softmax(negative)
            logits = negative + np.float32(self._options.cfg_scale) * (logits - negative)
        if self._biases:
            logits[self._biases[0]] += self._biases[1]
            self._require_a_token(logits, "logit_bias and ignore_eos ban every token")
        token, chance = self._draw(logits.copy() if self._grammar else logits, "token")
        if self._grammar and not self._grammar.allows(token):  # a mask costs far more than asking about one token
            logits[~self._grammar.allowed()] = -np.inf
            self._require_a_token(logits, "the grammar allows no token that logit_bias and ignore_eos leave")
            token, chance = self._draw(logits, "constrained")

        self._count += 1
        self._mu -= self._options.mirostat_eta * (-math.log2(chance) - self._options.mirostat_tau)
        for follower in *self._repeats.values(), self._grammar:
            if follower:
                follower.accept(token)
        return token

    def _build_chain(self) -> list[Stage]:
        o = self._options
        if o.mirostat:
            narrow = filters.mirostat_1 if o.mirostat == 1 else filters.mirostat_2
            return [lambda c: filters.temper(c, o.temperature), lambda c: narrow(c, self._mu)]

        def xtc(c: Candidates) -> Candidates:
            chosen = self._uniform("xtc") <= o.xtc_probability
            return filters.exclude_top_choices(c, o.xtc_threshold, o.min_keep) if chosen else c

        stages: dict[str, tuple[object, Stage]] = {  # whether it is on, and what it does
            **{name: (True, stage) for name, stage in self._repeats.items()},
            "top_n_sigma": (o.top_n_sigma > 0, lambda c: filters.top_n_sigma(c, o.top_n_sigma)),
            "top_k": (o.top_k > 0, lambda c: filters.top_k(c, o.top_k)),
            "typ_p": (o.typical_p < 1, lambda c: filters.typical(c, o.typical_p, o.min_keep)),
            "top_p": (o.top_p < 1, lambda c: filters.top_p(c, o.top_p, o.min_keep)),
            "min_p": (o.min_p > 0, lambda c: filters.min_p(c, o.min_p, o.min_keep)),
            "xtc": (o.xtc_probability > 0 and o.xtc_threshold <= 0.5, xtc),
            "temperature": (True, lambda c: filters.temper(c, o.temperature, o.dynatemp_range, o.dynatemp_exponent)),
        }
        names: list[str] = []
        for name in o.order:
            if name == "temperature" and o.temperature <= 0 and not o.dynatemp_range:
                while names and names[-1] in _KEEP_THE_BEST:  # they cannot change a greedy choice
                    names.pop()
            if name in stages and stages[name][0]:
                names.append(name)
        return [stages[name][1] for name in names]

    def _draw(self, logits: Floats, purpose: str) -> tuple[int, float]:
        """A token, and the chance that it had."""
        candidates = Candidates(logits)
        for stage in self._chain:
            candidates = stage(candidates)
        self.candidates = candidates
        if len(candidates.logits) == 1:
            return candidates.token(0), 1.0
        chances = candidates.chances()
        mass = chances.cumsum()
        place = int(mass.searchsorted(self._uniform(purpose) * mass[-1]))
        return candidates.token(place), chances[place]

    def _uniform(self, purpose: str) -> float:
        """In (0, 1]."""
        key = f"{self.seed} {self._count} {purpose}{self._choice}".encode()
        return ((int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) + 1) / 2**53

    @staticmethod
    def _require_a_token(logits: Floats, otherwise: str) -> None:
        if logits.max() == -np.inf:
            raise InputError(otherwise)


def _biases(options: SamplingOptions, tokenizer: Tokenizer) -> tuple[list[int], Floats] | None:
    sums = dict.fromkeys(tokenizer.end_of_generation if options.ignore_eos else (), -math.inf)
    for token, bias in options.biases():
        if not 0 <= token < len(tokenizer):
            raise InputError(f"logit_bias names token {token}, outside the vocabulary of {len(tokenizer)}")
        sums[token] = sums.get(token, 0.0) + bias
    return (list(sums), np.array(list(sums.values()), np.float32)) if sums else None


def _log_softmax(logits: Floats) -> Floats:
    shifted: Floats = np.maximum(logits - logits.max(), np.float32(-1e4))
    shifted -= np.log(np.exp(shifted, dtype=np.float64).sum())
    return shifted
