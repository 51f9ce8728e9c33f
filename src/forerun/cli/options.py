"""Options that several commands share, in llama.cpp's spellings."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forerun.llm import LLM


def at_least(lowest: int) -> Callable[[str], int]:
    """An argparse type for whole numbers from `lowest` up."""

    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, not {text}")
        return int(text)

    return integer


def add_model_option(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument(
        *("-m", "--model", "-hf", "--hf-repo"),
        required=required,
        help="a GGUF file, a Hugging Face folder, or org/repo[:QUANT]",
    )


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    """The model, and the options of `load` other than the context size."""
    add_model_option(parser)
    add = parser.add_argument
    add("-t", "--threads", type=at_least(-1), default=-1, metavar="N", help="default: the cores that we may use")
    add("-ub", "--ubatch-size", type=at_least(1), default=512, metavar="N", help="most tokens in a step (512)")
    for flag, part in ("k", "keys"), ("v", "values"):
        spellings = f"-ct{flag}", f"--cache-type-{flag}"
        add(*spellings, type=str.lower, choices=("f32", "f16", "q8_0"), default="f16", help=f"cached {part} (f16)")
    add("-cram", "--cache-ram", type=at_least(1), metavar="MiB", help="cap on the KV pool (half of free memory)")
    add(
        "--repack",
        action=argparse.BooleanOptionalAction,
        help="keep the weights in memory in the kernels' layout (default: as many as fit)",
    )


def load(args: argparse.Namespace, **options: Any) -> "LLM":
    """The model that `add_engine_options` describes."""
    from forerun.llm import LLM

    return LLM(
        args.model,
        threads=args.threads if args.threads > 0 else None,
        n_ubatch=args.ubatch_size,
        cache_type_k=args.cache_type_k,
        cache_type_v=args.cache_type_v,
        cache_ram=args.cache_ram,
        repack=args.repack,
        **options,
    )
