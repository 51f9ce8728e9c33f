"""Checked access to a checkpoint's config.json, in the spellings of transformers 4 and 5."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError

Config = Mapping[str, Any]  # the contents of config.json
Metadata = dict[str, bool | int | float | str | list[bool] | list[int] | list[float] | list[str] | NDArray[np.uint64]]

# What older families call Llama's settings.
_ALIASES = {
    "hidden_size": ("n_embd", "n_embed", "d_model", "dim"),
    "intermediate_size": ("n_inner", "ffn_hidden_size", "d_ff", "hidden_dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "depth"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "head_dim": ("d_kv",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "model_max_length", "seq_length"),
    "rms_norm_eps": ("layer_norm_epsilon", "layer_norm_eps"),
    "hidden_activation": ("hidden_act", "activation_function", "activation"),
    "rope_theta": ("rotary_emb_base",),
    "partial_rotary_factor": ("rotary_pct",),
    "num_experts": ("num_local_experts",),
    "num_experts_per_tok": ("top_k_experts",),
}


class Settings:
    """A null counts as absent, but also overrides the family's default."""

    def __init__(self, config: Config, defaults: Config | None = None) -> None:
        self._config, self._defaults = config, defaults or {}

    def get(self, key: str, default: Any = None) -> Any:
        given = [self._config[name] for name in (key, *_ALIASES.get(key, ())) if name in self._config]
        return next((value for value in given or [self._defaults.get(key)] if value is not None), default)

    def without_aliases(self, key: str) -> Any:
        return self._config.get(key)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if value is None:
            raise ModelError(f"config.json lacks {key}")
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-38 < value < 1e38:
            raise ModelError(f"config.json: {key} must be a positive number, not {value!r:.40}")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if not value.is_integer() or value >= 2**31:
            raise ModelError(f"config.json: {key} must be a whole number below 2**31, not {value:g}")
        return int(value)

    def counts(self, keys: Mapping[str, str]) -> Metadata:
        """Whole numbers under new keys, as in {GGUF's key: the config's}."""
        return {target: self.count(key) for target, key in keys.items()}

    def numbers_if_set(self, keys: Mapping[str, str]) -> Metadata:
        return {target: self.number(key) for target, key in keys.items() if self.get(key)}

    def section(self, key: str, defaults: Config | None = None) -> "Settings":
        if not isinstance(value := self.get(key, {}), dict):
            raise ModelError(f"config.json: {key} must be an object, not {value!r:.40}")
        return Settings(value, defaults)

    def items(self, key: str, length: int, kind: type) -> list[Any]:
        """A list that has this length, or an empty one if the key is absent."""
        values = self.get(key, [])
        if not isinstance(values, list) or len(values) not in (0, length):
            raise ModelError(f"config.json: {key} must be a list of {length} entries")
        if not all(isinstance(value, kind) and not isinstance(value, bool) for value in values):
            raise ModelError(f"config.json: {key} holds an entry of the wrong type")
        return values

    def require(self, key: str, *accepted: object) -> None:
        """Refuses a setting that changes the arithmetic and that the GGUF would not record."""
        if (value := self.get(key, accepted[0])) not in accepted:
            key = next((name for name in _ALIASES.get(key, ()) if self._config.get(name) == value), key)
            raise ModelError(f"config.json: {key} {value!r:.40} is not supported, only {accepted[0]!r}")
