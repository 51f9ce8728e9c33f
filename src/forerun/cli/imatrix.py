"""`forerun imatrix`: which of each matrix's columns matter on a sample of text, by llama-imatrix's method."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun import hub
from forerun.api.loading import load, resolved
from forerun.cli.foreign import add_foreign_options
from forerun.cli.loading import add_engine_options, plain_options
from forerun.cli.options import add_model_option, at_least, list_of
from forerun.cli.prompts import add_prompt_options, read_prompt
from forerun.errors import InputError
from forerun.formats.atomic import check_output
from forerun.formats.gguf import GGUFFile, Tensor
from forerun.quantize.importance import Importance
from forerun.quantize.importance_files import read_importance, write_importance
from forerun.text import Tokenizer

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256  # each has its logits, so that it passes through the last layer too


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_option(parser, required=False)
    add_engine_options(parser)
    add_prompt_options(parser, escape=False)
    add_foreign_options(parser)
    add = parser.add_argument
    add("-o", "--output", "--output-file", type=Path, default=Path("imatrix.gguf"), help="default: imatrix.gguf")
    add("--output-format", type=str.lower, choices=("gguf", "dat"), default="gguf", help="dat is the older one")
    add("--in-file", type=list_of(Path), action="extend", default=[], metavar="FILE,...", help="matrices to add in")
    add("-c", "--ctx-size", type=at_least(1), default=512, metavar="N", help="tokens in a chunk (512)")
    add("--chunks", type=at_least(-1), default=-1, metavar="N", help="most chunks to read (-1: all)")
    add("--chunk", "--from-chunk", type=at_least(0), default=0, metavar="N", help="chunks to skip first (0)")
    add("--parse-special", action="store_true", help="read control tokens in the text as such")
    add("--process-output", action="store_true", help="include the output matrix")
    add("-ofreq", "--output-frequency", type=at_least(1), default=10, metavar="N", help="save every N chunks (10)")
    add("--save-frequency", type=at_least(0), default=0, metavar="N", help="keep a copy, FILE.at_K, every N chunks")
    add("--no-ppl", action="store_true", help=argparse.SUPPRESS)  # perplexity is never computed here


def run(args: argparse.Namespace) -> None:
    text = read_prompt(args)
    if text is None and not args.in_file:
        raise InputError("no text was given: name a file with -f, or matrices to merge with --in-file")
    if text is not None and args.model is None:
        raise InputError("no model was given: name one with -m")
    model = None if text is None else GGUFFile(hub.resolve(args.model))
    inputs = [
        *args.in_file,
        *filter(None, [args.file, args.model and Path(args.model)]),
        *(model.paths if model else ()),
    ]
    earlier = Importance(args.ctx_size)
    for path in args.in_file:
        earlier.merge(read_importance(path, args.ctx_size))

    def save(path: Path, *parts: Importance) -> None:
        total = Importance(args.ctx_size)
        for part in parts:
            total.merge(part)
        check_output(path, inputs)
        write_importance(total, path, dat=args.output_format == "dat")

    check_output(args.output, inputs)
    seen = Importance(args.ctx_size)
    if model and text is not None:
        if args.in_file:
            earlier.for_model({name: tensor.shape for name, tensor in model.tensors.items()})  # before the long run
        seen.datasets.append(str(args.file or "prompt"))
        for total in _measure(model, text, seen, args):
            if seen.chunks % args.output_frequency == 0 and seen.chunks < total:
                save(args.output, earlier, seen)
                log.info("saved %d of %d chunks", seen.chunks, total)
            if args.save_frequency and seen.chunks % args.save_frequency == 0:
                save(Path(f"{args.output}.at_{seen.chunks}"), earlier, seen)
    save(args.output, earlier, seen)
    if idle := sum(int((squares.counts == 0).sum()) for squares in seen.tensors.values()):
        log.warning("%d expert matrices met no token, so their columns count alike; use more text", idle)
    print(args.output)


def _measure(model: GGUFFile, text: str, seen: Importance, args: argparse.Namespace) -> Iterator[int]:
    """Adds one chunk after another to `seen`, and yields after each how many there will be."""

    def observe(weight: Tensor, inputs: NDArray[np.float32], experts: NDArray[np.intp] | None) -> None:
        is_output = weight.name in ("output.weight", "token_embd.weight")
        if weight.name.startswith("blk.") or (is_output and args.process_output):
            seen.observe(weight.name, weight.shape, inputs, experts)

    runtime = load(model.path, resolved(plain_options(args, args.ctx_size)), observer=observe)
    chunks = _chunks(runtime.tokenizer, text, args)
    log.info("imatrix: reading %d chunks of %d tokens", len(chunks), args.ctx_size)
    for chunk in chunks:
        with runtime.context() as context:
            sequence, batch = context.sequence(), context.batch()
            for first in range(0, len(chunk), _ROWS_AT_ONCE):
                batch.add(sequence, chunk[first : first + _ROWS_AT_ONCE], output="all")
                context.decode(batch)
                context.commit(sequence, len(batch))
                batch.clear()
            context.truncate(sequence, 0)  # or the whole text would stay in the prefix cache
        seen.chunks += 1
        yield len(chunks)


def _chunks(tokenizer: Tokenizer, text: str, args: argparse.Namespace) -> list[list[int]]:
    size, tokens = args.ctx_size, tokenizer.encode(text, add_special=True, parse_special=args.parse_special)
    if args.chunks == 0:
        raise InputError("--chunks must be -1 or at least 1")
    if len(tokens) < (needed := (args.chunk + 1) * size):
        raise InputError(f"the text has {len(tokens)} tokens, but {needed} are needed for a chunk of {size}")
    starts = range(args.chunk * size, len(tokens) - size + 1, size)[: args.chunks if args.chunks > 0 else None]
    opening = [tokenizer.bos] if tokenizer.add_bos and tokenizer.bos is not None else []
    return [opening + tokens[start + len(opening) : start + size] for start in starts]
