"""The options that say how tokens are chosen."""

import argparse
import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from forerun.cli.prompts import expand_escapes, read_text
from forerun.errors import InputError
from forerun.sampling.options import SAMPLERS, SamplingOptions

# A field of SamplingOptions: its flags, and its help.
_NUMBERS = {
    "temperature": ("--temp --temperature", "0 is greedy"),
    "top_k": ("--top-k", "0 is off"),
    "top_p": ("--top-p", "1 is off"),
    "min_p": ("--min-p", "0 is off"),
    "typical_p": ("--typical --typical-p", "1 is off"),
    "top_n_sigma": ("--top-n-sigma --top-nsigma", "-1 is off"),
    "xtc_probability": ("--xtc-probability", "of excluding the top choices"),
    "xtc_threshold": ("--xtc-threshold", "the chance that makes a top choice"),
    "dynatemp_range": ("--dynatemp-range", "how far entropy moves the temperature"),
    "dynatemp_exponent": ("--dynatemp-exp", "the power of the entropy"),
    "repeat_last_n": ("--repeat-last-n", "tokens that the penalties see; -1 is the context"),
    "repeat_penalty": ("--repeat-penalty", "1 is off"),
    "frequency_penalty": ("--frequency-penalty", "for each use of a token"),
    "presence_penalty": ("--presence-penalty", "for any use of a token"),
    "dry_multiplier": ("--dry-multiplier", "0 is off"),
    "dry_base": ("--dry-base", "growth for each repeated token"),
    "dry_allowed_length": ("--dry-allowed-length", "shorter repeats are free"),
    "dry_penalty_last_n": ("--dry-penalty-last-n", "tokens that DRY sees; -1 is the context"),
    "mirostat": ("--mirostat", "its version; 0 is off"),
    "mirostat_tau": ("--mirostat-ent", "the surprise to aim for, in bits"),
    "mirostat_eta": ("--mirostat-lr", "its learning rate"),
    "cfg_scale": ("--cfg-scale", "the strength of guidance; 1 is off"),
}


def _names(text: str) -> list[str]:
    return [name for name in text.split(";") if name]


def _letters(text: str) -> list[str]:
    names = {letter: name for name, letter in SAMPLERS.items()}
    if unknown := set(text) - set(names):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of the letters {''.join(names)}")
    return [names[letter] for letter in text]


def _bias(text: str) -> tuple[int, float]:
    if not (found := re.fullmatch(r"(\d{1,10})([+-](?:inf|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?))", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(f"expected ID+BIAS or ID-BIAS, not {text!r}")
    return int(found[1]), float(found[2])


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    add = group.add_argument
    for field in fields(SamplingOptions):
        if field.name in _NUMBERS:
            flags, meaning = _NUMBERS[field.name]
            kind = int if field.type is int else float
            add(*flags.split(), dest=field.name, type=kind, metavar="N", help=f"{meaning} ({field.default})")
    add("-s", "--seed", type=int, metavar="N", help="-1 is random (-1)")
    add("--ignore-eos", action="store_true", help="never choose a token that ends the text")
    add("--samplers", type=_names, metavar="NAMES", help=f"their order ({';'.join(SAMPLERS)})")
    add(
        "--sampling-seq",
        "--sampler-seq",
        type=_letters,
        dest="samplers",
        metavar="LETTERS",
        help="the same (edskypmxt)",
    )
    add("-l", "--logit-bias", type=_bias, action="append", metavar="ID±BIAS", help="repeatable; -inf bans the token")
    add("--dry-sequence-breaker", action="append", metavar="TEXT", help="repeatable; replaces the defaults; or none")
    add = group.add_mutually_exclusive_group().add_argument
    add("--grammar", metavar="GBNF", help="a grammar that the output must follow")
    add("--grammar-file", type=Path, metavar="FILE")
    add("-j", "--json-schema", dest="schema", metavar="JSON", help="a JSON schema that the output must follow")
    add("-jf", "--json-schema-file", type=Path, metavar="FILE")


def sampling_options(args: argparse.Namespace) -> SamplingOptions:
    """Checks the grammar too, so that a mistake in it shows before the model loads."""
    given: dict[str, Any] = {field.name: getattr(args, field.name, None) for field in fields(SamplingOptions)}
    if breakers := args.dry_sequence_breaker:
        given["dry_sequence_breakers"] = [
            expand_escapes(text) if args.escape else text for text in breakers if text != "none"
        ]
    if args.grammar_file:
        given["grammar"] = read_text(args.grammar_file) + "\n"
    if (schema := read_text(args.json_schema_file) if args.json_schema_file else args.schema) is not None:
        try:
            given["json_schema"] = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the JSON schema is not JSON: {error}") from None
        if given["json_schema"] is None:
            raise InputError("the JSON schema must be an object, not null")
    options = SamplingOptions(**{name: value for name, value in given.items() if value is not None})
    if options.constrained:
        from forerun.sampling.grammar import compile_grammar

        compile_grammar(options)
    return options
