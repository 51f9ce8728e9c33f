"""`forerun quantize`: a GGUF model with its weights in other types, by llama-quantize's recipes."""

import argparse
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as WeightType
from numpy.typing import NDArray

from forerun.api.load_options import parse_metadata_entry
from forerun.cli.flags import argument_type
from forerun.cli.foreign import add_idle_options
from forerun.cli.prompts import read_text
from forerun.convert.rewriting import copy_metadata, is_quantized, same_shards, with_new_types
from forerun.convert.writing import PlannedTensor, write_model
from forerun.errors import InputError, ModelError
from forerun.formats.gguf import GGUFFile
from forerun.quantize.encoding import TYPES
from forerun.quantize.importance_files import read_importance
from forerun.quantize.recipes import RECIPES, Recipe, choose_types, parse_outtype

log = logging.getLogger(__name__)

_OPERANDS = "IN [OUT] TYPE [THREADS]"


def _type(text: str) -> WeightType:
    names = [kind.name for kind in TYPES]
    if text.upper() not in names:
        raise argparse.ArgumentTypeError(f"forerun cannot make the type {text!r}; choose from {', '.join(names)}")
    return WeightType[text.upper()]


def _pattern(text: str) -> tuple[re.Pattern[str], WeightType]:
    pattern, _, kind = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"expected PATTERN=TYPE, not {text!r:.80}")
    try:
        return re.compile(pattern, re.IGNORECASE), _type(kind)
    except (re.error, OverflowError) as error:
        raise argparse.ArgumentTypeError(f"{pattern!r:.80} is not a regular expression: {error}") from None


def _pattern_file(name: str) -> list[tuple[re.Pattern[str], WeightType]]:
    try:
        return [_pattern(word) for word in read_text(Path(name)).split()]
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"%(prog)s [options] {_OPERANDS}"
    add = parser.add_argument
    add("source", type=Path, metavar="IN", help="a GGUF file, or the first of its shards")
    add("operands", nargs="+", metavar="[OUT] TYPE [THREADS]", help=f"the types are {', '.join(RECIPES)} and COPY")
    add("--imatrix", type=Path, metavar="FILE", help="an importance matrix, in GGUF or the older format")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--include-weights", action="append", metavar="TEXT", help="use it only for names that hold TEXT")
    either("--exclude-weights", action="append", metavar="TEXT", help="do not use it for those")
    add("--allow-requantize", action="store_true", help="take weights that are quantised already, at a loss")
    add("--pure", action="store_true", help="give no tensor more bits than the others")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--leave-output-tensor", action="store_true", help="copy output.weight as it is")
    either("--output-tensor-type", type=_type, metavar="TYPE", help="for output.weight, or a tied embedding")
    add("--token-embedding-type", type=_type, metavar="TYPE", help="for the token embedding")
    add("--tensor-type", type=_pattern, action="append", default=[], metavar="PATTERN=TYPE", help="repeatable")
    add("--tensor-type-file", dest="tensor_type", type=_pattern_file, action="extend", metavar="FILE")
    entry = argument_type(parse_metadata_entry)
    add("--override-kv", type=entry, action="append", default=[], metavar="KEY=TYPE:VALUE", help="repeatable")
    add("--keep-split", action="store_true", help="write the same shards as the input has")
    add("--dry-run", action="store_true", help="list each tensor's type and size, and write nothing")
    add_idle_options(parser, "--max-buffer-size", "tensors are streamed in slabs of 16 MB")


