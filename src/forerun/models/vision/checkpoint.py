"""How a transformers checkpoint's vision encoder maps to a projector file. Keys and names are llama.cpp's."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import ClassVar

from forerun.errors import ModelError
from forerun.models.lazy import LazyTensor
from forerun.models.settings import Config, Metadata, Settings

# A module and its GGUF name. Within a layer, both leave out the layer.
NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "layer_norm1": "ln1",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "layer_norm2": "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "post_layernorm": "v.post_ln",
}
_NAME = re.compile(
    r"(?:model\.)?(?:(?:vision_(?:tower|model|embedder)|visual|connector|multi_modal_projector|embed_vision)\.)++"
    r"(?!head\.|.*position_ids)"
    r"(?:(?:(?:encoder|transformer)\.layers|blocks)\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<suffix>\.weight|\.bias|)",
    re.DOTALL,
)


class TowerCheckpoint:
    """As it stands, it spells SigLIP."""

    projector: ClassVar[str]  # the file's type
    classes: ClassVar[tuple[str, ...]]
    names: ClassVar[Mapping[str, str]] = NAMES
    defaults: ClassVar[Config] = {}
    activations: ClassVar[tuple[str, ...]] = ("gelu_pytorch_tanh",)
    wraps_any_model: ClassVar[bool] = False  # so the text model's class follows from text_config
    token_rows: ClassVar[Mapping[str, str]] = {}  # tensors that are a token's row of the text model's embedding

    def __init__(self, config: Config, processor: Config) -> None:
        """`processor` holds the settings of the image processor."""
        self.outer, self.processor = Settings(config), Settings(processor)
        self.settings = self.outer.section("vision_config", self.defaults)

    @classmethod
    def fits(cls, config: Config) -> bool:
        listed = config.get("architectures")
        return isinstance(listed, list) and bool(listed) and listed[0] in cls.classes

    def metadata(self) -> Metadata:
        """Under GGUF's keys less "clip."."""
        settings, text = self.settings, self.outer.section("text_config")
        settings.require("hidden_activation", *self.activations)
        activation = settings.get("hidden_activation", self.activations[0])
        sizes = {"image_size": "image_size", "patch_size": "patch_size", "embedding_length": "hidden_size"}
        sizes |= {"feed_forward_length": "intermediate_size", "block_count": "num_hidden_layers"}
        vision = settings.counts(sizes | {"attention.head_count": "num_attention_heads"})
        vision["attention.layer_norm_epsilon"] = settings.number("rms_norm_eps", 1e-6)
        vision["projection_dim"] = text.count("hidden_size", self.outer.get("hidden_size", 4096))
        for key in "image_mean", "image_std":
            if not (values := self.processor.items(key, 3, Real)):
                raise ModelError(f"preprocessor_config.json is missing, or lacks {key}")
            vision[key] = list(map(float, values))
        flags: Metadata = {"use_gelu": activation.startswith("gelu"), "use_silu": activation == "silu"}
        own = {f"vision.{key}": value for key, value in (vision | self.own_metadata()).items()}
        return {"projector_type": self.projector, "has_vision_encoder": True, **flags, **own}

    def own_metadata(self) -> Metadata:
        """The family's, under GGUF's keys less "clip.vision."."""
        return {}

    def require_rope_base(self, base: float) -> None:
        """A file does not record it."""
        for settings in self.settings, self.settings.section("rope_parameters"):
            settings.require("rope_theta", base)

    def rename(self, name: str) -> str | None:
        """None for a tensor that is not the encoder's."""
        if not (parts := _NAME.fullmatch(name)):
            return None
        if not (found := self.names.get(parts["module"])):
            raise ModelError(f"unknown tensor {name:.200}: config.json describes a model without it")
        return ("" if parts["layer"] is None else f"v.blk.{parts['layer']}.") + found + parts["suffix"]

    def convert(self, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
        """What a tensor becomes, which is given by its GGUF name."""
        return {name: tensor}
