"""The type that each tensor is stored in. A recipe's name means the same mix here as it does to llama-quantize."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as WeightType

from forerun.errors import InputError
from forerun.models import architectures
from forerun.models.quant_mix import QuantMix

RECIPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "MXFP4_MOE", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "Q2_K_S"),
)
FLOAT_TYPES = (WeightType.F32, WeightType.F16, WeightType.BF16)

_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
# For rows that 256 does not divide: a type with blocks of 32 that is at least as precise.
_SMALL_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
_WEIGHT = re.compile(r"weight(\.lora_[ab])?$")
# Matrices that are small and sensitive, or that are not used as a product's weight.
_EXACT = re.compile(
    r"_norm\.weight|ffn_gate_inp|position_embd|^token_types\.|ssm_conv1d|shortconv\.conv\.|altup|laurel"
    r"|per_layer_model_proj|attn_rel_b\.|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\."
    r"|\.(rel_pos|patch_embd|patch_merger|input_projection)|indexer\.[qk]_proj\."
)
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_VALUES = re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight")


@dataclass(frozen=True)
class Recipe:
    """One of `RECIPES`, and the user's departures from it."""

    name: str
    pure: bool = False  # no tensor is given more bits than the others
    leave_output: bool = False
    output_type: WeightType | None = None
    embedding_type: WeightType | None = None
    patterns: tuple[tuple[re.Pattern[str], WeightType], ...] = ()  # the first that is found in a name decides

    @property
    def file_type(self) -> LlamaFileType:
        return LlamaFileType["ALL_F32" if self.name == "F32" else f"MOSTLY_{self.name}"]

    @property
    def base(self) -> WeightType:
        """The type of most tensors."""
        return WeightType[re.sub(r"_([SML]|MOE)$", "", self.name)]


def parse_outtype(outtype: str) -> Recipe:
    """Takes a recipe's name in any letter case, or its number in `general.file_type`."""
    name = _ALIASES.get(outtype.upper(), outtype.upper())
    for recipe in map(Recipe, RECIPES):
        if name in (recipe.name, str(recipe.file_type.value)):
            return recipe
    raise InputError(f"forerun cannot make the type {outtype!r}; choose from {', '.join(RECIPES)}")


class _Model(NamedTuple):
    """What the mixes depend on."""

    own: QuantMix  # its architecture's
    layers: int
    eight_experts: bool  # attention is then so small a part of the model that more bits for it cost nothing
    grouped: bool  # four or more query heads share each value head, which makes values cheap and important
    large: bool  # the 70B class
    tied: bool
    values: list[str]  # the projections that make attention's values, by layer
    guided: bool  # by an importance matrix


def choose_types(
    recipe: Recipe, shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, Any], *, guided: bool = False
) -> dict[str, WeightType]:
    """The types of the tensors that may lose precision; the others are left out."""
    model = _describe(shapes, metadata, guided)
    return {
        name: _fitting(_wanted(recipe, model, name), shape[-1])
        for name, shape in shapes.items()
        if math.prod(shape[:-1]) > 1 and _WEIGHT.search(name) and not _EXACT.search(name)
        if not (recipe.leave_output and name == "output.weight")
    }


def _describe(shapes: Mapping[str, tuple[int, ...]], metadata: Mapping[str, Any], guided: bool) -> _Model:
    architecture = str(metadata.get("general.architecture"))

    def number(key: str, default: int = 0) -> int:
        """Of a key with a value for each layer, the first."""
        values = np.ravel(metadata.get(f"{architecture}.{key}", ()))
        return int(values[0]) if values.size and values.dtype.kind in "iu" else default

    layers, heads = number("block_count"), number("attention.head_count")
    value_heads = number("attention.head_count_kv", heads)
    own = known.quant_mix if (known := architectures().get(architecture)) else QuantMix()
    return _Model(
        own=own,
        layers=layers,
        eight_experts=number("expert_count") == 8,
        grouped=0 < 4 * value_heads <= heads,
        large=own.is_70b(layers, heads != value_heads),
        tied="output.weight" not in shapes,
        values=sorted(filter(_VALUES.search, shapes), key=_layer),
        guided=guided,
    )


def _fitting(kind: WeightType, columns: int) -> WeightType:
    choices = kind, WeightType[_SMALL_BLOCKS.get(kind.name, "F16")], WeightType.F16
    return next(choice for choice in choices if columns % GGML_QUANT_SIZES[choice][0] == 0)


def _wanted(recipe: Recipe, model: _Model, name: str) -> WeightType:
    is_output = name == "output.weight" or (model.tied and name in _EMBEDDINGS)
    if recipe.embedding_type is not None and name in _EMBEDDINGS:
        return recipe.embedding_type
    if recipe.output_type is not None and is_output:
        return recipe.output_type
    for pattern, kind in recipe.patterns:
        if pattern.search(name):
            return kind
    if recipe.pure or recipe.base in FLOAT_TYPES:
        return recipe.base
    return WeightType[_promotion(recipe.name, model, name, is_output) or recipe.base.name]


def _promotion(mix: str, model: _Model, name: str, is_output: bool) -> str | None:
    """The type that this tensor gets instead of the mix's own, if any."""
    if mix == "MXFP4_MOE":
        return None if "_exps." in name else "Q8_0"
    if is_output:
        return "Q8_0" if mix == "Q8_0" else model.own.output
    if model.eight_experts and (name in model.values or "attn_k.weight" in name):
        return "Q8_0"
    if name in model.values:
        return _for_values(mix, model, model.values.index(name))
    if "attn_output.weight" in name:
        return _for_attention_output(mix, model)
    return _for_down(mix, model, _layer(name)) if "ffn_down" in name else None


def _for_values(mix: str, model: _Model, index: int) -> str | None:
    kind = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if index < 2 else "Q4_K", "Q3_K_L": "Q5_K"}.get(mix)
    if model.grouped:
        kind = {"Q2_K": "Q4_K", "Q2_K_S": "Q4_K", "IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}.get(mix, kind)
    if mix in ("Q4_K_M", "Q5_K_M") and _favoured(index, len(model.values)):
        return "Q6_K"
    if (mix == "Q4_K_S" and index < 4) or (model.large and (kind or mix).startswith(("Q3_K", "Q4_K"))):
        return "Q5_K"
    return kind


def _for_attention_output(mix: str, model: _Model) -> str | None:
    if model.eight_experts:
        return "Q5_K" if mix in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS") else None
    return model.own.attention_output.get(mix)


def _for_down(mix: str, model: _Model, layer: int) -> str | None:
    kinds = dict(model.own.down)
    if _favoured(layer, model.layers):
        kinds |= model.own.favoured_down
    if layer < model.layers // 8:
        kinds |= model.own.early_down
        kinds |= {"Q4_0": "Q4_1", "Q5_0": "Q5_1"} if model.guided else {"IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}
    if layer < model.layers // 16:
        kinds |= {"Q3_K_M": "Q5_K", "Q4_K_M": "Q6_K"}
    return kinds.get(mix)


def _favoured(index: int, count: int) -> bool:
    """The first and the last eighth of the layers, and every third one between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def _layer(name: str) -> int:
    found = re.search(r"blk\.(\d{1,9})\.", name)
    return int(found[1]) if found else 0
