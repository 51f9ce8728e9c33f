"""How a sentence-transformers checkpoint makes one vector of a text's hidden states."""

from pathlib import Path

from gguf import PoolingType

from forerun.convert.folder import read_json, read_value
from forerun.errors import ModelError

MODULES = "modules.json"
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}


def pooling_file(folder: Path) -> str | None:
    """The name, within the folder, of the pooling module's settings."""
    modules = read_value(folder / MODULES) if (folder / MODULES).exists() else []
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise ModelError(f"{MODULES} does not hold a list of modules")
    paths = {str(module.get("type")).rpartition(".")[2]: str(module.get("path")) for module in modules}
    if unknown := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(f"{MODULES} has a {min(unknown):.40} module, which a GGUF file cannot hold")
    if (path := paths.get("Pooling")) and (Path(path).name != path or path == ".."):
        raise ModelError(f"{MODULES} puts the pooling module in {path!r:.80}, which is not a folder beside it")
    return path and f"{path}/config.json"


def read_pooling(folder: Path) -> PoolingType | None:
    if not (name := pooling_file(folder)):
        return None
    if not (folder / name).exists():
        raise ModelError(f"the checkpoint has no {name}")
    settings = read_json(folder / name)
    flags = (key for key, value in settings.items() if key.startswith("pooling_mode_") and value)
    modes = settings.get("pooling_mode") or [flag.split("_", 2)[2] for flag in flags]
    mode = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if (mode := mode.removesuffix("_tokens").removesuffix("_token")) not in _MODES:
        raise ModelError(f"{name}: the pooling {mode!r:.60} is not supported, only {', '.join(_MODES)}")
    return _MODES[mode]
