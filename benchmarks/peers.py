"""Runs forerun beside native builds of llama.cpp and ik_llama.cpp, and prints the tables of docs/performance.md.

The engines take turns, with the same file, threads and cache type, and a figure is the median of its rounds: by default
one for prefill and three for decoding. Use an idle machine.
Each peer runs with and without repacking, since some of its fastest kernels take only weights that are not repacked.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from processes import FORERUN, run, warm

PROMPT, GENERATED, DEEP = 512, 32, 4096
ENGINES = "forerun", "llama.cpp", "llama.cpp, no repacking", "ik_llama.cpp", "ik_llama.cpp, no repacking"
COLOURS = "#1f6feb", "#d0d7de", "#9aa3ad", "#57606a", "#24292f"
OUT_OF_THE_RACE = 0.6  # a peer that is below this share of the fastest in the first round runs no more


@dataclass(frozen=True)
class Case:
    model: Path
    depth: int = 0
    avx2: bool = False

    def __str__(self) -> str:
        return self.model.stem + (f", depth {self.depth}" if self.depth else "") + ", AVX2" * self.avx2


def rate(engine: str, case: Case, test: str, args: argparse.Namespace) -> float:
    """Tokens a second."""
    prompt, generated = (PROMPT, 0) if test == "prefill" else (0, GENERATED)
    common = "-m", case.model, "-t", args.threads, "-r", 1 if prompt or case.depth else 2, "-o", "json", "-p", prompt
    repack = int(not engine.endswith("no repacking"))
    if engine == "forerun":
        isa = {"FORERUN_ISA": "avx2"} if case.avx2 else {}
        done = run(*FORERUN, "bench", *common, "-n", generated, "-d", case.depth, "--rows", 0, environment=isa)
    elif engine.startswith("llama.cpp"):
        done = run(args.llama_cpp / "llama-bench", *common, "-n", generated, "-d", case.depth, "--repack", repack)
    else:
        tests = ("-n", 0, "-gp", f"{case.depth},{generated}") if case.depth else ("-n", generated)
        libraries = {"LD_LIBRARY_PATH": str(args.ik_avx2)} if case.avx2 else {}
        done = run(args.ik / "llama-bench", *common, *tests, "-fa", 1, "-rtr", repack, environment=libraries)
    return float(json.loads(done.stdout[done.stdout.index("[") :])[0]["avg_ts"])


def lead(rates: dict[str, float]) -> float:
    """forerun's rate over that of the fastest peer and setting."""
    ours, *theirs = rates.values()
    return ours / max(theirs)


def medians(engines: tuple[str, ...], case: Case, test: str, rounds: int, args: argparse.Namespace) -> dict[str, float]:
    samples = {engine: [rate(engine, case, test, args)] for engine in engines}
    least = OUT_OF_THE_RACE * max(samples[engine][0] for engine in engines[1:])
    for _ in range(rounds - 1):
        for engine, own in samples.items():
            if engine == "forerun" or own[0] >= least:
                own.append(rate(engine, case, test, args))
    return {engine: median(own) for engine, own in samples.items()}


def compare(cases: list[Case], args: argparse.Namespace) -> dict[tuple[Case, str], dict[str, float]]:
    results: dict[tuple[Case, str], dict[str, float]] = {}
    print("| Model | Test |", " | ".join(ENGINES), "| Against the fastest peer |\n|---|---|" + "--:|" * 6)
    for case in cases:
        engines = (ENGINES[0], *ENGINES[3:]) if case.avx2 else ENGINES if args.ik else ENGINES[:3]
        # Memory bandwidth varies more than anything else on a shared machine, so decoding gets more rounds.
        rounds = {"prefill": args.prefill_rounds, "decoding": args.rounds}
        for test, count in ({"decoding": 1} if case.depth else rounds).items():
            warm(case.model)
            rates = results[case, test] = medians(engines, case, test, count, args)
            cells = (f"{rates[engine]:.1f}" if engine in rates else "" for engine in ENGINES)
            print(f"| {case} | {test} |", " | ".join(cells), f"| {lead(rates):.2f}x |", flush=True)
    return results


