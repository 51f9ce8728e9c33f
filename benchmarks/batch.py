"""Runs a batch job beside a native llama-server, and again with ten times the rows. Prints docs/batch.md's tables.

Both get the same requests, file and threads, and are timed from the start of their process. Use an idle machine.
"""

import argparse
import json
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from processes import FORERUN, run, warm
from servers import REPACKING, serving

SLOTS, GENERATED, SYSTEM_CHARACTERS = 8, 24, 1500


def requests(text: str, count: int) -> list[dict[str, Any]]:
    """Each asks about a sentence of its own, after one system prompt."""
    example = text[:SYSTEM_CHARACTERS]
    system = f"You answer questions about sentences from an encyclopaedia, such as these:\n{example}"
    sentences = (one.strip() for one in re.split(r"(?<= \.) |\n", text[SYSTEM_CHARACTERS:]))
    return [
        {
            "messages": [{"role": "system", "content": system}, {"role": "user", "content": f"Explain this: {one}"}],
            "temperature": 0,
            "max_tokens": GENERATED,
            "ignore_eos": True,
        }
        for one in [one for one in sentences if 40 < len(one) < 120][:count]
    ]


def ours(model: Path, bodies: list[dict[str, Any]], threads: int) -> tuple[float, float, dict[str, int]]:
    """Seconds, peak MB, and the job's totals."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        rows = ({"custom_id": str(at), "url": "/v1/chat/completions", "body": body} for at, body in enumerate(bodies))
        source.write_text("\n".join(map(json.dumps, rows)))
        warm(model)
        done = run(*FORERUN, "batch", "-m", model, "-t", threads, "-i", source, "-o", Path(folder, "out"), "--json")
    totals = json.loads(done.stdout)
    assert totals["completion_tokens"] == len(bodies) * GENERATED
    return done.seconds, done.peak_bytes / 1e6, totals


def theirs(args: argparse.Namespace, bodies: list[dict[str, Any]], flag: str) -> tuple[float, int]:
    """Seconds, and the prompt tokens that it evaluated."""
    command = args.llama_cpp / "llama-server", "-m", args.model, "-t", args.threads, "-np", SLOTS, "-c", 512 * SLOTS
    started = time.perf_counter()
    with serving(*command, flag) as (client, _), ThreadPoolExecutor(SLOTS) as pool:
        replies = pool.map(lambda body: client.post("/v1/chat/completions", json=body).raise_for_status(), bodies)
        timings = [reply.json()["timings"] for reply in replies]
        seconds = time.perf_counter() - started
    assert sum(one["predicted_n"] for one in timings) == len(bodies) * GENERATED
    return seconds, sum(one["prompt_n"] for one in timings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--llama-cpp", type=Path, help="the folder of a native llama-server, to compare with")
    add("--small", type=Path, help="a model to measure memory with")
    add("--text", type=Path, required=True, help="prompts are cut from it")
    add("--rows", type=int, default=200)
    add("--threads", type=int, default=2)
    args = parser.parse_args()

    bodies = requests(args.text.read_text(encoding="utf-8"), 10 * args.rows)
    if args.llama_cpp:
        seconds, _, totals = ours(args.model, bodies[: args.rows], args.threads)
        their_seconds, evaluated = min(theirs(args, bodies[: args.rows], flag) for flag in REPACKING)
        print("| Engine | Seconds | Prompt tokens evaluated |\n|---|--:|--:|")
        print(f"| forerun batch | {seconds:.1f} | {totals['prompt_tokens'] - totals['cached_tokens']:,} |")
        print(f"| llama-server | {their_seconds:.1f} | {evaluated:,} |")
        print(f"\n{their_seconds / seconds:.2f}x as fast, on {totals['prompt_tokens']:,} prompt tokens\n", flush=True)
    if args.small:
        print("| Rows | Peak memory, MB |\n|--:|--:|")
        for count in args.rows, len(bodies):
            print(f"| {count:,} | {ours(args.small, bodies[:count], args.threads)[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
