"""How a model's publisher wants it sampled: default options, and tokens that must never be chosen."""

import logging
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from forerun.errors import InputError, ModelError
from forerun.formats.gguf import GGUFFile
from forerun.options import declared
from forerun.sampling.options import SamplingOptions

_log = logging.getLogger(__name__)

SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"
KEY_PREFIX = "general.sampling."
# The option that each key sets.
PUBLISHED = {
    "sequence": "samplers",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}


def sampling_defaults(file: GGUFFile) -> SamplingOptions:
    found = ((key, file.metadata.get(KEY_PREFIX + key)) for key in PUBLISHED)
    options = {PUBLISHED[key]: published_value(key, value, KEY_PREFIX + key) for key, value in found}
    return cast(SamplingOptions, {name: value for name, value in options.items() if value is not None})


def as_keys(options: Mapping[str, object]) -> dict[str, object]:
    """The metadata that would make these the defaults. Options that have no key are left out."""
    return {KEY_PREFIX + key: options[name] for key, name in PUBLISHED.items() if name in options}


def published_value(key: str, value: Any, name: str) -> Any:
    """The value as its option takes it. One that is unsound gives None and a warning, since the model still works."""
    option = declared(SamplingOptions)[PUBLISHED[key]]
    if value is None or (isinstance(value, str) and not value):
        return None
    if isinstance(value, str) and key == "sequence":
        value = list(filter(None, value.split(";")))
    elif isinstance(value, float) and abs(value) < 1e38:
        # float32 has no 0.6, and the default must draw the same tokens as that number does when a user gives it.
        value = int(value) if option.kind is int and value.is_integer() else float(str(np.float32(value)))
    try:
        return option.accept(name, value)
    except InputError as error:
        _log.warning("ignoring a sampling default of the model: %s", " ".join(str(error).split()))
        return None


def suppressed_tokens(file: GGUFFile, vocab_size: int) -> list[int]:
    """As in llama.cpp, ids outside the vocabulary are left out."""
    ids = file.metadata.get(SUPPRESSED_KEY, [])
    if not isinstance(ids, np.ndarray | list) or (len(ids) and (isinstance(ids, list) or ids.dtype.kind not in "iu")):
        raise ModelError(f"{file.path}: {SUPPRESSED_KEY} must list token ids")
    return [token for token in map(int, ids) if 0 <= token < vocab_size]
