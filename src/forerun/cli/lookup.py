"""`forerun lookup create`, `merge` and `stats`: make n-gram caches, add them up, and score them on a text."""

import argparse
import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import wrap_file

from forerun import hub
from forerun._lookup import Table
from forerun.cli.foreign import add_foreign_options, add_idle_options
from forerun.cli.options import add_model_option, at_least, rounded_context
from forerun.cli.prompts import add_prompt_options, expand_escapes, read_prompt
from forerun.drafting.cache_files import (
    Format,
    VocabularyId,
    check_replaceable,
    destination,
    locked,
    merge_caches,
    write_cache,
)
from forerun.drafting.corpus import count_corpus, read_corpus
from forerun.drafting.replay import replay
from forerun.drafting.tiers import Tiers
from forerun.errors import InputError
from forerun.formats.gguf import GGUFFile
from forerun.formats.text import STDIN, display_name, open_bytes
from forerun.text import Tokenizer

log = logging.getLogger(__name__)

_STATIC = ("-lcs", "--lookup-cache-static")


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add_action(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    create = add_action("create", "index a corpus as a static cache")
    create.set_defaults(action=_create)
    add_model_option(create)
    add_prompt_options(create)
    create.add_argument(*_STATIC, dest="output", type=Path, required=True, metavar="FILE", help="the cache to write")
    _add_output_options(create)
    add_idle_options(create, "-c --ctx-size", "the corpus is indexed whole")

    merge = add_action("merge", "add up the counts of caches")
    merge.set_defaults(action=_merge)
    merge.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help="a cache of forerun or llama.cpp")
    merge.add_argument("output", type=Path, metavar="OUTPUT", help="the cache to write")
    _add_output_options(merge)

    stats = add_action("stats", "replay a text and report how much of it is drafted")
    stats.set_defaults(action=_stats)
    add_model_option(stats)
    add_prompt_options(stats)
    stats.add_argument(*_STATIC, dest="static", type=Path, metavar="FILE", help="a static cache")
    stats.add_argument(
        "-lcd", "--lookup-cache-dynamic", dest="dynamic", type=Path, metavar="FILE", help="a dynamic cache (only read)"
    )
    stats.add_argument(
        "-c", "--ctx-size", type=at_least(0), default=0, metavar="N", help="tokens per request (default 0: the model's)"
    )
    stats.add_argument("--spec-draft-n-max", type=at_least(0), default=16, metavar="N", help="draft limit (default 16)")
    stats.add_argument("--json", action="store_true", help="write the report to stdout as JSON")
    for action in create, stats:
        add_idle_options(action, "-t --threads -tb --threads-batch -b --batch-size -ub --ubatch-size", "no model runs")
        add_foreign_options(action)


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=[str(name) for name in Format],
        default=Format.FORERUN,
        help="of the output (default forerun)",
    )
    parser.add_argument(
        "--max-memory",
        type=at_least(1),
        default=4096,
        metavar="MIB",
        help="the most that the counts may take before rare keys are dropped (default 4096)",
    )


def run(args: argparse.Namespace) -> None:
    args.action(args)


def _create(args: argparse.Namespace) -> None:
    output = destination(args.output)
    if args.file and args.file.exists() and output.exists() and output.samefile(args.file):
        raise InputError(f"the cache would replace its own corpus, {args.file}")
    check_replaceable(output)
    tokenizer = Tokenizer(GGUFFile(hub.resolve(args.model)))
    text = _stream_file(args.file, args.escape) if args.file else [_whole_text(args)]
    table = count_corpus(text, tokenizer, _max_bytes(args))
    _write(output, table, VocabularyId.of(len(tokenizer), tokenizer.fingerprint), args)


def _merge(args: argparse.Namespace) -> None:
    output = destination(args.output)
    check_replaceable(output)
    with locked(output) if output in map(Path.resolve, args.inputs) else nullcontext():  # a model may be adding to it
        _write(output, *merge_caches(args.inputs, _max_bytes(args)), args)


def _stats(args: argparse.Namespace) -> None:
    text = _whole_text(args)
    model = GGUFFile(hub.resolve(args.model))
    tokenizer = Tokenizer(model)
    context = args.ctx_size or model.get(f"{model.get('general.architecture', str)}.context_length", int)
    context = rounded_context(context)
    tokens, fingerprint = tokenizer.encode(text, add_special=True, parse_special=True), tokenizer.fingerprint

    start = time.perf_counter()
    tiers = Tiers(len(tokenizer), fingerprint, static=args.static, dynamic=args.dynamic)
    load_seconds = time.perf_counter() - start
    result = replay(tiers, tokens, context, args.spec_draft_n_max)

    report = {
        "n_draft": args.spec_draft_n_max,
        "n_predict": len(tokens) - len(tokens) % context,
        "n_drafted": result.drafted,
        "t_draft_flat_ms": 1e3 * load_seconds,
        "t_draft_ms": 1e3 * result.seconds,
        "t_draft_us_per_token": _ratio(1e6 * result.seconds, result.drafted),
        "t_draft_tokens_per_second": _ratio(result.drafted, result.seconds),
        "n_accept": result.accepted,
        "accept_percent": _ratio(100 * result.accepted, result.drafted),
    }
    if args.json:
        print(json.dumps(report))
    else:
        print(_REPORT.format_map(report), file=sys.stderr)


_REPORT = """\
n_draft      = {n_draft}
n_predict    = {n_predict}
n_drafted    = {n_drafted}
t_draft_flat = {t_draft_flat_ms:.2f} ms
t_draft      = {t_draft_ms:.2f} ms, {t_draft_us_per_token:.2f} us per token, \
{t_draft_tokens_per_second:.2f} tokens per second
n_accept     = {n_accept}
accept       = {accept_percent:.3f}%"""


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def _max_bytes(args: argparse.Namespace) -> int:
    return min(int(args.max_memory) << 20, sys.maxsize)


def _whole_text(args: argparse.Namespace) -> str:
    text = read_prompt(args)
    if text is None:
        raise InputError("no text was given: name a file with -f")
    return text


def _stream_file(path: Path, escape: bool) -> Iterator[str]:
    with open_bytes(path) as raw:
        size = 0 if path == STDIN else path.stat().st_size  # a pipe has no size to show progress against
        console = Console(stderr=True)
        hidden = not (size and console.is_terminal)
        with wrap_file(raw, size, description="Indexing", console=console, disable=hidden) as file:
            for piece in read_corpus(file, display_name(path)):
                yield expand_escapes(piece) if escape else piece


def _write(output: Path, table: Table, vocabulary: VocabularyId, args: argparse.Namespace) -> None:
    write_cache(output, table, vocabulary, Format(args.format))
    if table.forgotten_keys:
        log.warning("dropped %d rare keys to stay within --max-memory %d", table.forgotten_keys, args.max_memory)
    log.info("wrote %d keys to %s (%.1f MB)", len(table), args.output, output.stat().st_size / 1e6)
