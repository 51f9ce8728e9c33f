"""Fits the weights that the default drafter starts from, on the half of Spec-Bench that is not reported on.

The model's steps are recorded once, and replayed for each fit, so that a new clue can be tried in seconds.
"""

import argparse
import json
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prompts import spec_bench
from speculation import BENCH_TOKENS, generate, load, new_drafter

from forerun.drafting.acceptance import AcceptanceModel, Features
from forerun.drafting.features import DraftFeatures
from forerun.drafting.protocols import DraftSession
from forerun.drafting.recycling import TokenRecycler, top_probs
from forerun.drafting.tiers import Tiers
from forerun.formats.gguf import GGUFFile
from forerun.graph.ops import Floats
from forerun.text import Tokenizer

ROWS_AHEAD = 3  # drafted in every recorded step, whatever this machine's costs
Example = tuple[Features, int, int]  # with the true token, and its place in the draft


class Recorder:
    """Drafts as the default drafter does, and keeps what each step showed."""

    def __init__(self, session: DraftSession) -> None:
        self._session, self.steps = session, list[Any]()

    def begin(self) -> DraftSession:
        return self

    def propose(self, tokens: list[int], limit: int) -> list[tuple[int, float]]:
        return [(token, 1.0) for token, _ in self._session.propose(tokens, min(limit, ROWS_AHEAD))]

    def observe(self, tokens: list[int], draft: list[int], accepted: int, logits: Floats) -> None:
        self.steps.append((len(tokens), draft, accepted, [list(top_probs(row).items()) for row in logits]))
        self._session.observe(tokens, draft, accepted, logits)

    def finish(self, tokens: list[int]) -> None:
        self.tokens = tokens


def record(args: argparse.Namespace) -> None:
    model, lines = load(args.model, args.threads), []
    for _, text in spec_bench(args.spec_bench, args.each, tuning=True):
        recorder = Recorder(new_drafter(model).begin())
        generate(model, text, BENCH_TOKENS, recorder)
        lines.append(json.dumps({"tokens": recorder.tokens, "steps": recorder.steps}))
    args.steps.write_text("\n".join(lines))


def examples(request: dict[str, Any], tiers: Tiers) -> Iterator[Example]:
    """Every position that a step decided, with the features that it had at the time."""
    history, tokens = tiers.begin([]), request["tokens"]
    features, known = DraftFeatures(history, TokenRecycler()), 0
    for length, draft, accepted, rows in request["steps"]:
        matches = features.text.matches
        for at in range(known or length, length):
            yield features.for_next_token(tokens[known:at], matches), tokens[at], at - known
            matches = features.text.advance(matches, tokens[at - 1], tokens[at])
        features.observe(tokens[:length], draft, accepted, [dict(row) for row in rows])
        known = length
    history.finish()


def fit(training: list[Example]) -> AcceptanceModel:
    chances, shuffled = AcceptanceModel({}), random.Random(0)
    for rate in 0.1, 0.1, 0.05, 0.03, 0.02, 0.01, 0.003:
        for features, truth, _ in shuffled.sample(training, len(training)):
            chances.learn(features, chances.of(features), truth, rate)
    return chances


def report(name: str, chances: AcceptanceModel, tested: list[Example]) -> None:
    outcomes = [(chances.of(features), truth) for features, truth, _ in tested if features]
    right = sum(max(odds, key=odds.__getitem__) == truth for odds, truth in outcomes) / len(tested)
    expected = sum(max(odds.values()) for odds, _ in outcomes) / len(tested)
    loss = -sum(math.log(odds.get(truth) or 1 - sum(odds.values())) for odds, truth in outcomes) / len(tested)
    print(f"{name}: {right:.1%} right, {expected:.1%} expected, log loss {loss:.3f}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--spec-bench", type=Path, required=True, help="Spec-Bench's questions, as JSON lines")
    add("--steps", type=Path, required=True, help="where the steps are kept; they are recorded if it does not exist")
    add("--static", type=Path, required=True, help="the index of some corpus, to weigh the static tier's clue")
    add("--each", type=int, default=10, help="prompts from each of its six tasks (10)")
    add("--threads", type=int, default=2)
    args = parser.parse_args()
    if not args.steps.exists():
        record(args)

    tokenizer = Tokenizer(GGUFFile(args.model))
    requests = [json.loads(line) for line in args.steps.read_text().splitlines()]
    cold = [list(examples(request, Tiers(len(tokenizer), b""))) for request in requests]
    tiers = Tiers(len(tokenizer), tokenizer.fingerprint, static=args.static)
    warm = [list(examples(request, tiers)) for request in requests]

    def joined(groups: list[list[Example]]) -> list[Example]:
        return [example for group in groups for example in group]

    half = fit(joined(cold[::2] + warm[::2]))
    report("held out, fresh tiers", half, joined(cold[1::2]))
    report("held out, filled tiers", half, joined(warm[1::2]))
    weights = fit(joined(cold + cold + warm)).weights
    print(json.dumps({name: round(weight, 2) for name, weight in sorted(weights.items())}, indent=1))


if __name__ == "__main__":
    main()
