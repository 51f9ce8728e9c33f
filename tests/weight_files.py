"""GGUF files with the tensors and keys that quantisation looks at, and no vocabulary."""

import gguf
import numpy as np


def weight_file(path, architecture="llama", *, layers=2, width=256, rows=4, tied=False, experts=0, **keys):
    """The matrices have too few rows to be run. Keys are named as in `attention__head_count`."""
    writer = gguf.GGUFWriter(path, architecture)
    numbers = {"block_count": layers, "context_length": 64, "embedding_length": width, "feed_forward_length": width}
    numbers |= {"attention__head_count": 4, "attention__head_count_kv": 2}
    numbers |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    for key, value in (numbers | keys).items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key.replace('__', '.')}", value)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)

    matrix = rows, width
    attention = ["attn_q", "attn_k", "attn_v"] if architecture == "llama" else ["attn_qkv"]
    layer = {f"{name}.weight": matrix for name in (*attention, "attn_output")} | {"attn_norm.weight": (width,)}
    if experts:
        layer |= {f"ffn_{name}_exps.weight": (experts, *matrix) for name in ("gate", "up", "down")}
        layer |= {"ffn_gate_inp.weight": (experts, width), "ffn_down_exps.bias": (experts, width)}
    else:
        layer |= {"ffn_up.weight": matrix, "ffn_down.weight": matrix}
    shapes = {"token_embd.weight": matrix} | ({} if tied else {"output.weight": matrix})
    shapes |= {"position_embd.weight": matrix} if architecture == "gpt2" else {}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, (0.05 * random.standard_t(6, shape)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
