"""The options that say how text is generated: sampling and drafting."""

import argparse
from pathlib import Path

from forerun.cli.options import at_least
from forerun.drafting.options import DraftOptions
from forerun.errors import InputError
from forerun.sampling.options import SamplingOptions

_SPEC_TYPES = {
    "none": "off",
    "ngram-cache": "ngram-cache",
    **dict.fromkeys(("ngram-simple", "ngram-mod", "ngram-map-k", "ngram-map-k4v", "draft", "draft-simple"), "auto"),
}


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument_group("sampling").add_argument, SamplingOptions()
    add("--temp", "--temperature", type=float, default=default.temperature, metavar="T", help="0 is greedy (0.8)")
    add("--top-k", type=int, default=default.top_k, metavar="N", help="0 is off (40)")
    add("--top-p", type=float, default=default.top_p, metavar="P", help="1 is off (0.95)")
    add("--min-p", type=float, default=default.min_p, metavar="P", help="0 is off (0.05)")
    add("-s", "--seed", type=int, default=-1, metavar="N", help="-1 is random (-1)")
    add("--ignore-eos", action="store_true", help="never choose a token that ends the text")


def sampling_options(args: argparse.Namespace) -> SamplingOptions:
    return SamplingOptions(args.temp, args.top_k, args.top_p, args.min_p, args.seed, args.ignore_eos)


def add_draft_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculation").add_argument
    add("--draft", type=str.lower, choices=("auto", "off", "ngram-cache"), help="how to guess ahead (auto)")
    add("--spec-type", type=str.lower, choices=_SPEC_TYPES, metavar="TYPE", help="llama.cpp's name for --draft")
    add(
        "--spec-draft-n-max",
        type=at_least(0),
        default=DraftOptions.longest,
        metavar="N",
        help="longest draft (%(default)s)",
    )
    add("-md", "--model-draft", "--spec-draft-model", metavar="MODEL", help="draft with a smaller model")
    add("-lcs", "--lookup-cache-static", type=Path, metavar="FILE", help="an n-gram index of a corpus")
    add("-lcd", "--lookup-cache-dynamic", type=Path, metavar="FILE", help="an n-gram cache that each run adds to")


def draft_options(args: argparse.Namespace) -> DraftOptions:
    method = args.draft or _SPEC_TYPES.get(args.spec_type, "auto")
    if method != _SPEC_TYPES.get(args.spec_type, method):
        raise InputError(f"--draft {args.draft} and --spec-type {args.spec_type} contradict each other")
    return DraftOptions(
        method, args.spec_draft_n_max, args.model_draft, args.lookup_cache_static, args.lookup_cache_dynamic
    )
