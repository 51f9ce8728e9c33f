"""Files of Ollama and of early converters, restated as llama.cpp's converter writes them today.

Their own engines had the missing facts built in. Without these, most such files would run and give poor text.
The facts themselves are in each architecture's `standardize`, which the package registers in `STANDARDIZERS`.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING

from forerun.errors import ModelError

if TYPE_CHECKING:
    from forerun.formats.gguf import GGUFFile

STANDARDIZERS: list[Callable[["GGUFFile"], None]] = []


def standardize(file: "GGUFFile") -> None:
    """Changes the keys and the tensors' names in memory."""
    if "blk.0.ffn_gate.0.weight" in file.tensors:
        raise ModelError(f"{file.path}: it keeps its experts one by one, as before April 2024; get a newer file")
    _drop_foreign_attention_factor(file)
    for standardizer in STANDARDIZERS:
        standardizer(file)


def _drop_foreign_attention_factor(file: "GGUFFile") -> None:
    """llama.cpp ignores `yarn_attn_factor`, which its converter fills from settings that mean different things.

    forerun's first converter wrote YaRN's whole scale there. Only its files have block_count right after vocab_size.
    """
    prefix = f"{file.get('general.architecture', str, '')}."
    if (f"{prefix}vocab_size", f"{prefix}block_count") not in pairwise(file.metadata):
        file.metadata.pop(f"{prefix}rope.scaling.yarn_attn_factor", None)


def supply_defaults(file: "GGUFFile", values: Mapping[str, float | str]) -> None:
    """The keys are given without the architecture's prefix."""
    for key, value in values.items():
        file.metadata.setdefault(f"{file.architecture}.{key}", value)


def rename_key(file: "GGUFFile", old: str, new: str) -> None:
    if (value := file.metadata.pop(f"{file.architecture}.{old}", None)) is not None:
        supply_defaults(file, {new: value})


def rename_tensors(file: "GGUFFile", old_ending: str, new_ending: str) -> None:
    for name in [name for name in file.tensors if name.endswith(old_ending)]:
        file.tensors.setdefault(name.removesuffix(old_ending) + new_ending, file.tensors.pop(name))


def rename_architecture(file: "GGUFFile", new: str) -> None:
    old = f"{file.architecture}."
    for key in [key for key in file.metadata if key.startswith(old)]:
        file.metadata[f"{new}.{key.removeprefix(old)}"] = file.metadata.pop(key)
    file.metadata["general.architecture"] = new


def cut_vocabulary(file: "GGUFFile", size: int) -> None:
    """Drops the later tokens, and their rows of the embedding."""
    if (table := file.tensors.get("token_embd.weight")) and len(table.shape) == 2 and 0 < size < table.shape[0]:
        table.data, table.shape = table.data[: table.data.size // table.shape[0] * size], (size, table.shape[1])
        del file.get("tokenizer.ggml.tokens", list, [])[size:]
