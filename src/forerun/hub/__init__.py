"""From a model's name to a local GGUF file."""

import os
from pathlib import Path

from forerun.errors import ModelError


def resolve(name: str | os.PathLike[str]) -> Path:
    """Returns the GGUF file that `name` stands for."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise ModelError(f"{path} does not exist")
    return path
