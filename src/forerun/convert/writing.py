"""Encoding tensors and streaming them into a GGUF file."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as WeightType
from rich.console import Console
from rich.progress import Progress

from forerun.convert.plan import PlannedTensor
from forerun.errors import InputError, ModelError

OUTTYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
SLAB_VALUES = 1 << 22  # 16 MB as floats; this, not the largest tensor, sets the memory that conversion needs


def parse_outtype(outtype: str) -> WeightType:
    if outtype.upper() not in OUTTYPES:
        raise InputError(f"safetensors cannot be converted to {outtype!r}; choose from {', '.join(OUTTYPES)}")
    return WeightType[outtype.upper()]


def write_model(writer: gguf.GGUFWriter, path: Path, tensors: Sequence[PlannedTensor], outtype: WeightType) -> None:
    """Writes the metadata that `writer` holds, and then the tensors."""
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if outtype == WeightType.F32 else f"MOSTLY_{outtype.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    types = [_stored_type(tensor.shape, outtype) for tensor in tensors]
    sizes = [math.prod(gguf.quant_shape_to_byte_shape(t.shape, kind)) for t, kind in zip(tensors, types, strict=True)]
    for tensor, kind, size in zip(tensors, types, sizes, strict=True):
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, raw_dtype=kind)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    # The writer takes only whole tensors, so their data is appended without it.
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    with path.open("ab") as file, progress:
        task = progress.add_task("converting", total=sum(sizes))
        writer.write_padding(file, file.tell())
        for tensor, kind, size in zip(tensors, types, sizes, strict=True):
            for slab in _encode(tensor, kind):
                progress.advance(task, file.write(slab))
            writer.write_padding(file, size)


def _stored_type(shape: tuple[int, ...], outtype: WeightType) -> WeightType:
    if len(shape) == 1:  # norms and biases are tiny, and every value passes through them
        return WeightType.F32
    block, _ = gguf.GGML_QUANT_SIZES[outtype]
    return WeightType.F16 if shape[-1] % block else outtype


def _encode(tensor: PlannedTensor, kind: WeightType) -> Iterator[bytes]:
    rows, step = tensor.shape[0], max(1, SLAB_VALUES // math.prod(tensor.shape[1:]))
    for start in range(0, rows, step):
        values = tensor.read(slice(start, min(start + step, rows)))
        largest = np.maximum(values.max(), -values.min())
        if not np.isfinite(largest):
            raise ModelError(f"the weights for {tensor.name} hold NaN or infinity")
        # The block types keep their scales and offsets as F16, so they share its range.
        if kind not in (WeightType.F32, WeightType.BF16) and largest > np.finfo(np.float16).max:
            raise ModelError(f"{tensor.name} holds {largest:g}, which is too large for {kind.name}; use BF16 or F32")
        with np.errstate(over="ignore", invalid="ignore"):  # a block of near-zeros has no finite inverse scale
            encoded = gguf.quantize(values, kind)
        yield encoded.tobytes()
