"""The options that choose a drafter."""

import argparse
from pathlib import Path

from forerun.cli.options import at_least
from forerun.drafting.options import DraftOptions
from forerun.errors import InputError

_SPEC_TYPES = {
    "none": "off",
    "ngram-cache": "ngram-cache",
    **dict.fromkeys(("ngram-simple", "ngram-mod", "ngram-map-k", "ngram-map-k4v", "draft", "draft-simple"), "auto"),
}


def _method(types: str) -> str:
    names = set(types.lower().split(","))
    if unknown := names - set(_SPEC_TYPES):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of {', '.join(_SPEC_TYPES)}")
    methods = {_SPEC_TYPES[name] for name in names} - {"off"}
    return "auto" if "auto" in methods else min(methods, default="off")


def add_draft_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculation").add_argument
    add("--draft", type=str.lower, choices=("auto", "off", "ngram-cache"), help="how to guess ahead (auto)")
    add("--spec-type", type=_method, metavar="TYPE,...", help="llama.cpp's names for --draft")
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
    method = args.draft or args.spec_type or "auto"
    if args.spec_type not in (None, method):
        raise InputError(f"--draft {args.draft} and --spec-type, which means {args.spec_type}, contradict each other")
    return DraftOptions(
        method, args.spec_draft_n_max, args.model_draft, args.lookup_cache_static, args.lookup_cache_dynamic
    )
