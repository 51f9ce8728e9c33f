"""`forerun perplexity`: how well a model predicts a text, by llama-perplexity's method."""

import argparse
import json
import logging
import sys

import numpy as np
from numpy.typing import NDArray

from forerun.cli.foreign import add_foreign_options
from forerun.cli.options import add_backend_options, at_least, backend_options
from forerun.cli.prompts import add_prompt_options, read_prompt
from forerun.drafting.options import DraftOptions
from forerun.errors import InputError, ModelError
from forerun.runtime import Runtime

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 256  # rows of logits, so that memory does not grow with the context


def configure(parser: argparse.ArgumentParser) -> None:
    add_backend_options(parser)
    add_prompt_options(parser, escape=False)
    add_foreign_options(parser)
    add = parser.add_argument
    add("-c", "--ctx-size", type=at_least(4), default=512, metavar="N", help="tokens in a chunk (512)")
    add("--chunks", type=at_least(-1), default=-1, metavar="N", help="most chunks to score (-1: all)")
    add("--json", action="store_true", help="write the result to stdout as JSON")


def run(args: argparse.Namespace) -> None:
    text, size = read_prompt(args), args.ctx_size
    if text is None:
        raise InputError("no text was given: name a file with -f")
    if args.chunks == 0:
        raise InputError("--chunks must be -1 or at least 1")
    runtime = Runtime(args.model, backend_options(args, size), DraftOptions("off"))
    tokenizer = runtime.tokenizer
    tokens = tokenizer.encode(text, add_special=True, parse_special=False)
    if len(tokens) < 2 * size:
        raise InputError(f"the text has {len(tokens)} tokens, but a context of {size} needs at least {2 * size}")
    chunks = len(tokens) // size if args.chunks < 0 else min(len(tokens) // size, args.chunks)
    log.info("perplexity: calculating perplexity over %d chunks, n_ctx=%d", chunks, size)

    progress = sys.stderr if args.json else sys.stdout
    scored, total, squares = 0, 0.0, 0.0
    for index in range(chunks):
        chunk = tokens[index * size : (index + 1) * size]
        if tokenizer.add_bos and tokenizer.bos is not None:
            chunk[0] = tokenizer.bos
        losses = _losses(runtime, chunk)
        scored, total, squares = scored + len(losses), total + losses.sum(), squares + (losses**2).sum()
        print(f"[{index + 1}]{np.exp(total / scored):.4f},", end="", file=progress, flush=True)
    print(file=progress)

    perplexity = float(np.exp(total / scored))
    error = float(perplexity * np.sqrt(max(squares / scored - (total / scored) ** 2, 0) / max(scored - 1, 1)))
    if args.json:
        print(json.dumps({"perplexity": perplexity, "error": error, "chunks": chunks, "n_ctx": size, "scored": scored}))
    else:
        print(f"Final estimate: PPL = {perplexity:.4f} +/- {error:.5f}")


def _losses(runtime: Runtime, chunk: list[int]) -> NDArray[np.float64]:
    """Minus the log-probability of each token in the chunk's second half. The first half is only context."""
    losses = []
    with runtime.context() as context:
        sequence, batch = context.sequence(), context.batch()
        for first in range(len(chunk) // 2, len(chunk) - 1, _SCORED_AT_ONCE):
            end = min(first + _SCORED_AT_ONCE, len(chunk) - 1)
            batch.add(sequence, chunk[len(sequence) : end], output=end - first)
            logits = context.decode(batch)[sequence]
            context.commit(sequence, len(batch))
            batch.clear()
            largest = logits.max(axis=1, keepdims=True)
            if not np.isfinite(largest).all():
                raise ModelError("the model gave NaN or infinite logits, so its weights are damaged")
            logits -= largest
            right = logits[np.arange(end - first), chunk[first + 1 : end + 1]]
            losses.append(np.log(np.exp(logits, out=logits).sum(axis=1, dtype=np.float64)) - right)
    return np.concatenate(losses)
