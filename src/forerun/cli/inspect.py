"""`forerun inspect`: a GGUF file's metadata and tensors, in gguf-dump's layout."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from forerun import hub
from forerun.formats.gguf import GGUFFile

_PREVIEW_ITEMS = 6
_PREVIEW_CHARACTERS = 60


def configure(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("name", nargs="?", metavar="MODEL", help="a GGUF file, a checkpoint folder or org/repo[:QUANT]")
    model.add_argument("-m", "--model", "-hf", help="the same, as an option")
    parser.add_argument("--no-tensors", action="store_true", help="show only the metadata")
    parser.add_argument("--json", action="store_true", help="print JSON, with strings in full")
    parser.add_argument("--json-array", action="store_true", help="print JSON, with arrays in full too")


def run(args: argparse.Namespace) -> None:
    file = GGUFFile(hub.resolve(args.name if args.model is None else args.model), as_written=True)
    if args.json or args.json_array:
        print(json.dumps(_report(file, tensors=not args.no_tensors, arrays=args.json_array)))
        return
    lines = chain(_metadata_lines(file), () if args.no_tensors else _tensor_lines(file))
    sys.stdout.buffer.writelines(f"{line}\n".encode() for line in lines)  # UTF-8 whatever the locale


def _fields(file: GGUFFile) -> list[tuple[str, str, Any]]:
    return [
        ("GGUF.version", "UINT32", file.version),
        ("GGUF.tensor_count", "UINT64", len(file.tensors)),
        ("GGUF.kv_count", "UINT64", len(file.metadata)),
        *((key, file.value_types[key], value) for key, value in file.metadata.items()),
    ]


def _metadata_lines(file: GGUFFile) -> Iterator[str]:
    fields = _fields(file)
    yield f"* Dumping {len(fields)} key/value pair(s)"
    for number, (key, kind, value) in enumerate(fields, 1):
        count = len(value) if isinstance(value, list | np.ndarray) else 1
        yield f"{number:7}: {kind:10} | {count:8} | {_inert(key)} = {_preview(value)}"


def _tensor_lines(file: GGUFFile) -> Iterator[str]:
    yield f"* Dumping {len(file.tensors)} tensor(s)"
    for number, (name, tensor) in enumerate(file.tensors.items(), 1):
        extents = ", ".join(f"{extent:5}" for extent in (*reversed(tensor.shape), 1, 1, 1, 1)[:4])
        yield f"{number:7}: {math.prod(tensor.shape):10} | {extents} | {tensor.type.name:7} | {_inert(name)}"


def _preview(value: Any) -> str:
    if isinstance(value, list | np.ndarray):
        items = [_preview(item) for item in value[:_PREVIEW_ITEMS]]
        return f"[{', '.join(items)}{', ...' if len(value) > _PREVIEW_ITEMS else ''}]"
    if isinstance(value, str) and len(value) > _PREVIEW_CHARACTERS:
        value = value[: _PREVIEW_CHARACTERS - 3] + "..."
    return repr(value.item() if isinstance(value, np.generic) else value)


def _inert(name: str) -> str:
    """A file's author chose the name, so it must not be able to steer the terminal."""
    return name if name.isprintable() else repr(name)


def _report(file: GGUFFile, *, tensors: bool, arrays: bool) -> dict[str, Any]:
    metadata = {}
    for index, (key, kind, value) in enumerate(_fields(file)):
        field: dict[str, Any] = {"index": index, "type": kind}
        if is_array := isinstance(value, list | np.ndarray):
            field |= {"type": "ARRAY", "array_types": [kind.strip("[]")], "length": len(value)}
        if arrays or not is_array:
            field["value"] = _json_value(value)
        metadata[key] = field
    listed = {
        name: {"index": index, "shape": tensor.shape[::-1], "type": tensor.type.name}
        for index, (name, tensor) in enumerate(file.tensors.items() if tensors else ())
    }
    return {"filename": str(file.path), "endian": "LITTLE", "metadata": metadata, "tensors": listed}


def _json_value(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        return [_json_value(item) for item in (value if isinstance(value, list) else value.tolist())]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN
