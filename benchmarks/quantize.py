"""Quantises a model with forerun and with a native llama-quantize, and prints the table of docs/quantization.md.

The tools take turns, with the same threads, and times are medians. llama-perplexity scores both results, so that only
the files differ. Use an idle machine.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from statistics import median

from processes import FORERUN, Run, run, warm


def perplexity(model: Path, args: argparse.Namespace) -> float:
    options = "-f", args.text, "-c", 512, "--chunks", args.chunks, "-t", args.threads
    done = run(args.llama_cpp / "llama-perplexity", "-m", model, *options)
    # Its last line is sometimes lost, and the running figure of the last chunk is the same number.
    figures = re.findall(r"\[\d+\](\d+\.\d+),", done.stdout + done.stderr)
    return float(figures[-1]) if figures else sys.exit(f"llama-perplexity gave no figure:\n{done.stderr}")


def compare(recipe: str, folder: Path, args: argparse.Namespace) -> None:
    tools = {"forerun": [*FORERUN, "quantize"], "llama-quantize": [args.llama_cpp / "llama-quantize"]}
    guide = ("--imatrix", args.imatrix) if args.imatrix else ()
    runs: dict[str, list[Run]] = {name: [] for name in tools}
    for _ in range(args.rounds):
        for name, command in tools.items():
            (folder / name).unlink(missing_ok=True)
            warm(args.model)
            runs[name].append(run(*command, *guide, args.model, folder / name, recipe, args.threads))
    for name, done in runs.items():
        seconds, memory = median(one.seconds for one in done), median(one.peak_bytes for one in done)
        score = f"{perplexity(folder / name, args):.4f}" if args.chunks else ""
        size = (folder / name).stat().st_size
        print(f"| {recipe} | {name} | {size:,} | {seconds:.1f} | {memory / 1e6:.0f} | {score} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a GGUF file in F16 or BF16")
    add("recipes", nargs="*", default=["Q4_K_M"])
    add("--llama-cpp", type=Path, required=True, help="the folder of a native llama-quantize and llama-perplexity")
    add("--text", type=Path, required=True, help="the text to score, such as WikiText-2's test set")
    add("--chunks", type=int, default=20, help="of 512 tokens; 0 skips the scoring")
    add("--imatrix", type=Path, help="an importance matrix for both tools")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=1)
    args = parser.parse_args()

    print("| Recipe | Tool | Bytes | Seconds | Peak memory, MB | Perplexity |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for recipe in args.recipes:
            compare(recipe, Path(folder), args)


if __name__ == "__main__":
    main()
