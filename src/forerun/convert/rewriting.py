"""A GGUF model as the source of another: its metadata with the value types intact, and its tensors in new types."""

import mmap
import struct
from collections.abc import Mapping
from functools import partial
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as WeightType
from gguf import GGUFValueType as ValueType
from numpy.typing import NDArray

from forerun.convert.writing import PlannedTensor, Split
from forerun.errors import InputError
from forerun.formats.gguf import GGUFFile, Tensor
from forerun.formats.gguf_header import read_header
from forerun.formats.weight_types import BLOCK_SIZES, NewerType, StoredType
from forerun.quantize.encoding import FLOATS

_LAYOUT_KEYS = ("general.alignment", "general.file_type", "general.quantization_version")
_NUMBER_NAMES = {"u": "UINT", "i": "INT", "f": "FLOAT"}


class _CopyingWriter(gguf.GGUFWriter):
    """Also writes what a file may hold but the library refuses: empty arrays, and text that is not UTF-8."""

    def _pack_val(self, val: Any, vtype: ValueType, add_vtype: bool, sub_type: ValueType | None = None) -> bytes:
        if vtype == ValueType.STRING:
            return struct.pack("<I", vtype) * add_vtype + _string(val)
        if vtype != ValueType.ARRAY:
            return super()._pack_val(val, vtype, add_vtype)
        if isinstance(val, np.ndarray):
            name = _NUMBER_NAMES.get(val.dtype.kind)
            sub_type, items = ValueType[f"{name}{8 * val.itemsize}" if name else "BOOL"], val.tobytes()
        elif all(isinstance(item, str) for item in val):
            sub_type, items = sub_type or ValueType.STRING, b"".join(map(_string, val))
        else:
            sub_type, items = ValueType.ARRAY, b"".join(self._pack_val(item, vtype, False) for item in val)
        return struct.pack("<I", vtype) * add_vtype + struct.pack("<IQ", sub_type, len(val)) + items


def _string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return len(data).to_bytes(8, "little") + data


def copy_metadata(file: GGUFFile, changes: Mapping[str, object]) -> gguf.GGUFWriter:
    """A writer with all the keys but those about shards. A changed key keeps its type if the new value fits that."""
    writer = _CopyingWriter(None, file.architecture)
    writer.data_alignment = file.get(gguf.Keys.General.ALIGNMENT, int, gguf.GGUF_DEFAULT_ALIGNMENT)
    fields = writer.kv_data[0]
    for key, kind in file.value_types.items():
        if not key.startswith("split."):
            types = (ValueType.ARRAY, ValueType[kind[1:-1]]) if kind.startswith("[") else (ValueType[kind], None)
            fields[key] = gguf.GGUFValue(file.metadata[key], *types)
    for key, value in changes.items():
        if key in _LAYOUT_KEYS or key.startswith("split."):
            raise InputError(f"{key} describes how the tensors are stored, and cannot be overridden")
        kept = [fields[key].type] if key in fields and type(fields[key].value) is type(value) else []
        fields[key] = gguf.GGUFValue(value, _value_type(key, value, kept))
    return writer


def _value_type(key: str, value: object, preferred: list[ValueType]) -> ValueType:
    if isinstance(value, bool | str):
        return ValueType.get_type(value)
    usual = ("FLOAT32", "FLOAT64") if isinstance(value, float) else ("UINT32", "INT32", "INT64", "UINT64")
    for kind in (*preferred, *(ValueType[name] for name in usual)):
        limits = np.finfo(kind.name.lower()) if isinstance(value, float) else np.iinfo(kind.name.lower())
        if int(limits.min) <= value <= int(limits.max):  # type: ignore[operator]
            return kind
    raise InputError(f"the value {value} for {key} is out of range")


def with_new_types(file: GGUFFile, types: Mapping[str, WeightType]) -> list[PlannedTensor]:
    """The file's tensors in their order. Those that `types` does not change are copied."""
    tensors = []
    for name, tensor in file.tensors.items():
        holds_weights = tensor.type in (*FLOATS, NewerType.F8_E4M3) or is_quantized(tensor.type)
        kind = types.get(name, tensor.type) if holds_weights else tensor.type
        tensors.append(PlannedTensor(name, tensor.shape, partial(_read, tensor, kind), kind))
    return tensors


def is_quantized(kind: StoredType) -> bool:
    return BLOCK_SIZES[kind][0] > 1


def same_shards(file: GGUFFile) -> Split:
    counts = []
    for path in file.paths:
        with path.open("rb") as shard:  # the header's arrays hold on to the mapping, so it is left to close itself
            counts.append(len(read_header(mmap.mmap(shard.fileno(), 0, access=mmap.ACCESS_READ)).tensors))
    return Split(counts=tuple(counts))


def _read(tensor: Tensor, kind: StoredType, part: slice) -> NDArray[Any]:
    """Returns a copy, so that the file's pages can leave the resident set at once."""
    stored = tensor.data.reshape(*tensor.shape[:-1], -1)
    part = part if len(tensor.shape) > 1 else slice(None)
    values: NDArray[Any]
    if tensor.type in FLOATS:
        values = stored[part].copy().view(FLOATS[tensor.type])
    else:
        values = stored[part].copy() if kind == tensor.type else tensor.to_float(part)
    tensor.release()
    return values
