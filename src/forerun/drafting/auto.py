"""The default drafter: at each position, the candidate that all the features together make likeliest."""

from collections.abc import Iterator

from forerun.drafting.acceptance import AcceptanceModel, Features
from forerun.drafting.features import DraftFeatures
from forerun.drafting.protocols import DraftSession
from forerun.drafting.recycling import TokenRecycler, top_probs
from forerun.drafting.tiers import Tiers
from forerun.graph.ops import Floats

_MOST_CERTAIN = 0.999  # a chance of 1 would overrule the policy


class AutoDrafts:
    """Requests share the recycled rows and the calibration, like the dynamic tier."""

    def __init__(self, tiers: Tiers) -> None:
        self.tiers, self.recycler, self.acceptance = tiers, TokenRecycler(), AcceptanceModel()

    def begin(self) -> DraftSession:
        return _Session(self)


class _Session:
    def __init__(self, source: AutoDrafts) -> None:
        self._acceptance, self._history = source.acceptance, source.tiers.begin([])
        self._features = DraftFeatures(self._history, source.recycler)
        self._guesses: list[tuple[Features, dict[int, float]]] = []

    def propose(self, tokens: list[int], limit: int) -> Iterator[tuple[int, float]]:
        text, draft = self._features.text, list[int]()
        matches, last = text.matches, tokens[-1]
        self._guesses = []
        while len(draft) < limit and (features := self._features.for_next_token(draft, matches)):
            chances = self._acceptance.of(features)
            self._guesses.append((features, chances))
            token = max(chances, key=chances.__getitem__)
            yield token, min(chances[token], _MOST_CERTAIN)
            draft.append(token)
            matches, last = text.advance(matches, last, token), token

    def observe(self, tokens: list[int], draft: list[int], accepted: int, logits: Floats) -> None:
        for (features, chances), truth in zip(self._guesses, tokens[-accepted - 1 :], strict=False):
            self._acceptance.learn(features, chances, truth)
        self._guesses = []
        self._features.observe(tokens, draft, accepted, [top_probs(row) for row in logits])

    def finish(self, tokens: list[int]) -> None:
        self._history.finish()
