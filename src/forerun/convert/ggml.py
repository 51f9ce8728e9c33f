"""Llama models in the formats before GGUF: GGML, GGMF and GGJT. Their tensors are copied as they are."""

import logging
import math
import re
import struct
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from gguf import GGMLQuantizationType as WeightType
from gguf import TokenType
from numpy.typing import NDArray

from forerun.convert.folder import require
from forerun.convert.source import ModelPlan, new_writer
from forerun.convert.writing import PlannedTensor
from forerun.errors import InputError, ModelError

log = logging.getLogger(__name__)

_MAGICS = {b"lmgg": "GGML", b"fmgg": "GGMF", b"tjgg": "GGJT"}
# The types whose blocks each version lays out as GGUF does.
_KEPT_TYPES = {
    **dict.fromkeys(("GGML", "GGMF v1", "GGJT v1"), "F32 F16"),
    "GGJT v2": "F32 F16 Q5_0 Q5_1",
    "GGJT v3": "F32 F16 Q5_0 Q5_1 Q4_0 Q4_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K",
}
_ALIGNMENT = 32  # of GGJT's tensors
_LONGEST_STRING = 4096
_LARGEST_COUNT = 1 << 20  # of tokens, layers or a row's values

# Each module's name in GGUF, and its shape.
_MODULES = {
    "tok_embeddings": ("token_embd", "vocabulary width"),
    "norm": ("output_norm", "width"),
    "output": ("output", "vocabulary width"),
}
_LAYER_MODULES = {
    "attention_norm": ("attn_norm", "width"),
    "attention.wq": ("attn_q", "width width"),
    "attention.wk": ("attn_k", "keys width"),
    "attention.wv": ("attn_v", "keys width"),
    "attention.wo": ("attn_output", "width width"),
    "ffn_norm": ("ffn_norm", "width"),
    "feed_forward.w1": ("ffn_gate", "hidden width"),
    "feed_forward.w2": ("ffn_down", "width hidden"),
    "feed_forward.w3": ("ffn_up", "hidden width"),
}


@dataclass(frozen=True)
class GgmlOverrides:
    """What these formats leave out."""

    gqa: int | None = None  # query heads for each key head; None takes it from the shapes
    eps: float | None = None
    context_length: int | None = None


