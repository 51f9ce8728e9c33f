"""Measures the cost of sampling, of resuming a saved prompt and of endless generation, for docs/run.md.

Use an idle machine.
"""

import argparse
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from forerun import LLM
from forerun.sampling import Sampler, SamplingOptions

PROMPT_TOKENS, LARGE_VOCABULARY, ENDLESS_TOKENS = 2000, 150_000, 20_000


def sampling_ms(llm: LLM, rows: np.ndarray) -> float:
    sampler, times = Sampler(SamplingOptions(seed=1), llm._runtime.tokenizer, [], llm.n_ctx), []
    for row in rows:
        row = row.copy()  # as fresh from a step
        started = time.perf_counter()
        sampler.sample(row)
        times.append(time.perf_counter() - started)
    return 1e3 * median(times)


def sampling(llm: LLM, text: list[int]) -> None:
    timings = llm.generate(text[:8], max_tokens=65, ignore_eos=True, seed=1).timings
    step_ms, rows = timings.predicted_ms / 64, llm.logits(text[:256])
    own = sampling_ms(llm, rows)
    print(f"| Default sampling | {own:.3f} ms, {own / step_ms:.2%} of a step |")
    # The lower half of a real row stands in for the many rare tokens of a larger vocabulary.
    wide = [np.append(row, np.resize(row[row < np.median(row)], LARGE_VOCABULARY - len(row))) for row in rows]
    print(
        f"| The same with {LARGE_VOCABULARY:,} tokens in the vocabulary | {sampling_ms(llm, np.array(wide)):.3f} ms |"
    )


def resuming(model: Path, threads: int, prompt: list[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state")
        with LLM(model, threads=threads) as llm, llm.context() as context:
            started = time.perf_counter()
            fresh = llm.generate(prompt, max_tokens=1, seed=1)
            evaluated = time.perf_counter() - started
            context.save(context.sequence(prompt), path)
        with LLM(model, threads=threads) as llm, llm.context() as context:
            started = time.perf_counter()
            context.load(path)
            assert llm.generate(prompt, max_tokens=1, seed=1).tokens == fresh.tokens
            resumed = time.perf_counter() - started
        times = f"{resumed:.2f} s against {evaluated:.1f} s: {evaluated / resumed:.0f}x as fast"
        print(f"| Resuming {len(prompt):,} tokens from {path.stat().st_size / 1e6:.0f} MB | {times} |")


def endless(model: Path, threads: int, prompt: list[int]) -> None:
    with LLM(model, threads=threads, n_ctx=512) as llm:
        pieces, sizes = llm.stream(prompt, context_shift=True, ignore_eos=True, seed=1), []
        for _ in range(4):  # a piece is at least a token
            sum(1 for _ in islice(pieces, ENDLESS_TOKENS // 4))
            sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
        print(f"| Memory after each quarter of {ENDLESS_TOKENS:,} tokens with shifting | {', '.join(sizes)} MB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--small", type=Path, required=True, help="a model with the same vocabulary, for the long run")
    parser.add_argument("--text", type=Path, required=True, help=f"a text of at least {PROMPT_TOKENS} tokens")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    print("| Figure | Result |\n|---|---|")
    with LLM(args.model, threads=args.threads, draft="off") as llm:
        prompt = llm.tokenize(args.text.read_text(encoding="utf-8"))[:PROMPT_TOKENS]
        sampling(llm, prompt)
    resuming(args.model, args.threads, prompt)
    endless(args.small, args.threads, prompt[:50])


if __name__ == "__main__":
    main()
