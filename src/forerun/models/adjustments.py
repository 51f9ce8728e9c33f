"""What a user may change about a model as it loads: its metadata, its rope, and the adapters on top of it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path

from forerun.errors import InputError
from forerun.formats.gguf import GGUFFile

_log = logging.getLogger(__name__)

Scaled = Sequence[tuple[Path, float]]


@dataclass(frozen=True)
class Adjustments:
    lora: Scaled = ()
    control_vectors: Scaled = ()
    control_layers: tuple[int, int] | None = None  # the first and the last
    rope: Mapping[str, float | str] = field(default_factory=dict)  # by GGUF's key, after "ARCHITECTURE.rope."
    metadata: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for path, scale in *self.lora, *self.control_vectors:
            if not isinstance(scale, Real) or not math.isfinite(scale):
                raise InputError(f"the scale of {path} must be a finite number, not {scale!r}")
        match self.control_layers:
            case None:
                pass
            case [int(first), int(last)] if 0 <= first <= last:
                pass
            case layers:
                raise InputError(f"control vectors need a first and a last layer, in order, not {layers!r:.40}")

    def override(self, file: GGUFFile) -> None:
        prefix = f"{file.architecture}.rope."
        if "scaling.factor" in self.rope and file.metadata.get(f"{prefix}scaling.type") == "none":
            del file.metadata[f"{prefix}scaling.type"]
        for key, value in ({prefix + key: value for key, value in self.rope.items()} | dict(self.metadata)).items():
            _log.warning("overriding %s with %r", key, value)
            file.metadata[key] = value


def rope_overrides(
    rope_scaling: str | None, rope_freq_base: float | None, rope_freq_scale: float | None
) -> dict[str, float | str]:
    """llama.cpp's options as `Adjustments.rope`. None and 0 leave a value to the model."""
    if rope_scaling not in (None, "none", "linear", "yarn"):
        raise InputError(f"rope_scaling must be none, linear or yarn, not {rope_scaling!r}")
    for name, value, above in ("rope_freq_base", rope_freq_base, 1), ("rope_freq_scale", rope_freq_scale, 1e-9):
        if value and not (isinstance(value, Real) and above < value < math.inf):
            raise InputError(f"{name} must be a finite number above {above:.0f}, not {value!r}")
    values = {
        "scaling.type": rope_scaling,
        "freq_base": rope_freq_base and float(rope_freq_base),
        "scaling.factor": rope_freq_scale and 1 / float(rope_freq_scale),
    }
    return {key: value for key, value in values.items() if value}
