"""Reading the files of a checkpoint's folder. Every fault in one becomes a ModelError that names it."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forerun.errors import ModelError

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def require(path: Path) -> None:
    """Checks that the file is there, and is not the stand-in that a clone without Git LFS leaves."""
    if not path.is_file():
        raise ModelError(f"the checkpoint has no {path.name}")
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ModelError(f"{path.name} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_text(path: Path) -> str:
    require(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path.name} is not UTF-8 text: {error}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The object in a JSON file. An optional file that is absent counts as an empty one."""
    if optional and not path.exists():
        return {}
    try:
        contents = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(contents, dict):
        raise ModelError(f"{path.name} does not hold a JSON object")
    return contents


def shard_names(index: Path) -> list[str]:
    """The files that a sharded checkpoint's index names. All lie beside it."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index.name} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise ModelError(f"{index.name} names {name!r}, which is not a safetensors file in the same folder")
    return sorted(set(weight_map.values()))


class Weights:
    """The tensors of one safetensors file, or of several under an index."""

    def __init__(self, folder: Path) -> None:
        sharded = not (folder / WEIGHTS).exists()
        if sharded and not (folder / WEIGHT_INDEX).exists():
            raise ModelError(f"the checkpoint has neither {WEIGHTS} nor {WEIGHT_INDEX}; only safetensors are read")
        self.files = [folder / name for name in (shard_names(folder / WEIGHT_INDEX) if sharded else [WEIGHTS])]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._homes: dict[str, Path] = {}
        for path in self.files:
            self._add(path)

    def _add(self, path: Path) -> None:
        require(path)
        try:
            with safe_open(path, "numpy") as file:
                tensors = {name: file.get_slice(name) for name in file.offset_keys()}
                for name, tensor in tensors.items():
                    if name in self._homes:
                        raise ModelError(f"tensor {name} is in both {self._homes[name].name} and {path.name}")
                    if (kind := tensor.get_dtype()) not in ("F32", "F16", "BF16"):
                        raise ModelError(f"tensor {name} has type {kind}; only F32, F16 and BF16 are converted")
                    self.shapes[name], self._homes[name] = tuple(tensor.get_shape()), path
        except SafetensorError as error:
            raise ModelError(f"{path.name} is damaged or cut short: {error}") from error

    def read(self, name: str, start: int, stop: int) -> NDArray[np.float32]:
        """Rows [start, stop) of a tensor."""
        # Mapped pages count as ours until the file is closed, so it is opened for each read.
        with safe_open(self._homes[name], "numpy") as file:
            return np.asarray(file.get_slice(name)[start:stop], dtype=np.float32)
