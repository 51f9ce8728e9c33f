"""What the command line says about a server, beside its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from forerun.dialects.config import ServiceConfig


@dataclass(frozen=True)
class ServerConfig:
    api_keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # of the web pages that may call it, beside its own; "*" for all
    loopback: bool = True  # whether only this machine can reach it
    body_bytes: int = ServiceConfig.body_bytes
    queue: int = 256  # generations that may wait for a slot
    slot_folder: Path | None = None
    metrics: bool = False
    page: bool = True
    shows_slots: bool = True
