"""The keys that describe a WordPiece or Unigram tokenizer."""

import base64
import json
from typing import Any

from gguf import GGUFWriter

from forerun.convert.tokenizer_json import TokenizerSpec
from forerun.errors import ModelError


def add_wordpiece(writer: GGUFWriter, spec: TokenizerSpec) -> dict[int, str]:
    """Returns the spellings as GGUF has them, with a mark on the starts of words instead of on their continuations."""
    lowercase = strip_accents = False
    for step in spec.normalizers:
        match step["type"]:
            case "BertNormalizer":
                lowercase = bool(step.get("lowercase", True))
                strip_accents = lowercase if step.get("strip_accents") is None else bool(step["strip_accents"])
            case "Lowercase":
                lowercase = True
            case "StripAccents":
                strip_accents = True
            case kind if kind not in ("NFD", "NFC"):
                raise _unsupported("WordPiece", step)
    if [step["type"] for step in spec.pre_tokenizers] != ["BertPreTokenizer"]:
        raise ModelError("tokenizer.json holds a WordPiece model that does not split words as BERT does")
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strip_accents)
    mark = spec.continuation
    return {
        index: text.removeprefix(mark) if text.startswith(mark) and text != mark else "▁" + text
        for index, text in spec.vocab.items()
    }


def add_unigram(writer: GGUFWriter, spec: TokenizerSpec) -> None:
    charsmap, collapse, space_prefix = b"", False, None
    for step in spec.normalizers + spec.pre_tokenizers:
        match step:
            case {"type": "Precompiled"}:
                charsmap = base64.b64decode(step["precompiled_charsmap"])
            case {"type": "WhitespaceSplit"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "▁"}:
                collapse = True
            case {"type": "Metaspace", "replacement": "▁"}:
                space_prefix = step["prepend_scheme"] != "never"
            case _ if step["type"] not in ("NFC", "Strip"):  # Strip comes with collapsing, and that strips too
                raise _unsupported("Unigram", step)
    if space_prefix is None:
        raise ModelError("tokenizer.json holds a Unigram model that does not spell spaces as ▁")
    writer.add_tokenizer_model("t5")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(space_prefix)
    writer.add_remove_extra_whitespaces(collapse)
    if charsmap:
        writer.add_precompiled_charsmap(charsmap)


def _unsupported(model: str, step: dict[str, Any]) -> ModelError:
    return ModelError(
        f"tokenizer.json holds a {model} model with a step that is not supported: {json.dumps(step):.200}"
    )
