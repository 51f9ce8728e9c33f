"""Qwen3-Next: Qwen3.5 with experts, but with plain rope, and its recurrent heads in the checkpoint's order."""

import numpy as np

from forerun.models.lazy import LazyTensor
from forerun.models.qwen35moe import Qwen35Moe, Qwen35MoeCheckpoint
from forerun.models.settings import Metadata


class Qwen3NextCheckpoint(Qwen35MoeCheckpoint):
    classes = ("Qwen3NextForCausalLM",)
    names = {
        **Qwen35MoeCheckpoint.names,
        "linear_attn.in_proj_qkvz": ("attn_qkv", "attn_gate"),
        "linear_attn.in_proj_ba": "ssm_ba",
    }
    tokenizer_class = "Qwen2"
    grouped_heads = True

    def metadata(self) -> Metadata:
        self.settings.require("decoder_sparse_step", 1)
        self.settings.require("mlp_only_layers", [])
        metadata = super().metadata()
        del metadata["rope.dimension_sections"]
        return metadata

    def convert(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        if not name.endswith("in_proj_qkvz.weight"):
            return super().convert(name, tensor)
        # Each key head's query, key, values and gates are neighbours here. GGUF has all queries first, and so on.
        count = self.settings.count
        key_heads, key_size = count("linear_num_key_heads"), count("linear_key_head_dim")
        values = count("linear_num_value_heads") // key_heads * count("linear_value_head_dim")
        rows = np.arange(tensor.shape[0]).reshape(key_heads, 2 * (key_size + values))
        *mixed, gates = (part.ravel() for part in np.split(rows, np.cumsum([key_size, key_size, values]), axis=1))
        return dict(zip(self.rename(name), map(tensor.take, (np.concatenate(mixed), gates)), strict=True))


class Qwen3Next(Qwen35Moe):
    checkpoint = Qwen3NextCheckpoint
    rope_sections = None
