"""The ways to name a model. Names become paths in the cache, so what they may hold is strict."""

import os
import re
from pathlib import Path

from forerun.errors import ModelError

# No part starts or ends with a dot, so none is `..` or one of the cache's own hidden files.
_PART = r"\w(?:[\w.-]{0,94}\w)?"
_QUANT = re.compile(_PART, re.ASCII)
_REPOSITORY = re.compile(f"{_PART}/{_PART}", re.ASCII)


def local_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib's own raises for an unknown user)


def split_quant(name: str) -> tuple[str, str | None]:
    """Splits off a final `:QUANT`, in upper case."""
    base, _, quant = name.rpartition(":")
    return (base, quant.upper()) if base and _QUANT.fullmatch(quant) else (name, None)


def parse_name(name: str) -> tuple[Path | str, str | None]:
    """Returns a local path or a repository's id, and the quantisation if one is named. What exists locally wins."""
    if not name:
        raise ModelError("the model's name is empty")
    if (whole := local_path(name)).exists():
        return whole, None
    base, quant = split_quant(name)
    path = local_path(base)
    # A few repositories end in .gguf, and a quantisation tells them from a mistyped file.
    file_like = quant is None and path.suffix.lower() in (".gguf", ".safetensors", ".bin")
    return (base if _REPOSITORY.fullmatch(base) and not file_like and not path.exists() else path), quant
