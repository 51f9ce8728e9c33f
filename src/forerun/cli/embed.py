"""`forerun embed`: a vector for each line of a text, or a cross-encoder's score for each."""

import argparse
import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator

import numpy as np

from forerun.cli.adjustments import add_adjustment_options, adjustments
from forerun.cli.foreign import add_foreign_options
from forerun.cli.options import add_backend_options, at_least, backend_options
from forerun.cli.process import add_process_options, apply_process_options
from forerun.cli.prompts import add_prompt_options, expand_escapes, read_prompt, read_text
from forerun.drafting.options import DraftOptions
from forerun.embedding import HIGHEST_NORM, POOLINGS, Embedder
from forerun.errors import InputError
from forerun.formats.text import STDIN
from forerun.graph.ops import Floats
from forerun.media.options import MediaOptions
from forerun.runtime import Runtime

log = logging.getLogger(__name__)


def norm(text: str) -> int:
    if not -1 <= int(text) <= HIGHEST_NORM:
        raise argparse.ArgumentTypeError(f"must be from -1 to {HIGHEST_NORM}, not {text}")
    return int(text)


def add_pooling_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("embeddings").add_argument
    add("--pooling", type=str.lower, choices=POOLINGS, help="default: the model's")
    add("--embd-normalize", type=norm, default=2, metavar="N", help="-1: none; 0: to 16 bits; or a p-norm (2)")


def configure(parser: argparse.ArgumentParser) -> None:
    add_backend_options(parser)
    add_prompt_options(parser, escape=False)
    add = parser.add_argument
    add("-c", "--ctx-size", type=at_least(0), default=0, metavar="N", help="most tokens in an input (0: the model's)")
    add("--embd-separator", default="\n", metavar="TEXT", help="between inputs (a line break); blank ones are skipped")
    add_pooling_options(parser)
    formats = "raw", "array", "json", "json+"
    add("--embd-output-format", choices=formats, default="raw", help="json+ adds cosine similarities (raw)")
    add("--truncate", action="store_true", help="cut an input that is too long")
    add("--query", metavar="TEXT", help="rank the inputs against this, with a cross-encoder")
    add_adjustment_options(parser)
    add_process_options(parser)
    add_foreign_options(parser)


def run(args: argparse.Namespace) -> None:
    apply_process_options(args)
    if args.query is not None and args.embd_output_format == "json+":
        raise InputError("scores have no cosine similarities: use --embd-output-format json with --query")
    texts = _read_inputs(args)
    options = backend_options(args, args.ctx_size)
    runtime = Runtime(args.model, options, DraftOptions("off"), adjustments(args), media=MediaOptions(False))
    embedder, started = Embedder(runtime, args.pooling), time.perf_counter()
    if args.query is not None:
        readings = embedder.pairs(args.query, texts, truncate=args.truncate)
        rows = (np.array([score], np.float32) for score in embedder.scores(readings) if score is not None)
    elif embedder.pooling == "rank":
        raise InputError("this model ranks documents: give --query, or choose another --pooling")
    else:
        readings = embedder.inputs(texts, "input", truncate=args.truncate)
        results = embedder.vectors(readings, args.embd_normalize)
        rows = (row for result in results if result is not None for row in np.atleast_2d(result))
    sys.stdout.writelines(_formatted(rows, args.embd_output_format))
    tokens, seconds = sum(len(reading.tokens) for reading in readings), time.perf_counter() - started
    log.info("%d inputs, %d tokens, %.2f s (%.0f tokens per second)", len(texts), tokens, seconds, tokens / seconds)


def _read_inputs(args: argparse.Namespace) -> list[str]:
    if (text := read_prompt(args)) is None:
        if sys.stdin.isatty():
            raise InputError("give the texts with -p or -f, or on standard input")
        text = read_text(STDIN)
        text = expand_escapes(text) if args.escape else text
    separator = expand_escapes(args.embd_separator)
    if texts := [part for part in (text.split(separator) if separator else [text]) if part.strip()]:
        return texts
    raise InputError("there is no text to embed")


def _formatted(rows: Iterable[Floats], kind: str) -> Iterator[str]:
    """Row by row, with nine digits, which give a float32 back exactly."""

    def numbers(row: Floats, between: str) -> str:
        return between.join(["%.9g"] * len(row)) % tuple(row.tolist())

    if kind == "raw":
        yield from (numbers(row, " ") + "\n" for row in rows)
        return
    kept = list(rows) if kind == "json+" else []
    yield "[" if kind == "array" else '{"object": "list", "data": ['
    for index, row in enumerate(kept or rows):
        vector = f"[{numbers(row, ',')}]"
        entry = vector if kind == "array" else f'{{"object": "embedding", "index": {index}, "embedding": {vector}}}'
        yield ",\n" * bool(index) + entry
    if kept:
        units = np.array(kept, np.float64)
        units /= np.maximum(np.linalg.norm(units, axis=1, keepdims=True), 1e-300)
        yield f'], "cosineSimilarity": {json.dumps((units @ units.T).round(7).tolist())}}}\n'
    else:
        yield "]\n" if kind == "array" else "]}\n"
