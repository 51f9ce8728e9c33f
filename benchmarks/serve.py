"""Runs `forerun serve` beside a native llama-server, and beside the library. Prints the tables of docs/server.md.

The servers take turns, with the same file, threads and cache type and no drafting. Use an idle machine.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from processes import FORERUN, warm
from servers import REPACKING, serving, stream

from forerun import LLM

PROMPT, GENERATED = 256, 128
OPTIONS: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "max_tokens": GENERATED}


def under_load(command: list[object], prompts: list[list[int]]) -> tuple[float, float, float]:
    """New tokens a second, and the median and the longest time to the first token."""
    with serving(*command) as (client, _), ThreadPoolExecutor(len(prompts)) as pool:
        stream(client, {"prompt": [9, 9], "max_tokens": 4})
        started = time.perf_counter()
        results = list(pool.map(lambda prompt: stream(client, {"prompt": prompt, **OPTIONS}), prompts))
        seconds = time.perf_counter() - started
    assert all(result.finished for result in results)
    waits = [result.first_token_seconds for result in results]
    return len(prompts) * GENERATED / seconds, median(waits), max(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--llama-cpp", type=Path, required=True, help="the folder of a native llama-server")
    add("--text", type=Path, required=True, help="prompts are cut from it")
    add("--clients", type=int, default=8)
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()

    warm(args.model)
    llm = LLM(args.model, threads=args.threads, draft="off")
    tokens = llm.tokenize(args.text.read_text(encoding="utf-8")[:200_000])
    prompts = [tokens[at * PROMPT : (at + 1) * PROMPT] for at in range(max(args.clients, 2 * args.rounds))]
    common = "-m", args.model, "-t", args.threads, "-np", args.clients
    theirs = args.llama_cpp / "llama-server", *common, "-c", 512 * args.clients
    commands = {
        "forerun": [*FORERUN, "serve", *common, "--draft", "off"],
        **{f"llama-server {flag}": [*theirs, flag] for flag in REPACKING},
    }
    rounds = [
        [under_load(command, prompts[: args.clients]) for command in commands.values()] for _ in range(args.rounds)
    ]
    print("| Server | New tokens a second | First token, median, s | Longest, s |\n|---|--:|--:|--:|")
    for name, results in zip(commands, zip(*rounds, strict=True), strict=True):
        print(
            f"| {name} |", " | ".join(f"{median(values):.1f}" for values in zip(*results, strict=True)), "|", flush=True
        )

    with serving(*commands["forerun"]) as (client, _):
        shares = []
        for prompt in prompts[: 2 * args.rounds]:
            started = time.perf_counter()
            expected = llm.generate(prompt, **OPTIONS).tokens
            direct, served = time.perf_counter() - started, stream(client, {"prompt": prompt, **OPTIONS})
            assert served.tokens == expected
            shares.append(direct / served.seconds)
    spread = f"{min(shares):.1%} to {max(shares):.1%}"
    print(f"\nOne streaming client gets {median(shares):.1%} of the library's speed ({spread}).")


if __name__ == "__main__":
    main()
