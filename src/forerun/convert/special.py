"""What a vocabulary says beyond its tokens: the special ids, which of them wrap a prompt, and the chat template."""

import logging
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from gguf import GGUFWriter

from forerun.convert.folder import read_json, read_text
from forerun.convert.tokenizer_files import spelling
from forerun.convert.tokenizer_json import TokenizerSpec
from forerun.errors import ModelError
from forerun.models.settings import Config

log = logging.getLogger(__name__)

# Each kind's name in transformers and in GGUF, whose misspelling is part of the format.
_KINDS = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "sep": "seperator",
    "pad": "padding",
    "cls": "cls",
    "mask": "mask",
}


def add_special_tokens(
    writer: GGUFWriter,
    tokenizer: TokenizerSpec | None,
    settings: Mapping[str, Any],
    config: Config,
    ids: Mapping[str, int],
    size: int,
) -> None:
    """`settings` is tokenizer_config.json, whose word counts before config.json's. `ids` maps spellings to tokens."""
    template = tokenizer.single if tokenizer and tokenizer.single else [None]
    automatic = {kind: token for kind, token in (("bos", template[0]), ("eos", template[-1])) if token is not None}
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    for kind, stored in _KINDS.items():
        named = ids.get(text) if (text := spelling(settings.get(f"{kind}_token"))) else None
        candidates = (named, automatic.get(kind), config.get(f"{kind}_token_id"), text_config.get(f"{kind}_token_id"))
        for index in dict.fromkeys(index for index in candidates if type(index) is int):
            if index < 0:
                raise ModelError(f"config.json: {kind}_token_id must not be negative, but is {index}")
            if index < size:
                writer.add_uint32(f"tokenizer.ggml.{stored}_token_id", index)
                break
            log.warning("skipping the %s token: its id %d is not below the vocabulary size %d", kind, index, size)

    for kind in ("bos", "eos"):
        wanted = settings.get(f"add_{kind}_token")
        if isinstance(wanted, bool):
            writer.add_bool(f"tokenizer.ggml.add_{kind}_token", wanted)
        elif tokenizer:  # a "no" is written too, or the default of another model with the same splitting rule applies
            writer.add_bool(f"tokenizer.ggml.add_{kind}_token", kind in automatic)
    if tokenizer and "eos" in automatic:
        writer.add_bool("tokenizer.ggml.add_sep_token", (automatic["eos"],) * 2 in pairwise(tokenizer.pair))


def add_chat_template(writer: GGUFWriter, folder: Path, settings: Mapping[str, Any]) -> None:
    template: Any
    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    else:
        template = read_json(folder / "chat_template.json", optional=True).get("chat_template")
        template = template or settings.get("chat_template")
    if isinstance(template, str) or (isinstance(template, list) and all(map(_is_named_template, template))):
        writer.add_chat_template(template)
    elif template is not None:
        raise ModelError("chat_template must be a string, or a list of objects with a name and a template")


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))
