"""The type to which a checkpoint is converted when none is named."""

from collections.abc import Mapping


def default_outtype(architecture: str, shapes: Mapping[str, tuple[int, ...]]) -> str:
    return "Q8_0"
