"""Random LoRA adapters and control vectors, in llama.cpp's layouts."""

import gguf
import numpy as np

from forerun.formats.gguf import GGUFFile


def _write(path, writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_lora(path, model, size, names=("attn_q", "attn_v", "ffn_gate", "ffn_down")):
    """Returns the change that it makes to each weight at a scale of 1. Its rank is 4 and its alpha 8."""
    file, random, tensors, changes = GGUFFile(model), np.random.default_rng(0), {}, {}
    for name, weight in file.tensors.items():
        if name.split(".")[-2] in names and name.endswith(".weight"):
            a, b = size * random.normal(size=(4, weight.shape[1])), size * random.normal(size=(weight.shape[0], 4))
            tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
            changes[name] = 8 / 4 * b @ a
    writer = gguf.GGUFWriter(path, file.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    _write(path, writer, tensors)
    return changes


def write_control_vector(path, layers, width, size):
    random = np.random.default_rng(1)
    directions = {f"direction.{layer}": size * random.normal(size=width) for layer in range(1, layers)}
    return _write(path, gguf.GGUFWriter(path, "controlvector"), directions)