def read_ggml(path: Path, name: str, given: GgmlOverrides) -> ModelPlan:
    require(path)
    with path.open("rb") as file:
        reader = _Reader(file, path)
        vocabulary, width, _, heads, layers, _, file_type = reader.numbers("<7I")
        if not all(0 < count <= _LARGEST_COUNT for count in (vocabulary - 2, width, heads, layers)) or width % heads:
            sizes = f"{vocabulary} tokens, {layers} layers, a width of {width} and {heads} heads"
            raise ModelError(f"the header is damaged, or is not a llama model's: it gives {sizes}")
        tokens = [reader.token(index) for index in range(vocabulary)]
        found = reader.tensors()

    head_width = width // heads
    hidden = _rows(found, "layers.0.feed_forward.w1.weight")
    keys = _rows(found, "layers.0.attention.wk.weight")
    if given.gqa and keys * given.gqa != width:
        raise InputError(f"--gqa {given.gqa} does not fit {keys} rows of keys for {width} of queries: leave it out")
    tensors = _renamed(found, layers, {"vocabulary": vocabulary, "width": width, "hidden": hidden, "keys": keys})
    if keys % head_width or width % keys:
        raise ModelError(f"{keys} rows of keys do not fit {heads} heads of width {head_width}")
    if given.eps is None:
        log.warning("the file has no epsilon, so 5e-6 is used: give --eps 1e-6 for LLaMA 1, or 1e-5 for Llama 2")

    writer = new_writer("llama", "model", name)
    writer.add_vocab_size(vocabulary)
    writer.add_block_count(layers)
    writer.add_context_length(given.context_length or 2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(keys // head_width)
    writer.add_layer_norm_rms_eps(given.eps or 5e-6)
    writer.add_rope_dimension_count(head_width)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_vocabulary(writer, tokens)
    labels = {kind.value: re.sub("^(ALL|MOSTLY)_", "", kind.name) for kind in gguf.LlamaFileType}
    return ModelPlan(writer, tensors, [path], labels.get(file_type, "mixed"))


def _rows(found: dict[str, PlannedTensor], name: str) -> int:
    if name not in found:
        raise ModelError(f"the file lacks tensor {name}: it is cut short, or is not a llama model")
    return found[name].shape[0]


def _renamed(found: dict[str, PlannedTensor], layers: int, sizes: dict[str, int]) -> list[PlannedTensor]:
    """The tensors under GGUF's names. Names one that is missing, misshapen or unknown."""
    unused, tensors = dict(found), []
    for layer in chain([None], range(layers)):
        old, new, modules = (
            ("", "", _MODULES) if layer is None else (f"layers.{layer}.", f"blk.{layer}.", _LAYER_MODULES)
        )
        for module, (target, axes) in modules.items():
            _rows(found, name := f"{old}{module}.weight")
            tensor, shape = unused.pop(name), tuple(sizes[axis] for axis in axes.split())
            if tensor.shape != shape:
                cause = "the file is damaged, or is one part of several"
                raise ModelError(f"tensor {name} has shape {list(tensor.shape)}, not {list(shape)}: {cause}")
            tensors.append(PlannedTensor(f"{new}{target}.weight", shape, tensor.read, tensor.type))
    if unused:
        raise ModelError(f"unknown tensor {min(unused)!r:.80}")
    return tensors


def _add_vocabulary(writer: gguf.GGUFWriter, tokens: list[tuple[bytes, float]]) -> None:
    """The file holds what each token prints as. The spellings and types follow from Llama's order of tokens."""
    fixed = [(b"<unk>", TokenType.UNKNOWN), (b"<s>", TokenType.CONTROL), (b"</s>", TokenType.CONTROL)]
    if len(tokens) >= len(fixed) + 256 and tokens[len(fixed) + ord("A")][0] == b"A":
        fixed += [(b"<0x%02X>" % byte, TokenType.BYTE) for byte in range(256)]
    spelled = fixed + [
        (text.replace(b" ", "▁".encode()), TokenType.NORMAL) if text else (b"<control%d>" % index, TokenType.CONTROL)
        for index, (text, _) in enumerate(tokens)
        if index >= len(fixed)
    ]
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([text for text, _ in spelled])
    writer.add_token_types([kind for _, kind in spelled])
    writer.add_token_scores([score for _, score in tokens])
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


class _Reader:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._size = file, path, path.stat().st_size
        magic = file.read(4)
        if magic == b"GGUF":
            raise InputError(f"{path} is a GGUF file already; `forerun quantize` changes its type")
        if magic not in _MAGICS:
            raise InputError(f"{path} is no GGML, GGMF or GGJT file; for a checkpoint or an adapter, name its folder")
        self._format = "GGML" if magic == b"lmgg" else f"{_MAGICS[magic]} v{self.numbers('<I')[0]}"
        if self._format not in _KEPT_TYPES:
            raise ModelError(f"{self._format} is not supported, only {', '.join(_KEPT_TYPES)}")

    def numbers(self, layout: str) -> tuple[Any, ...]:
        data = self._file.read(struct.calcsize(layout))
        if len(data) < struct.calcsize(layout):
            raise ModelError("the file is cut short")
        return struct.unpack(layout, data)

    def token(self, index: int) -> tuple[bytes, float]:
        text = self._string(*self.numbers("<I"))
        # The first format has no scores, but SentencePiece numbers its pieces in their order.
        return text, -float(index) if self._format == "GGML" else self.numbers("<f")[0]

    def tensors(self) -> dict[str, PlannedTensor]:
        tensors: dict[str, PlannedTensor] = {}
        while self._file.tell() < self._size:
            tensor = self._tensor()
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelError(f"tensor {tensor.name!r:.80} appears twice")
        return tensors

    def _tensor(self) -> PlannedTensor:
        axes, name_length, code = self.numbers("<3I")
        if axes not in (1, 2):
            raise ModelError(f"the file is damaged, or is not a llama model: a tensor has {axes} dimensions")
        shape = self.numbers(f"<{axes}I")[::-1]
        name = self._string(name_length).decode(errors="replace")
        kind = {kind.value: kind.name for kind in WeightType}.get(code, f"number {code}")
        if kind not in _KEPT_TYPES[self._format].split():
            raise ModelError(f"tensor {name!r:.80} has type {kind}, which GGUF does not store as {self._format} did")
        block, block_bytes = gguf.GGML_QUANT_SIZES[WeightType[kind]]
        if not all(shape) or shape[-1] % block:
            raise ModelError(f"tensor {name!r:.80} has shape {list(shape)}, which {kind} cannot hold")
        start, size = self._file.tell(), math.prod(shape) // block * block_bytes
        start += -start % _ALIGNMENT if self._format.startswith("GGJT") else 0
        if start + size > self._size:
            raise ModelError(f"the file is cut short inside tensor {name!r:.80}")
        self._file.seek(start + size)
        return PlannedTensor(name, shape, partial(_read, self._path, start, size, shape[0]), WeightType[kind])

    def _string(self, length: int) -> bytes:
        if length > _LONGEST_STRING:
            raise ModelError(f"the file is damaged, or is not a llama model: a name or token has {length:,} bytes")
        return bytes(*self.numbers(f"{length}s"))


def _read(path: Path, start: int, size: int, rows: int, part: slice) -> NDArray[np.uint8]:
    begin, end = size * part.start // rows, size * part.stop // rows
    return np.fromfile(path, np.uint8, end - begin, offset=start + begin)
