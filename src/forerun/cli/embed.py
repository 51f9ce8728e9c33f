"""`forerun embed`: a vector for each line of a text, or a cross-encoder's score for each."""

import argparse
import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator

import numpy as np

from forerun.api.load_options import ContextOptions, ModelOptions
from forerun.api.model import Model
from forerun.api.options import EmbedOptions
from forerun.api.requests import EmbedRequest
from forerun.cli.flags import add_options, given_options
from forerun.cli.foreign import add_foreign_options
from forerun.cli.loading import add_engine_options, plain_options
from forerun.cli.options import add_model_option, named_model
from forerun.cli.process import add_process_options, apply_process_options
from forerun.cli.prompts import add_prompt_options, expand_escapes, piped_text, read_prompt
from forerun.errors import InputError
from forerun.graph.ops import Floats

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser, words="MODEL")
    add_prompt_options(parser, escape=False)
    add = add_options(parser, EmbedOptions, "embeddings").add_argument
    add("--embd-separator", default="\n", metavar="TEXT", help="between inputs (a line break); blank ones are skipped")
    formats = "raw", "array", "json", "json+"
    add("--embd-output-format", choices=formats, default="raw", help="json+ adds cosine similarities (raw)")
    add("--query", metavar="TEXT", help="rank the inputs against this, with a cross-encoder")
    add_options(parser, ContextOptions, "context")
    add_engine_options(parser)
    add_options(parser, ModelOptions, "adapters and rope")
    add_process_options(parser)
    add_foreign_options(parser)


def run(args: argparse.Namespace) -> None:
    apply_process_options(args)
    name, options = named_model(args), given_options(args, EmbedOptions)
    if args.query is not None and args.embd_output_format == "json+":
        raise InputError("scores have no cosine similarities: use --embd-output-format json with --query")
    texts = _read_inputs(args)
    model, started = Model(name, plain_options(args, getattr(args, "n_ctx", 0))), time.perf_counter()
    if args.query is None and model.can_rank and options.get("pooling", "rank") == "rank":
        raise InputError("this model ranks documents: give --query, or choose another --pooling")
    results = model.submit(EmbedRequest(texts, options, args.query, "input" if args.query is None else "documents"))
    rows = (row for result in results for row in np.atleast_2d(result.values))
    sys.stdout.writelines(_formatted(rows, args.embd_output_format))
    tokens, seconds = results.tokens, time.perf_counter() - started
    log.info("%d inputs, %d tokens, %.2f s (%.0f tokens per second)", len(texts), tokens, seconds, tokens / seconds)


def _read_inputs(args: argparse.Namespace) -> list[str]:
    if (text := read_prompt(args)) is None:
        if (text := piped_text()) is None:
            raise InputError("give the texts with -p or -f, or on standard input")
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
