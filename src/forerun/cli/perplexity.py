"""`forerun perplexity`: how well a model predicts a text, another model, or the answers to tasks."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from forerun.api.loading import load, resolved
from forerun.cli.foreign import add_foreign_options
from forerun.cli.loading import add_engine_options, plain_options
from forerun.cli.options import add_model_option, at_least
from forerun.cli.prompts import add_prompt_options, read_prompt
from forerun.errors import InputError
from forerun.evaluation import divergence, hellaswag, winogrande
from forerun.evaluation.choices import Task, score_tasks
from forerun.evaluation.estimates import Estimate
from forerun.evaluation.likelihood import predictions
from forerun.evaluation.logits_file import SavedLogits, saving
from forerun.runtime import Runtime

log = logging.getLogger(__name__)

Figures = dict[str, Any]
_CONTEXT = 512


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser)
    add_engine_options(parser)
    add_prompt_options(parser, escape=False)
    add_foreign_options(parser)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("-c", "--ctx-size", type=at_least(4), metavar="N", help="tokens in a chunk, or most in a task (512)")
    add("--chunks", type=at_least(-1), metavar="N", help="most chunks to score (-1: all)")
    spellings = "--kl-divergence-base", "--save-all-logits"
    add(*spellings, type=Path, metavar="FILE", help="save the predictions there; --kl-divergence reads them")
    mode("--kl-divergence", action="store_true", help="compare the predictions with saved ones")
    mode("--hellaswag", action="store_true", help="score the HellaSwag tasks in -f")
    mode("--winogrande", action="store_true", help="score the Winogrande tasks in -f")
    add("--hellaswag-tasks", type=at_least(1), metavar="N", help="how many to draw (400)")
    add("--winogrande-tasks", type=at_least(0), metavar="N", help="how many to draw (0: all)")
    add("--json", action="store_true", help="write the result to stdout as JSON")


def run(args: argparse.Namespace) -> None:
    modes: dict[str, tuple[Callable[[argparse.Namespace], Figures], set[str]]] = {
        "hellaswag": (_hellaswag, {"hellaswag_tasks"}),
        "winogrande": (_winogrande, {"winogrande_tasks"}),
        "kl_divergence": (_divergence, {"chunks", "kl_divergence_base"}),
        "perplexity": (_perplexity, {"chunks", "kl_divergence_base"}),
    }
    mode = next((name for name in modes if vars(args).get(name)), "perplexity")
    measure, own = modes[mode]
    for option in sorted({option for _, options in modes.values() for option in options} - own):
        if getattr(args, option) is not None:
            raise InputError(f"--{option} does not go with a run that measures {mode}".replace("_", "-"))
    if args.chunks == 0:
        raise InputError("--chunks must be -1 or at least 1")
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        figures = measure(args)
    if args.json:
        print(json.dumps(figures))


def _perplexity(args: argparse.Namespace) -> Figures:
    text, size = _text(args), args.ctx_size or _CONTEXT
    runtime = _load(args, size)
    tokens = runtime.tokenizer.encode(text, add_special=True, parse_special=False)
    if len(tokens) < 2 * size:
        raise InputError(f"the text has {len(tokens)} tokens, but a context of {size} needs at least {2 * size}")
    chunks = _limited([tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)], args)
    log.info("perplexity: calculating perplexity over %d chunks, n_ctx=%d", len(chunks), size)

    losses: list[float] = []
    path = args.kl_divergence_base
    with runtime.context() as context, saving(path, chunks, len(runtime.tokenizer)) if path else nullcontext() as save:
        for number, chunk in enumerate(chunks, 1):
            for token, row in predictions(context, chunk, _bos(runtime)):
                losses.append(-float(row[token]))
                if save:
                    save(row)
            print(f"[{number}]{np.exp(sum(losses) / len(losses)):.4f},", end="", flush=True)
    perplexity, error = Estimate.mean(losses).exp()
    print(f"\nFinal estimate: PPL = {perplexity:.4f} +/- {error:.5f}")
    return {"perplexity": perplexity, "error": error, "chunks": len(chunks), "n_ctx": size, "scored": len(losses)}


def _divergence(args: argparse.Namespace) -> Figures:
    if not (path := args.kl_divergence_base):
        raise InputError("--kl-divergence needs the file of a base model's logits: name it with --kl-divergence-base")
    base = SavedLogits(path)
    if args.file or args.prompt or args.ctx_size not in (None, base.chunk_size):
        log.warning("-f, -p and -c have no effect: %s holds the text, in chunks of %d", path, base.chunk_size)
    runtime = _load(args, base.chunk_size)
    if base.vocab_size != (size := len(runtime.tokenizer)):
        raise InputError(f"{path} is for a vocabulary of {base.vocab_size} tokens, but the model has {size}")

    chunks, comparison = _limited(base.chunks, args), divergence.KLDivergenceStats()
    print(divergence.HEADING)
    with runtime.context() as context:
        for index, chunk in enumerate(chunks):
            for (token, row), saved in zip(predictions(context, chunk, _bos(runtime)), base.rows(index), strict=True):
                comparison.add(token, row, saved)
            print(comparison.progress(index + 1), flush=True)
    print("", *comparison.report(), sep="\n")
    return comparison.figures() | {"chunks": len(chunks), "n_ctx": base.chunk_size}


def _hellaswag(args: argparse.Namespace) -> Figures:
    questions, right = hellaswag.select(hellaswag.read(_text(args)), args.hellaswag_tasks or 400), 0
    for count, (task, scores) in enumerate(_answers(args, questions), 1):
        right += scores.index(max(scores)) == task.answer
        low, high = hellaswag.interval(right, count)
        if count == 1:
            print(hellaswag.HEADING)
        print(f"{count}\t{right / count:.8%}\t[{low:.4%}, {high:.4%}]", flush=True)
    return {"accuracy": right / count, "interval": [low, high], "correct": right, "tasks": count}


def _winogrande(args: argparse.Namespace) -> Figures:
    questions, marks = winogrande.select(winogrande.read(_text(args)), args.winogrande_tasks or 0), []
    for task, (first, second) in _answers(args, questions):
        choice = 0 if first > second else 1
        marks.append(choice == task.answer)
        scores = f"{first:10.6f}  {second:10.6f}  {choice + 1}  {task.answer + 1}"
        print(f"{len(marks)}\t{100 * sum(marks) / len(marks):.4f}\t{scores}", flush=True)
    accuracy, error = Estimate.mean(marks)
    print(f"\nFinal Winogrande score({len(marks)} tasks): {100 * accuracy:.4f} +/- {100 * error:.4f}")
    return {"accuracy": accuracy, "error": error, "correct": sum(marks), "tasks": len(marks)}


def _answers(
    args: argparse.Namespace, questions: list[hellaswag.Question] | list[winogrande.Question]
) -> Iterator[tuple[Task, list[float]]]:
    if not questions:
        raise InputError("the file holds no tasks")
    runtime = _load(args, args.ctx_size or _CONTEXT)
    encode = partial(runtime.tokenizer.encode, add_special=True, parse_special=False)
    tasks = [question.task(encode) for question in questions]
    with runtime.context() as context:
        yield from zip(tasks, score_tasks(context, tasks, runtime.n_ctx), strict=True)


def _text(args: argparse.Namespace) -> str:
    if (text := read_prompt(args)) is None:
        raise InputError("no text was given: name a file with -f")
    return text


def _load(args: argparse.Namespace, n_ctx: int) -> Runtime:
    return load(args.model, resolved(plain_options(args, n_ctx)))


def _limited(chunks: list[list[int]], args: argparse.Namespace) -> list[list[int]]:
    return chunks if args.chunks in (None, -1) else chunks[: args.chunks]


def _bos(runtime: Runtime) -> int | None:
    return runtime.tokenizer.bos if runtime.tokenizer.add_bos else None