def steps(models: list[Path], args: argparse.Namespace) -> None:
    print("\n| Model | Depth | 1 row, ms | 2 rows | 4 rows | 8 rows | 16 rows ", end="")
    print("| 1 row: of read limit | 8 rows: of int8 peak | Prefill: of int8 peak | Python |\n|---|" + "--:|" * 10)
    for model in models:
        done = run(*FORERUN, "bench", "-m", model, "-t", args.threads, "-n", 0, "-d", "0,512", "-r", 3, "--json")
        records = json.loads(done.stdout)
        for depth in 0, 512:
            by_rows: dict[int, Any] = {record["n_rows"]: record for record in records if record["n_depth"] == depth}
            one = by_rows[1]
            costs = " | ".join(f"{by_rows[rows]['step_ms'] / one['step_ms']:.2f}" for rows in (2, 4, 8, 16))
            shares = (
                f"{one['read_share']:.0%} | {by_rows[8]['multiply_share']:.0%} | {by_rows[0]['multiply_share']:.0%}"
            )
            python = one["profile"]["python"]
            print(f"| {model.stem} | {depth} | {one['step_ms']:.1f} | {costs} | {shares} | {python:.1%} |", flush=True)
    print(f"\nLimits: {one['read_limit'] / 1e9:.0f} GB/s, {one['multiply_limit'] / 1e9:.0f} G multiply-adds a second")


def start_up(models: list[Path], args: argparse.Namespace) -> None:
    theirs = "llama.cpp's | with no repacking"
    print(f"\n| Model | File, MB | Peak memory, MB | {theirs} | First token, s | {theirs} |\n|---|" + "--:|" * 7)
    for model in models:
        warm(model)
        common = "-m", model, "-t", args.threads, "-c", 512, "-n", 8, "-p", "Once upon", "--temp", 0, "-no-cnv"
        completion = args.llama_cpp / "llama-completion"
        commands = [*FORERUN, "run"], [completion], [completion, "--no-repack"]
        rounds = [[run(*command, *common, "--no-display-prompt") for command in commands] for _ in range(args.rounds)]
        engines = list(zip(*rounds, strict=True))
        memory = " | ".join(f"{median(done.peak_bytes for done in runs) / 1e6:.0f}" for runs in engines)
        seconds = " | ".join(f"{median(done.first_output_seconds for done in runs):.2f}" for runs in engines)
        print(f"| {model.stem} | {model.stat().st_size / 1e6:.0f} | {memory} | {seconds} |", flush=True)


def draw(results: dict[tuple[Case, str], dict[str, float]], models: list[Path], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, test in zip(figure.subplots(1, 2), ("prefill", "decoding"), strict=True):
        rows = [results[Case(model), test] for model in models]
        for place, engine in enumerate(rows[0]):
            places = [index + 0.18 * (place - (len(rows[0]) - 1) / 2) for index in range(len(models))]
            bars = axes.bar(places, [row[engine] for row in rows], 0.18, label=engine, color=COLOURS[place])
            axes.bar_label(bars, fmt="%.0f", fontsize="small")
        labels = [f"{model.stem}\n{lead(row):.2f}x" for model, row in zip(models, rows, strict=True)]
        axes.set_xticks(range(len(models)), labels)
        axes.set_xlabel("forerun against the fastest peer")
        axes.set_title(f"{test.capitalize()}, tokens a second")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.1)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, fontsize="small", frameon=False
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path, nargs="*", help="GGUF files; the first is also run at depth")
    add("--small", "--also", type=Path, nargs="*", default=[], help="further files, for prefill and decoding alone")
    add("--llama-cpp", type=Path, required=True, help="the folder of a native llama-bench and llama-completion")
    add("--ik", type=Path, help="the folder of ik_llama.cpp's native llama-bench")
    add("--ik-avx2", type=Path, help="the folder of the libraries in its AVX2 wheel, to compare with AVX2 forced")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--prefill-rounds", type=int, default=1)
    add("--short", action="store_true", help="leave out the run at depth, and the tables of steps and start-up")
    add("--chart", type=Path, help="the picture to write")
    args = parser.parse_args()
    if args.ik_avx2 and not args.ik:
        parser.error("--ik-avx2 needs --ik")
    if args.chart and not args.models:
        parser.error("--chart needs a model")

    cases = [*map(Case, args.models + args.small), *(Case(model, DEEP) for model in args.models[:1] if not args.short)]
    results = compare(cases + [Case(model, avx2=True) for model in args.models if args.ik_avx2], args)
    if args.models and not args.short:
        steps(args.models, args)
        start_up(args.models, args)
    if args.chart:
        draw(results, args.models, args.chart)


if __name__ == "__main__":
    main()
