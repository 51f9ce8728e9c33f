"""Granite 4.0-H: Granite with Mamba-2 in the layers that have no key heads."""

from forerun.graph.ops import Op
from forerun.models.blocks import Block
from forerun.models.granite import HYBRID_CLASS, Granite, GraniteCheckpoint, attends_everywhere
from forerun.models.lazy import LazyTensor
from forerun.models.mamba2 import MAMBA_NAMES, adapt_mamba, mamba, mamba_metadata
from forerun.models.recurrent import layer_types
from forerun.models.settings import Metadata, Settings


class GraniteHybridCheckpoint(GraniteCheckpoint):
    classes = (HYBRID_CLASS,)
    names = {**GraniteCheckpoint.names, **MAMBA_NAMES}

    @classmethod
    def fits(cls, settings: Settings) -> bool:
        return not attends_everywhere(settings)

    def metadata(self) -> Metadata:
        attending = "attention", "full_attention"  # as transformers 4 and 5 name them
        kinds = layer_types(self, "mamba", "linear_attention", *attending) or ["mamba"] * self.layers
        kv_heads = [self.kv_heads * (kind in attending) for kind in kinds]
        return super().metadata() | mamba_metadata(self) | {"attention.head_count_kv": kv_heads}

    def adapt(self, name: str, tensor: LazyTensor) -> LazyTensor:
        return adapt_mamba(self, name, super().adapt(name, tensor))


class GraniteHybrid(Granite):
    checkpoint = GraniteHybridCheckpoint

    def attention(self, block: Block, x: Op) -> Op:
        return super().attention(block, x) if block.kv_heads else mamba(self, block, x)
