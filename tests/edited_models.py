"""Copies of a GGUF file with some keys or tensors changed."""

import gguf
import numpy as np


def edited(source, target, keys=None, tensors=None):
    """A value of None drops the key or tensor. A tensor is an array of floats, or (bytes by row, type)."""
    keys, tensors = keys or {}, tensors or {}
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(
        target, keys.get("general.architecture") or reader.fields["general.architecture"].contents()
    )
    for name, field in reader.fields.items():
        if name not in keys and name != "general.architecture" and not name.startswith("GGUF."):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for name, value in keys.items():
        if value is not None and name != "general.architecture":
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in ({t.name: (t.data, t.tensor_type) for t in reader.tensors} | tensors).items():
        if tensor is not None:
            data, kind = tensor if isinstance(tensor, tuple) else (np.asarray(tensor, np.float32), None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
