"""Checked access to a model file's hyperparameters and tensors."""

import logging
import math

from forerun.errors import ModelError
from forerun.formats.gguf import GGUFFile, Tensor
from forerun.graph.ops import Floats

_log = logging.getLogger(__name__)
_MAX_SIZE = 2**24  # far above any real width, count or context, and far below what the native core's ints hold


class Parameters:
    """Keys are given without the architecture's prefix."""

    def __init__(self, file: GGUFFile) -> None:
        if not file.tensors:
            raise ModelError(f"{file.path} holds a vocabulary but no tensors")
        self._file = file
        self._unused = dict.fromkeys(file.tensors)

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self._file.path}: {cause}")

    def size(self, key: str, default: int | None = None) -> int:
        key = f"{self._file.architecture}.{key}"
        value: int = self._file.get(key, int) if default is None else self._file.get(key, int, default)
        if not 0 < value <= _MAX_SIZE:
            raise self.error(f"{key} is {value}, but must be from 1 to {_MAX_SIZE}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. Files say 0 for one that they leave to the default."""
        key = f"{self._file.architecture}.{key}"
        value = float(self._file.get(key, float) if default is None else self._file.get(key, float, 0.0) or default)
        if not 0 <= value < math.inf:
            raise self.error(f"{key} is {value}, but must be a positive number")
        return value

    def text(self, key: str, default: str) -> str:
        return str(self._file.get(f"{self._file.architecture}.{key}", str, default))

    def __contains__(self, name: str) -> bool:
        return name in self._file.tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The named tensor, which must have this shape. None matches any size."""
        if name not in self:
            raise self.error(f"tensor {name} is missing")
        tensor = self._file.tensors[name]
        expected = tuple(want or have for want, have in zip(shape, (*tensor.shape, 1), strict=False))
        if tensor.shape != expected or not all(0 < size <= _MAX_SIZE for size in expected):
            raise self.error(f"tensor {name} has shape {tensor.shape}, but the model needs {expected}")
        self._unused.pop(name, None)
        return tensor

    def vector(self, name: str, length: int) -> Floats:
        return self.tensor(name, length).to_float().copy()

    def report_unused(self) -> None:
        if self._unused:
            first = next(iter(self._unused))
            _log.warning("skipped %d tensors that the text model does not use, such as %r", len(self._unused), first)
