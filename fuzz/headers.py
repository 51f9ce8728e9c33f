"""Changes a GGUF header a field at a time. Most changes of single bytes would end at the parser, far from a model."""

import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType

import forerun
from forerun.formats.gguf_header import Header, TensorEntry, read_header

_SOURCE = "".join(path.read_text() for path in sorted(Path(forerun.__file__).parent.rglob("*.py")))
# The keys that the product asks for, so that those which no seed has are tried too.
_MODEL_KEYS = sorted(set(re.findall(r'parameters\.(?:size|count|pattern|flag|numbers?|text)\(\s*"([\w.]+)"', _SOURCE)))
_OTHER_KEYS = sorted(set(re.findall(r'"((?:tokenizer|general|split)\.[\w.]+)"', _SOURCE)))

_WHOLE = [-1, 0, 1, 2, 3, 4, 7, 8, 16, 31, 32, 33, 64, 96, 128, 320, 4096, 2**24, 2**31 - 1, 2**32, 2**63 - 1]
_REAL = [-1.0, 0.0, 5e-324, 1e-38, 0.5, 1.0, 1.0000001, 8.0, 1e38, 1e308, math.inf, math.nan]
_WORDS = ["", " ", "\0", "\udcff", "▁", "a b", "yarn", "none", "longrope", "llama", "gpt2", "gemma4", "bert", "t5"]
_DTYPES = {"?": "BOOL", "f": "FLOAT32", "d": "FLOAT64", "B": "UINT8", "b": "INT8", "i": "INT32", "I": "UINT32"}


def mutated(data: bytes, random: Random, mutate_bytes: Callable[[bytes], bytes]) -> bytes:
    """The changed header alone, with its tensors laid end to end."""
    header = read_header(data)  # type: ignore[arg-type]
    for _ in range(random.choice((1, 1, 2, 4))):
        if header.tensors and random.random() < 0.3:
            _change_tensor(header.tensors, random)
        else:
            _change_key(header.metadata, random, mutate_bytes)
    return packed(header)


def packed(header: Header) -> bytes:
    parts, offset = [struct.pack("<4sIQQ", b"GGUF", 3, len(header.tensors), len(header.metadata))], 0
    parts += (_string(key) + struct.pack("<I", _kind(value)) + _value(value) for key, value in header.metadata.items())
    for name, (kind, shape, *_) in header.tensors.items():
        parts.append(_string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset))
        block, block_bytes = GGML_QUANT_SIZES[kind]
        offset = (offset + math.prod(shape) // block * block_bytes + 31) // 32 * 32 % 2**64
    data = b"".join(parts)
    return data + bytes(-len(data) % 32)


def _change_key(keys: dict[str, Any], random: Random, mutate_bytes: Callable[[bytes], bytes]) -> None:
    own = f"{keys.get('general.architecture')}.{random.choice(_MODEL_KEYS)}"
    key = random.choice([own, random.choice(_OTHER_KEYS), *random.choices([*keys] or [own], k=3)])
    if random.random() < 0.1:
        keys.pop(key, None)
    elif key in keys and random.random() < 0.85:
        keys[key] = _like(keys[key], random, mutate_bytes)
    else:
        examples = [1, 1, 1.0, 1.0, True, "a", ["a"], np.ones(4, "i"), np.ones(4, "f"), [np.ones(1, "i"), ["a"]]]
        keys[key] = _like(random.choice(examples), random, mutate_bytes)


def _like(value: Any, random: Random, mutate_bytes: Callable[[bytes], bytes]) -> Any:
    """Another value of the same type."""
    match value:
        case bool():
            return random.random() < 0.5
        case int():
            return random.choice([*_WHOLE, value // 2, value % 2**32 + 1, value % 2**32 * 2])
        case float():
            return random.choice(_REAL)
        case str() if random.random() < 0.5:
            return random.choice(_WORDS)
        case str():
            return mutate_bytes(value.encode(errors="surrogateescape")).decode(errors="surrogateescape")
    if not len(value) or random.random() < 0.2:
        return value[: random.randint(0, len(value))]
    at = random.randrange(len(value))
    if isinstance(value, list):
        return [*value[:at], _like(value[at], random, mutate_bytes), *value[at + 1 :]]
    if random.random() < 0.2:
        return value.astype(random.choice([*_DTYPES]))
    value = value.copy()
    value[at] = np.array(_like(value[at].item(), random, mutate_bytes)).astype(value.dtype)
    return value


def _change_tensor(tensors: dict[str, TensorEntry], random: Random) -> None:
    name = random.choice([*tensors])
    entry, size = tensors[name], random.choice(_WHOLE[1:17])
    match random.randrange(6):
        case 0:
            del tensors[name]
        case 1:
            tensors[name] = entry._replace(type=random.choice([*GGML_QUANT_SIZES]))
        case 2:
            tensors[name] = entry._replace(shape=random.choice([entry.shape[1:], (1, *entry.shape), entry.shape[::-1]]))
        case 3:
            tensors[name.replace(".weight", ".bias")] = entry._replace(shape=entry.shape[:-1] or entry.shape)
        case _:  # one size changes in this tensor, or in all so that they still agree
            old = random.choice(entry.shape or (0,))
            for other in random.choice([[name], [*tensors]]):
                shape = tuple(size if length == old else length for length in tensors[other].shape)
                tensors[other] = tensors[other]._replace(shape=shape)


def _kind(value: Any) -> GGUFValueType:
    names = {bool: "BOOL", int: "INT64", float: "FLOAT64", str: "STRING"}
    return GGUFValueType[names.get(type(value), "ARRAY")]


def _value(value: Any) -> bytes:
    match value:
        case bool():
            return bytes([value])
        case int():
            return (value % 2**64).to_bytes(8, "little")
        case float():
            return struct.pack("<d", value)
        case str():
            return _string(value)
        case list():
            return struct.pack("<IQ", _kind(value[0] if value else ""), len(value)) + b"".join(map(_value, value))
    value = value if value.dtype.char in _DTYPES else value.astype("i")
    return struct.pack("<IQ", GGUFValueType[_DTYPES[value.dtype.char]], len(value)) + bytes(value.tobytes())


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data
