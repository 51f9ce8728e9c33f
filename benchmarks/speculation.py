"""Measures what `--draft auto` gains over plain decoding, and prints the tables of docs/speculation.md.

Decoding is greedy. Each prompt meets a new drafter, which has learned nothing. Use an idle machine.
"""

import argparse
import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from prompts import Prompts, edits, spec_bench
from servers import REPACKING, serving

from forerun.api.model import Model
from forerun.api.requests import ChatRequest, GenerateRequest
from forerun.drafting.auto import AutoDrafts
from forerun.drafting.options import DraftOptions
from forerun.drafting.protocols import DraftSource
from forerun.drafting.tiers import Tiers
from forerun.engine.engine import Engine
from forerun.engine.request import Outcome
from forerun.graph.prompt import Prompt

EDIT_TOKENS, BENCH_TOKENS = 300, 128
SERVER_MODES = "none", "ngram-cache", "ngram-simple", "ngram-mod"


def load(path: Path, threads: int) -> Model:
    return Model(path, {"threads": threads, "cache_ram": 1024, "draft": "off"})


def new_drafter(model: Model) -> AutoDrafts:
    return AutoDrafts(Tiers(len(model.tokenizer), b""))


def prompt_ids(model: Model, text: str) -> Prompt:
    return model.prepare_chat(ChatRequest([{"role": "user", "content": text}])).prompt


def generate(model: Model, text: str, tokens: int, drafts: DraftSource | None) -> Outcome:
    """On an engine of its own, so that one copy of the weights serves every drafter."""
    (choice,) = model.submit(
        GenerateRequest([prompt_ids(model, text)], {"temperature": 0, "max_tokens": tokens})
    ).choices
    engine = Engine(model.runtime.engine.runner, (lambda _: drafts) if drafts else None, DraftOptions.longest)
    engine.submit([choice.request])
    engine.lock.work_until(lambda: choice.request.outcome, engine.step)
    return choice.request.result()


def measure(model: Model, prompts: Prompts, tokens: int, rounds: int) -> dict[str, Counter[str]]:
    """Prints a table, and returns the totals of each category."""
    totals = defaultdict[str, Counter[str]](Counter)
    for category, text in prompts:
        pairs = [[generate(model, text, tokens, d) for d in (None, new_drafter(model))] for _ in range(rounds)]
        if any(plain.tokens != drafted.tokens for plain, drafted in pairs):
            sys.exit(f"drafting changed the output of: {text[:60]}")
        timings = pairs[0][1].timings
        totals[category].update(
            tokens=timings.predicted_n - 1,  # the first comes out of the prompt's step
            plain_ms=round(median(plain.timings.predicted_ms for plain, _ in pairs)),
            auto_ms=round(median(drafted.timings.predicted_ms for _, drafted in pairs)),
            drafted=timings.draft_n,
            accepted=timings.draft_n_accepted,
        )
    totals["all"] = sum(totals.values(), Counter())
    print("\n| Task | Plain, tokens/s | Drafted, tokens/s | Gain | Tokens a step | Rows a step |\n|---|" + "--:|" * 5)
    for category, total in totals.items():
        count, steps = total["tokens"], total["tokens"] - total["accepted"]
        plain, auto = 1e3 * count / total["plain_ms"], 1e3 * count / total["auto_ms"]
        rates = f"{plain:.1f} | {auto:.1f} | {auto / plain:.2f}x"
        print(f"| {category} | {rates} | {count / steps:.2f} | {1 + total['drafted'] / steps:.1f} |", flush=True)
    return totals


def llama_server_rate(args: argparse.Namespace, mode: str, prompts: list[list[int]], flag: str) -> float:
    """Decoded tokens a second over all the prompts."""
    options = "-m", args.model, "-t", args.threads, "-c", 2048, "-np", 1, "--spec-type", mode, flag
    tokens = seconds = 0.0
    with serving(args.llama_cpp / "llama-server", *options) as (client, _):
        for prompt in prompts:
            body = {"prompt": prompt, "n_predict": EDIT_TOKENS, "temperature": 0}
            timings = client.post("/completion", json=body).raise_for_status().json()["timings"]
            tokens, seconds = tokens + timings["predicted_n"] - 1, seconds + timings["predicted_ms"] / 1e3
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--spec-bench", type=Path, help="Spec-Bench's questions, as JSON lines")
    add("--each", type=int, default=8, help="prompts from each of its six tasks (8)")
    add("--llama-cpp", type=Path, help="the folder of a native llama-server, to compare with on the edits")
    add("--threads", type=int, default=2)
    args = parser.parse_args()

    model = load(args.model, args.threads)
    total = measure(model, edits(), EDIT_TOKENS, rounds=3)["all"]
    if args.llama_cpp:
        print("\n| llama-server --spec-type | Tokens/s on the edits | forerun against it |\n|---|--:|--:|")
        prompts = [prompt_ids(model, text).ids for _, text in edits()]
        for mode in SERVER_MODES:
            rate = max(llama_server_rate(args, mode, prompts, flag) for flag in REPACKING)
            print(f"| {mode} | {rate:.1f} | {1e3 * total['tokens'] / total['auto_ms'] / rate:.2f}x |", flush=True)
    if args.spec_bench:
        measure(model, spec_bench(args.spec_bench, args.each, tuning=False), BENCH_TOKENS, rounds=1)


if __name__ == "__main__":
    main()
