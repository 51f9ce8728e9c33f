"""The decoder families that the suites run on. Each file here lists some under `FAMILIES`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

CONFIG = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = {"sliding_window": 70}  # so that it starts and ends inside pages
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
STRETCHED = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}


@dataclass(frozen=True)
class Family:
    kind: str  # the model type in transformers
    settings: dict = field(default_factory=dict)  # how they differ from CONFIG; None leaves one out
    variants: dict = field(default_factory=dict)  # further settings by name, each checked against transformers
    for_llama_cpp: dict = field(default_factory=dict)  # further settings for the checks against llama.cpp
    for_converter: dict = field(default_factory=dict)  # what real configs have, and its converter reads
    gelu: bool = False  # llama.cpp looks GELU up in a table of halves, and has its tanh form in place of the exact one
    newer: bool = False  # than the build of llama.cpp that CI has
    build: str | Callable = "AutoModelForCausalLM"  # makes the model from its config: an auto class, or a function
    prepare: Callable = lambda model: None  # changes the random model before it is saved


def collect() -> dict[str, Family]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {name: family for module in modules for name, family in module.FAMILIES.items()}
