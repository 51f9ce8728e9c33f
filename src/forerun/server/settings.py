"""What the command line says about a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forerun.engine.generation import GenerationOptions
from forerun.sampling import SamplingOptions

MOST_CHOICES = 128  # of one request: its prompts times its n
MOST_INPUTS = 8192  # to embed or rank in one request
MOST_VALUES = 1 << 24  # in the embeddings of one reply


@dataclass(frozen=True)
class Settings:
    alias: str | None = None
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # of the web pages that may call it, beside its own; "*" for all
    loopback: bool = True  # whether only this machine can reach it
    body_bytes: int = 16 << 20
    slots: int = 32  # generations that run at once
    queue: int = 256  # and that may wait for a slot
    slot_folder: Path | None = None
    lora: Sequence[tuple[Path, float]] = ()  # as they were loaded
    lora_applied: bool = True
    metrics: bool = False
    page: bool = True
    shows_slots: bool = True
    suffix_first: bool = False  # in an infill prompt
    prefill: bool = True
    reasoning_apart: bool = True
    # The defaults of a request.
    pooling: str | None = None
    norm: int = 2
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    generation: GenerationOptions = field(default_factory=GenerationOptions)
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the chat template
