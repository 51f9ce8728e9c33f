"""adapter_config.json, as PEFT and mlx-lm write it."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from forerun.convert.folder import ADAPTER_CONFIG, read_json
from forerun.errors import ModelError

log = logging.getLogger(__name__)

# With any of these, an adapter is more than B × A added to a product.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "arrow_config", "kasa_config", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "invocation_string", "modules_to_save", "trainable_token_indices"),
    "target_parameters",
)


def named_base(folder: Path) -> str:
    settings = read_json(folder / ADAPTER_CONFIG)
    base = settings.get("base_model_name_or_path") or settings.get("model")  # PEFT's key, or mlx-lm's
    if not base or not isinstance(base, str):
        raise ModelError(f"{ADAPTER_CONFIG} does not name its base model: give --base")
    return base


def read_settings(folder: Path) -> "PeftSettings | MlxSettings":
    settings = read_json(folder / ADAPTER_CONFIG)
    return MlxSettings(settings) if "lora_parameters" in settings else PeftSettings(settings)


class PeftSettings:
    """GGUF has one `alpha`, which it divides by each pair's rank. B takes up the rest of the scale."""

    def __init__(self, settings: dict[str, Any]) -> None:
        if (kind := settings.get("peft_type", "LORA")) != "LORA":
            raise ModelError(f"{ADAPTER_CONFIG}: peft_type {kind!r:.40} is not supported, only LORA")
        for key in filter(settings.get, _UNSUPPORTED):
            raise ModelError(f"{ADAPTER_CONFIG}: a GGUF adapter cannot hold {key}; merge the adapter into its model")
        if re.match("pissa|olora|corda|loftq|lora_ga", start := str(settings.get("init_lora_weights")).lower()):
            log.warning("init_lora_weights %.20s changed the base model; the adapter fits only the changed one", start)
        self._settings = settings
        self.alpha = _positive(settings.get("lora_alpha"), "lora_alpha and alpha_pattern")

    def scale_of_b(self, module: str, rank: int) -> float:
        try:
            patterns = (self._settings.get("alpha_pattern") or {}).items()
            alpha = next((value for key, value in patterns if re.match(rf"(.*\.)?({key})$", module)), self.alpha)
        except (AttributeError, re.error):
            raise ModelError(f"{ADAPTER_CONFIG}: alpha_pattern must map regular expressions to numbers") from None
        share = _positive(alpha, "lora_alpha and alpha_pattern") / self.alpha
        return share * (math.sqrt(rank) if self._settings.get("use_rslora") else 1)


class MlxSettings:
    """mlx-lm multiplies by `scale` whatever the rank, and ignores the `alpha` that its older files have."""

    def __init__(self, settings: dict[str, Any]) -> None:
        if (kind := settings.get("fine_tune_type", "dora" if settings.get("use_dora") else "lora")) != "lora":
            advice = "merge it into its model with mlx_lm.fuse"
            raise ModelError(f"{ADAPTER_CONFIG}: fine_tune_type {kind!r:.40} is not supported, only lora; {advice}")
        given = settings["lora_parameters"] if isinstance(settings["lora_parameters"], dict) else {}
        self._rank, scale = (_positive(given.get(key), "lora_parameters' rank and scale") for key in ("rank", "scale"))
        self.alpha = _positive(self._rank * scale, "lora_parameters' rank and scale")

    def scale_of_b(self, module: str, rank: int) -> float:
        return rank / self._rank


def _positive(value: object, names: str) -> float:
    if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise ModelError(f"{ADAPTER_CONFIG}: {names} need positive numbers, not {value!r:.40}")
    return float(value)
