"""Baichuan 1 and 2: Llama, with ALiBi in place of rope in the 13B model."""

import numpy as np

from forerun.models.blocks import Architecture
from forerun.models.checkpoint import NAMES, Checkpoint
from forerun.models.lazy import LazyTensor

_SECOND_VOCABULARY = 125696  # all that tells Baichuan 2 from Baichuan 1 in a config


class BaichuanCheckpoint(Checkpoint):
    classes = ("BaichuanForCausalLM", "BaiChuanForCausalLM")
    names = {**NAMES, "self_attn.W_pack": ("attn_q", "attn_k", "attn_v")}
    interleave_rope = True

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        if name == "output.weight" and self.settings.count("vocab_size") == _SECOND_VOCABULARY:
            # Baichuan 2 scales each row of its head to length 1 as it runs.
            return tensor.map(lambda rows: rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12))
        return super().adapt(name, tensor)


class Baichuan(Architecture):
    checkpoint = BaichuanCheckpoint

    @property
    def alibi_bias(self) -> float:
        return 8.0 if self.layers == 40 else 0.0  # neither the config nor the GGUF says more than the size