def run(args: argparse.Namespace) -> None:
    outfile, outtype, threads = _operands(args.operands)
    recipe = _recipe(outtype, args)
    file = GGUFFile(args.source, as_written=True)
    if not file.tensors:
        raise ModelError(f"{file.path}: it has no tensors")
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    importance, notes = _importance(args, shapes)
    writer = copy_metadata(file, notes | dict(args.override_kv))
    metadata = {key: field.value for key, field in writer.kv_data[0].items()}
    types = choose_types(recipe, shapes, metadata, guided=bool(importance)) if recipe else {}
    tensors = with_new_types(file, types)
    if recipe:
        _warn(recipe, types, file, guided=bool(importance))
    if args.dry_run:
        for tensor in tensors:
            assert tensor.type is not None
            change = f"{file.tensors[tensor.name].type.name:>6} -> {tensor.type.name:6}"
            print(f"{ascii(tensor.name)[1:-1]:40} {change} {tensor.size / 2**20:9.2f} MiB")
        print(_summary(file, tensors))
        return
    for tensor in tensors:
        stored = file.tensors[tensor.name].type
        if is_quantized(stored) and tensor.type != stored and not args.allow_requantize:
            advice = "start from F16 or BF16, or accept the loss with --allow-requantize"
            raise InputError(f"{tensor.name} is {stored.name} already; {advice}")

    outfile = outfile or file.path.with_name(f"ggml-model-{recipe.name if recipe else 'COPY'}.gguf")
    split = same_shards(file) if args.keep_split else None
    inputs = [*file.paths, *filter(None, [args.imatrix])]
    paths = write_model(writer, outfile, tensors, recipe, split, inputs, importance=importance, threads=threads)
    log.info("%s", _summary(file, tensors))
    print(*paths, sep="\n")


def _operands(words: list[str]) -> tuple[Path | None, str, int | None]:
    """A type may be a number too, so two words are a type and threads only if the first names a type."""
    has_outfile = len(words) > 2 or (len(words) == 2 and not _names_type(words[0]))
    outtype, *rest = words[has_outfile:]
    if len(rest) > 1 or (rest and not re.fullmatch(r"-?\d{1,9}", rest[0])):
        raise InputError(f"expected {_OPERANDS}, but {rest[-1]!r} is not a number of threads")
    return Path(words[0]) if has_outfile else None, outtype, int(rest[0]) if rest and int(rest[0]) > 0 else None


def _names_type(word: str) -> bool:
    try:
        return word.upper() == "COPY" or bool(parse_outtype(word))
    except InputError:
        return False


def _recipe(outtype: str, args: argparse.Namespace) -> Recipe | None:
    departures = {
        "pure": args.pure,
        "leave_output": args.leave_output_tensor,
        "output_type": args.output_tensor_type,
        "embedding_type": args.token_embedding_type,
        "patterns": tuple(args.tensor_type),
    }
    if outtype.upper() != "COPY":
        return replace(parse_outtype(outtype), **departures)
    if args.imatrix or Recipe("", **departures) != Recipe(""):
        raise InputError("COPY changes no tensor, so it takes no importance matrix and no options about types")
    return None


def _importance(
    args: argparse.Namespace, shapes: dict[str, tuple[int, ...]]
) -> tuple[dict[str, NDArray[np.float32]], dict[str, object]]:
    """The importance of each tensor's columns, and the keys that record where it came from."""
    texts = args.include_weights or args.exclude_weights
    if not args.imatrix:
        if texts:
            raise InputError("--include-weights and --exclude-weights need --imatrix")
        return {}, {}
    importance = read_importance(args.imatrix)
    found = importance.for_model(shapes)
    if texts:
        found = {name: m for name, m in found.items() if any(t in name for t in texts) == bool(args.include_weights)}
    log.info("the importance matrix guides %d tensors", len(found))
    notes = {
        "file": args.imatrix.name,
        "dataset": next(iter(importance.datasets), ""),
        "entries_count": len(found),
        "chunks_count": importance.chunks,
    }
    return found, {f"quantize.imatrix.{key}": value for key, value in notes.items() if value}


def _warn(recipe: Recipe, types: dict[str, WeightType], file: GGUFFile, *, guided: bool) -> None:
    for pattern, _ in recipe.patterns:
        if not any(map(pattern.search, types)):
            log.warning("--tensor-type %s matches no tensor that can be quantised", pattern.pattern)
    if recipe.leave_output and "output.weight" not in file.tensors:
        log.warning("--leave-output-tensor has no effect: the embedding is the output; see --token-embedding-type")
    if recipe.base == WeightType.Q2_K and not guided:
        log.warning("%s loses much of a model without --imatrix", recipe.name)


def _summary(file: GGUFFile, tensors: Sequence[PlannedTensor]) -> str:
    before, after = sum(tensor.data.size for tensor in file.tensors.values()), sum(tensor.size for tensor in tensors)
    bits = 8 * after / max(sum(math.prod(tensor.shape) for tensor in tensors), 1)
    return f"{before / 2**20:.2f} MiB -> {after / 2**20:.2f} MiB, {bits:.2f} bits a weight"
