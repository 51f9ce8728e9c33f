"""A checkpoint's tokenizer as the `tokenizers` library sees it, from today's files or from the ones before them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from forerun.convert.folder import read_json, read_text
from forerun.errors import ModelError
from forerun.models.settings import Config
from forerun.text.splitting import RULES

# vocab.json does not say how words are split, so the name of the tokenizer's class has to.
_RULE_OF_CLASS = {"GPT2": "gpt-2", "GPTNeoX": "gpt-2", "CodeGen": "gpt-2", "Qwen2": "qwen2", "Qwen3_5": "qwen35"}
_CLASS_OF_MODEL = {"qwen2": "Qwen2", "qwen3": "Qwen2", "qwen3_moe": "Qwen2"}


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the special tokens that older checkpoints keep in a file of their own."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    older = read_json(folder / "special_tokens_map.json", optional=True)
    return older | {key: value for key, value in settings.items() if value is not None}


def spelling(entry: object) -> str | None:
    """A token in the settings is a string, or an object with its content."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def load_tokenizer(folder: Path, settings: dict[str, Any], config: Config) -> Tokenizer | None:
    """None if there is no tokenizer, or only SentencePiece's own file."""
    if (folder / "tokenizer.json").exists():
        text = read_text(folder / "tokenizer.json")
        try:
            return Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"tokenizer.json is not a valid tokenizer: {error}") from error
    if (folder / "vocab.json").exists() and not (folder / "tokenizer.model").exists():
        return _from_merges(folder, settings, config)
    return None


def _from_merges(folder: Path, settings: dict[str, Any], config: Config) -> Tokenizer:
    vocabulary = read_json(folder / "vocab.json")
    merges = list(_merges(folder / "merges.txt"))
    try:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:
        raise ModelError(f"vocab.json and merges.txt are not a valid tokenizer: {error}") from error

    kind = settings.get("tokenizer_class") or _CLASS_OF_MODEL.get(str(config.get("model_type")), "GPT2")
    rule = _RULE_OF_CLASS.get(str(kind).removesuffix("Fast").removesuffix("Tokenizer"))
    if rule is None:
        raise ModelError(f"the checkpoint has no tokenizer.json, and forerun does not know how a {kind} splits words")
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in RULES[rule].patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])

    further = settings.get("additional_special_tokens")
    named = [value for key, value in settings.items() if key.endswith("_token")]
    specials = map(spelling, [*named, *(further if isinstance(further, list) else ()), "<|endoftext|>"])
    tokenizer.add_special_tokens([text for text in specials if text in vocabulary])
    return tokenizer


def _merges(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if len(pair := line.split()) == 2 and not line.startswith("#version"):
            yield pair[0], pair[1]
        elif pair and not line.startswith("#version"):
            raise ModelError(f"line {number} of {path.name} is not two tokens: {line!r:.40}")
