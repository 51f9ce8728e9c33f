"""Streaming tensors into a GGUF file or its shards, for conversion and quantisation alike."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as WeightType
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from forerun.backends.machine import usable_cores
from forerun.errors import InputError
from forerun.formats.atomic import check_output, replacing
from forerun.formats.weight_types import BLOCK_SIZES, StoredType
from forerun.quantize.encoding import Rows, encode_all
from forerun.quantize.recipes import Recipe, choose_types, parse_outtype

__all__ = ["PlannedTensor", "Recipe", "Split", "parse_outtype", "with_types", "write_header", "write_model"]

SLAB_VALUES = 1 << 22  # 16 MB as floats; this, not the largest tensor, sets the memory that writing needs
_MAX_SHARDS = 0xFFFF  # split.count has 16 bits


@dataclass(frozen=True)
class PlannedTensor:
    """`read` gives a run of the first axis, in the GGUF's order: as floats, or as uint8 if it is in `type` already."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[slice], NDArray[Any]]
    type: StoredType | None = None  # None leaves the choice to the recipe

    @property
    def size(self) -> int:
        """In bytes, once the type is known."""
        assert self.type is not None
        block, block_bytes = BLOCK_SIZES[self.type]
        return math.prod(self.shape) // block * block_bytes


@dataclass(frozen=True)
class Split:
    """Where one shard ends and the next begins. A limit of 0 is none, and a tensor is never cut."""

    max_bytes: int = 0
    max_tensors: int = 0
    counts: tuple[int, ...] = ()  # the tensors in each of the first shards; (0,) keeps the first for metadata alone

    def divide(self, tensors: Iterable[PlannedTensor]) -> list[list[PlannedTensor]]:
        rest = iter(tensors)
        shards = [list(islice(rest, count)) for count in self.counts]
        size = 0
        for index, tensor in enumerate(rest):
            if index == 0 or 0 < self.max_tensors <= len(shards[-1]) or 0 < self.max_bytes < size + tensor.size:
                shards.append([])
                size = 0
            shards[-1].append(tensor)
            size += tensor.size
        return shards or [[]]


def with_types(writer: gguf.GGUFWriter, tensors: Sequence[PlannedTensor], recipe: Recipe | None) -> list[PlannedTensor]:
    """Gives each tensor that names no type the recipe's, or F32."""
    metadata = {key: field.value for key, field in writer.kv_data[0].items()}
    types = choose_types(recipe, {tensor.name: tensor.shape for tensor in tensors}, metadata) if recipe else {}
    return [replace(t, type=types.get(t.name, WeightType.F32)) if t.type is None else t for t in tensors]


def write_model(
    writer: gguf.GGUFWriter,
    path: Path,
    tensors: Sequence[PlannedTensor],
    recipe: Recipe | None,
    split: Split | None = None,
    inputs: Iterable[Path] = (),
    *,
    importance: Mapping[str, NDArray[np.float32]] | None = None,
    threads: int | None = None,
) -> list[Path]:
    """Writes the metadata that `writer` holds and then the tensors, and returns the files, which appear together.

    Without a recipe the metadata is left as it is. No file of `inputs` is ever replaced.
    `importance` has a row for each matrix of a 2-D or 3-D tensor.
    """
    typed = with_types(writer, tensors, recipe)
    if recipe:
        _set(writer, gguf.Keys.General.FILE_TYPE, recipe.file_type, gguf.GGUFValueType.UINT32)
        _set(writer, gguf.Keys.General.QUANTIZATION_VERSION, gguf.GGML_QUANT_VERSION, gguf.GGUFValueType.UINT32)
    shards = (split or Split()).divide(typed)
    paths = _output_paths(path, len(shards), list(inputs))
    threads = threads or usable_cores()

    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    with progress, ExitStack() as renames:
        task = progress.add_task("writing", total=sum(tensor.size for tensor in typed))
        for index, shard in enumerate(shards):
            partial = renames.enter_context(replacing(paths[index]))
            header = _shard_header(writer, index, len(shards), len(typed))
            write_header(header, partial, shard)
            with partial.open("ab") as file:  # the header's writer takes only whole tensors
                header.write_padding(file, file.tell())
                runs = (run for t in shard for run in _runs(t, (importance or {}).get(t.name), header.data_alignment))
                with closing(encode_all(runs, threads)) as pieces:
                    for piece in pieces:
                        progress.advance(task, file.write(piece.data))
                file.flush()
                os.fsync(file.fileno())  # a full disk must show before any shard has its name
        # The first shard is renamed last, and an older one must not lead to a mixture of two models meanwhile.
        if len(paths) > 1:
            paths[0].unlink(missing_ok=True)
    return paths


def _output_paths(path: Path, count: int, inputs: Sequence[Path]) -> list[Path]:
    if count > _MAX_SHARDS:
        raise InputError(f"{count} shards are more than the {_MAX_SHARDS} that GGUF allows")
    stem = path.name.removesuffix(".gguf")
    paths = [path.parent / f"{stem}-{n + 1:05}-of-{count:05}.gguf" for n in range(count)] if count > 1 else [path]
    for output in paths:
        check_output(output, inputs)
    return paths


def _set(writer: gguf.GGUFWriter, key: str, value: int, kind: gguf.GGUFValueType) -> None:
    writer.kv_data[0][key] = gguf.GGUFValue(value, kind)  # `add_key_value` warns if the key is there


def _shard_header(first: gguf.GGUFWriter, index: int, count: int, tensors: int) -> gguf.GGUFWriter:
    """The model's metadata is in the first shard alone."""
    writer = first
    if index:
        writer = type(first)(None, first.arch)
        writer.kv_data[0].clear()
    if count > 1:
        _set(writer, gguf.Keys.Split.LLM_KV_SPLIT_NO, index, gguf.GGUFValueType.UINT16)
        _set(writer, gguf.Keys.Split.LLM_KV_SPLIT_COUNT, count, gguf.GGUFValueType.UINT16)
        _set(writer, gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, tensors, gguf.GGUFValueType.INT32)
    return writer


def write_header(writer: gguf.GGUFWriter, path: Path, tensors: Sequence[PlannedTensor]) -> None:
    for tensor in tensors:
        kind: Any = tensor.type  # the writer only stores its number, so it takes types that are newer than it
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, raw_dtype=kind)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _runs(tensor: PlannedTensor, importance: NDArray[np.float32] | None, alignment: int) -> Iterator[Rows]:
    """The tensor's rows a slab at a time, and then its padding."""
    assert tensor.type is not None
    if not tensor.size:
        return
    length = tensor.shape[0] if tensor.shape else 1
    step = max(1, SLAB_VALUES // math.prod(tensor.shape[1:])) if len(tensor.shape) > 1 else length
    for start in range(0, length, step):
        values = tensor.read(slice(start, min(start + step, length)))
        if importance is None or len(importance) == 1:
            columns = None if importance is None else importance[0]
            yield Rows(tensor.name, values.reshape(-1, values.shape[-1]), tensor.type, columns)
        else:
            yield from (Rows(tensor.name, m, tensor.type, importance[i]) for i, m in enumerate(values, start))
    if padding := -tensor.size % alignment:
        yield Rows(tensor.name, np.zeros((1, padding), np.uint8), tensor.type)
