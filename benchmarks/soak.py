"""Keeps a server busy with clients that sometimes leave, and checks every reply against its solo run.

The pool is small, so that prefixes are evicted and requests preempted. It fails if a reply differs or a page is lost.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil
from processes import FORERUN
from servers import serving, stream

from forerun import LLM


def requests(llm: LLM, text: str, count: int) -> list[dict[str, Any]]:
    """Prompts of many lengths, which share a few beginnings."""
    rng, tokens = random.Random(0), llm.tokenize(text[:400_000])
    starts = [rng.randrange(len(tokens) - 500) for _ in range(count + 6)]
    return [
        {
            "prompt": tokens[rng.choice(starts[:6]) :][: rng.randrange(200)] + tokens[start:][: rng.randrange(1, 150)],
            "max_tokens": rng.randrange(1, 96),
            "temperature": rng.choice([0, 0.8]),
            "seed": start,
        }
        for start in starts[6:]
    ]


def held_pages(client: httpx.Client) -> float:
    def gauge(name: str) -> float:
        return float(re.findall(rf"^llamacpp:{name} (.*)", client.get("/metrics").text, re.MULTILINE)[0])

    while gauge("requests_processing"):
        time.sleep(0.1)
    return gauge("kv_pages_held")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--text", type=Path, required=True, help="prompts are cut from it")
    add("--clients", type=int, default=32)
    add("--minutes", type=float, default=10)
    add("--requests", type=int, default=100, help="how many different ones")
    add("--cache-ram", type=int, default=128, help="in MiB")
    args = parser.parse_args()

    with LLM(args.model, draft="off", cache_ram=args.cache_ram) as llm:
        cases = [
            (request, llm.generate(**request)) for request in requests(llm, args.text.read_text("utf-8"), args.requests)
        ]

    def client_loop(seed: int) -> Counter[str]:
        rng, counts = random.Random(seed), Counter[str]()
        while time.monotonic() < deadline:
            request, solo = rng.choice(cases)
            got = stream(client, request, rng.choice([0, 1, 5, 20]) if rng.random() < 0.25 else None)
            same = (
                (got.tokens, got.text) == (solo.tokens, solo.text) if got.finished else solo.text.startswith(got.text)
            )
            counts["different" if not same else "finished" if got.finished else "left"] += 1
            counts["tokens"] += len(got.tokens)
        return counts

    command = *FORERUN, "serve", "-m", args.model, "--cache-ram", args.cache_ram, "-c", 512, "--metrics"
    with serving(*command) as (client, pid), ThreadPoolExecutor(args.clients) as pool:
        deadline, memory = time.monotonic() + 60 * args.minutes, []
        results = pool.map(client_loop, range(args.clients))
        for _ in range(10):
            time.sleep(6 * args.minutes)
            memory.append(psutil.Process(pid).memory_info().rss / 1e6)
        counts, held = sum(results, Counter[str]()), held_pages(client)
    print(
        *(f"{name}: {counts[name]}," for name in ("finished", "left", "different", "tokens")), f"pages held: {held:.0f}"
    )
    print("memory after each tenth, MB:", *(f"{size:.0f}" for size in memory))
    sys.exit(bool(counts["different"] or held))


if __name__ == "__main__":
    main()
