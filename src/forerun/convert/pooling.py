"""How a sentence-transformers checkpoint makes one vector of a text's hidden states."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gguf import PoolingType

from forerun.convert.folder import Weights, read_json, read_value
from forerun.convert.source_tensors import stored
from forerun.errors import ModelError
from forerun.models.lazy import LazyTensor

MODULES = "modules.json"
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_DENSE_FILES = ("config.json", "model.safetensors")


def module_files(folder: Path) -> list[str]:
    """The names, within the folder, of what the modules after the model need."""
    dense = [f"{path}/{name}" for path in _paths(folder, "Dense") for name in _DENSE_FILES]
    return [*(f"{path}/config.json" for path in _paths(folder, "Pooling")), *dense]


def read_pooling(folder: Path) -> PoolingType | None:
    if not (paths := _paths(folder, "Pooling")):
        return None
    with _in_module(paths[0]):
        settings = read_json(folder / paths[0] / "config.json")
    flags = (key for key, value in settings.items() if key.startswith("pooling_mode_") and value)
    modes = settings.get("pooling_mode") or [flag.split("_", 2)[2] for flag in flags]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if (mode := mode.removesuffix("_tokens").removesuffix("_token")) not in _MODES:
        raise ModelError(f"{paths[0]}: the pooling {mode!r:.60} is not supported, only {', '.join(_MODES)}")
    return _MODES[mode]


def read_dense_layers(folder: Path) -> list[LazyTensor]:
    """The matrices that the pooled vector is multiplied by, in order."""
    layers = []
    for path in _paths(folder, "Dense"):
        with _in_module(path):
            settings, weights = read_json(folder / path / "config.json"), Weights(folder / path)
        linear = str(settings.get("activation_function")).endswith(".Identity") and not settings.get("use_residual")
        if not linear or list(weights.shapes) != ["linear.weight"] or len(weights.shapes["linear.weight"]) != 2:
            raise ModelError(f"the Dense module {path} must be one matrix, with no bias, activation or residual")
        weights.check("linear.weight")
        layers.append(stored(weights, "linear.weight"))
    return layers


def _paths(folder: Path, wanted: str) -> list[str]:
    """The folders of the modules of one kind."""
    modules = read_value(folder / MODULES) if (folder / MODULES).exists() else []
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise ModelError(f"{MODULES} does not hold a list of modules")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if unknown := set(kinds) - {"Transformer", "Pooling", "Dense", "Normalize"}:
        raise ModelError(f"{MODULES} has a {min(unknown):.40} module, which a GGUF file cannot hold")
    paths = [str(module.get("path")) for module, kind in zip(modules, kinds, strict=True) if kind == wanted]
    for path in paths:
        if Path(path).name != path or path in ("", ".."):
            raise ModelError(f"{MODULES} puts the {wanted} module in {path!r:.80}, which is not a folder beside it")
    return paths


@contextmanager
def _in_module(path: str) -> Iterator[None]:
    """A module's files have the same names as the model's own."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{path:.80}: {error}") from error
