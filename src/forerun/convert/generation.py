"""The publisher's sampling settings, from generation_config.json to the keys that llama.cpp's converter writes."""

from pathlib import Path

from gguf import GGUFValueType, GGUFWriter

from forerun.convert.folder import read_json
from forerun.errors import ModelError
from forerun.sampling.defaults import KEY_PREFIX, PUBLISHED, SUPPRESSED_KEY, published_value

_FILE = "generation_config.json"
_SETTINGS = {"temp": ("temperature",), "penalty_repeat": ("penalty_repeat", "repetition_penalty")}  # where they differ


def add_sampling(writer: GGUFWriter, folder: Path) -> None:
    config = read_json(folder / _FILE, optional=True)
    for key in PUBLISHED:
        name = next((name for name in _SETTINGS.get(key, (key,)) if config.get(name) is not None), key)
        match published_value(key, config.get(name), f"{name} in {_FILE}"):
            case int(number):
                writer.add_int32(KEY_PREFIX + key, number)
            case float(number):
                writer.add_float32(KEY_PREFIX + key, number)
            case list(names):
                writer.add_string(KEY_PREFIX + key, ";".join(names))
    if ids := config.get("suppress_tokens"):
        if not isinstance(ids, list) or not all(type(token) is int and abs(token) < 2**31 for token in ids):
            raise ModelError(f"{_FILE}: suppress_tokens must list token ids")
        writer.add_key_value(SUPPRESSED_KEY, ids, GGUFValueType.ARRAY, GGUFValueType.INT32)
