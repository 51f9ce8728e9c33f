"""Compares `forerun lookup` with llama.cpp's lookup tools, and prints one Markdown table.

    python benchmarks/lookup.py --llama-cpp BIN --model MODEL.gguf --text wikitext-2/test.txt --corpus gcide.txt

Each side indexes the corpus and replays the text with its own index. Run it on an idle machine.
"""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

from processes import FORERUN, run

REPLAY = ["-c", "4096", "--spec-draft-n-max", "8"]
REPORTED = {
    "drafted": r"n_drafted += (\d+)",
    "accepted": r"n_accept += (\d+)",
    "load_ms": r"t_draft_flat = ([\d.]+) ms",
    "draft_ms": r"t_draft += ([\d.]+) ms",
}


def replay(command: list[str | Path], repeats: int) -> dict[str, float]:
    """The median of each reported figure."""
    outputs = [run(*command, *REPLAY).stderr for _ in range(repeats)]
    figures = {
        name: statistics.median(float(re.findall(pattern, output)[0]) for output in outputs)
        for name, pattern in REPORTED.items()
    }
    return figures | {"us_per_token": 1e3 * figures["draft_ms"] / figures["drafted"]}


def print_row(name: str, ours: float, theirs: float, decimals: int, comparison: str) -> None:
    compared = {
        "difference": f"{ours / theirs - 1:+.3%}",
        "speed": f"{theirs / ours:,.1f}x as fast",
        "share": f"{ours / theirs:.0%} of it",
    }
    print(f"| {name} | {ours:,.{decimals}f} | {theirs:,.{decimals}f} | {compared[comparison]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama-lookup-create and -stats")
    parser.add_argument("--model", type=Path, required=True, help="a GGUF file; only its vocabulary matters")
    parser.add_argument("--text", type=Path, required=True, help="the text to replay")
    parser.add_argument("--corpus", type=Path, required=True, help="the text to index")
    parser.add_argument("--repeats", type=int, default=3, help="of forerun's replays, which are short (default 3)")
    args = parser.parse_args()

    forerun = [*FORERUN, "lookup"]
    our_stats = [*forerun, "stats", "-m", args.model, "-f", args.text]
    their_stats = [args.llama_cpp / "llama-lookup-stats", "-m", args.model, "-f", args.text]
    create = ["-m", args.model, "-f", args.corpus, "-lcs"]
    with tempfile.TemporaryDirectory() as folder:
        our_index, their_index = Path(folder, "forerun"), Path(folder, "llama.cpp")
        our_build = run(*forerun, "create", *create, our_index)
        # The smallest context keeps a KV cache that it never uses out of llama.cpp's peak memory.
        their_build = run(args.llama_cpp / "llama-lookup-create", *create, their_index, "-c", "256")
        sizes = our_index.stat().st_size / 1e6, their_index.stat().st_size / 1e6
        alone = replay(our_stats, args.repeats), replay(their_stats, 1)
        indexed = replay([*our_stats, "-lcs", our_index], args.repeats), replay([*their_stats, "-lcs", their_index], 1)

    print("| Figure | forerun | llama.cpp | forerun against llama.cpp |\n|---|--:|--:|--:|")
    for case, (ours, theirs) in ("No corpus", alone), ("With the corpus", indexed):
        print_row(f"{case}: drafted tokens", ours["drafted"], theirs["drafted"], 0, "difference")
        print_row(f"{case}: accepted tokens", ours["accepted"], theirs["accepted"], 0, "difference")
        print_row(f"{case}: µs per drafted token", ours["us_per_token"], theirs["us_per_token"], 2, "speed")
    print_row("Opening the index, ms", indexed[0]["load_ms"], indexed[1]["load_ms"], 2, "speed")
    print_row("Size of the index, MB", *sizes, 1, "share")
    print_row("Building the index, s", our_build.seconds, their_build.seconds, 1, "speed")
    print_row("Peak memory of the build, MB", our_build.peak_bytes / 1e6, their_build.peak_bytes / 1e6, 0, "share")


if __name__ == "__main__":
    main()
