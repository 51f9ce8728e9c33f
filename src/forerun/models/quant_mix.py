"""The part of llama-quantize's mixes that differs between architectures."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

Promotions = Mapping[str, str]  # from a recipe's name to the type that a tensor gets in place of the recipe's own


class QuantMix(NamedTuple):
    output: str = "Q6_K"
    attention_output: Promotions = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
    down: Promotions = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
    favoured_down: Promotions = {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}  # in the layers that get more bits
    early_down: Promotions = {"Q2_K_S": "Q4_K", "Q4_K_S": "Q5_K"}  # in the first eighth of the layers
    is_70b: Callable[[int, bool], bool] = lambda layers, grouped_queries: False
