"""Embeds texts and encodes images through `forerun serve` and a native llama-server. Prints the docs' tables.

The servers take turns, with the same files, threads and requests. Use an idle machine.
"""

import argparse
import base64
import io
import re
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import numpy as np
from PIL import Image
from processes import FORERUN, warm
from servers import REPACKING, serving

TEXTS, TEXTS_A_REQUEST, SIDE = 1024, 64, 1024
Flags = tuple[object, ...]
Job = Callable[[httpx.Client], float]  # returns its rate


def embedding(texts: list[str]) -> Job:
    """Tokens a second."""

    def job(client: httpx.Client) -> float:
        def ask(part: list[str]) -> int:
            reply = client.post("/v1/embeddings", json={"input": part, "encoding_format": "base64"})
            return int(reply.raise_for_status().json()["usage"]["prompt_tokens"])

        ask(texts[:4])
        started = time.perf_counter()
        tokens = sum(ask(texts[at : at + TEXTS_A_REQUEST]) for at in range(0, len(texts), TEXTS_A_REQUEST))
        return tokens / (time.perf_counter() - started)

    return job


def looking(client: httpx.Client) -> float:
    """The image's tokens a second, from its file to the first token of the reply. A strip warms the server up."""
    rate = 0.0
    for height in SIDE // 8, SIDE:
        noise = np.random.default_rng(height).integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((SIDE, height)).save(file := io.BytesIO(), "JPEG")
        url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        body, started = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}, time.perf_counter()
        usage = client.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
        rate = usage["prompt_tokens"] / (time.perf_counter() - started)
    return rate


def measure(command: list[object], job: Job) -> tuple[float, float]:
    """The job's rate, and the server's peak memory in MB."""
    with serving(*command) as (client, process):
        rate, status = job(client), Path(f"/proc/{process}/status").read_text()
    return rate, int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--embed", type=Path, nargs="*", default=[], metavar="MODEL")
    add("--look", type=Path, nargs=2, action="append", default=[], metavar=("MODEL", "PROJECTOR"))
    add("--llama-cpp", type=Path, required=True, help="the folder of a native llama-server")
    add("--text", type=Path, required=True, help="its sentences are embedded")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()

    sentences = re.split(r"(?<= \.) |\n", args.text.read_text(encoding="utf-8"))
    texts = [sentence for sentence in sentences if 20 < len(sentence) < 1000][:TEXTS]
    # With one slot for each text of a request, llama-server fills its steps as forerun does.
    slots = "--embeddings", "-np", TEXTS_A_REQUEST, "-kvu", "-c", 512 * TEXTS_A_REQUEST, "--cache-ram", 0
    cases: list[tuple[list[Path], Flags, Flags, Job]] = [([model], (), slots, embedding(texts)) for model in args.embed]
    cases += [(files, ("--mmproj", files[1], "-c", 4096), ("-np", 1, "--cache-ram", 0), looking) for files in args.look]
    print("| File | forerun, tokens a second | llama.cpp | Ratio | forerun, peak MB | llama.cpp |\n|---|" + "--:|" * 5)
    for files, common, theirs, job in cases:
        for path in files:
            warm(path)
        flags = "-m", files[0], "-t", args.threads, *common
        peer = args.llama_cpp / "llama-server", *flags, *theirs
        commands = [*FORERUN, "serve", *flags], *([*peer, flag] for flag in REPACKING)
        rounds = [[measure(command, job) for command in commands] for _ in range(args.rounds)]
        (rate, memory), *peers = np.median(rounds, axis=0).tolist()
        their_rate, their_memory = max(peers)
        rates = f"{rate:,.1f} | {their_rate:,.1f} | {rate / their_rate:.2f}x"
        print(f"| {files[-1].stem} | {rates} | {memory:.0f} | {their_memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
