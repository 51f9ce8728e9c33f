"""A checkpoint's tokenizer, as GGUF's list of tokens."""

import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from forerun.convert.folder import read_json, read_text, require
from forerun.convert.special import add_chat_template, add_special_tokens
from forerun.errors import ModelError
from forerun.models.checkpoint import Config
from forerun.text.splitting import identify

log = logging.getLogger(__name__)

# Many checkpoints forget to mark their control tokens as special.
_CONTROL_SPELLING = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
_BYTE_SPELLING = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class _Token:
    text: str
    type: TokenType
    score: float = 0.0


def add_vocabulary(writer: GGUFWriter, folder: Path, config: Config, size: int) -> None:
    """Adds every tokenizer key. The list is padded to `size`, the number of rows in the embedding."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    tokenizer = _load_tokenizer(folder / "tokenizer.json")
    spec = json.loads(tokenizer.to_str()) if tokenizer else {}  # the library's own output, so no field is missing
    model = spec.get("model", {})
    byte_level = model.get("type") == "BPE" and not model["byte_fallback"] and _has_step(spec, "ByteLevel")
    if byte_level:
        tokens = _add_byte_level(writer, spec)
    elif (folder / "tokenizer.model").exists():
        tokens = _add_sentencepiece(writer, folder / "tokenizer.model", settings)
    elif model.get("type") == "BPE" and model["byte_fallback"]:
        tokens = _add_byte_fallback(writer, spec)
    elif tokenizer:
        raise ModelError(f"tokenizer.json holds a {model['type']} model that is neither byte-level nor byte-fallback")
    else:
        raise ModelError("the checkpoint has neither tokenizer.json nor tokenizer.model")
    if (count := max(tokens, default=-1) + 1) > size:
        raise ModelError(f"the tokenizer has {count} tokens, but the model has room for {size}")

    added = _added_tokens(folder, settings, spec)
    if not byte_level and (beyond := sorted(added.keys() - tokens.keys())) != [*range(count, count + len(beyond))]:
        raise ModelError(f"added SentencePiece tokens must be numbered consecutively from {count}")
    for index, token in added.items():
        if index >= size:
            log.warning(
                "skipping added token %r: its id %d is not below the vocabulary size %d", token.text, index, size
            )
        elif index not in tokens or tokens[index].text != token.text or tokens[index].type == TokenType.NORMAL:
            # llama.cpp looks for added tokens in the raw text, before spaces become ▁.
            plain = token.type == TokenType.USER_DEFINED and not byte_level
            tokens[index] = replace(token, text=token.text.replace("▁", " ")) if plain else token

    padded = [tokens.get(index) or _Token(f"[PAD{index}]", TokenType.UNUSED, -10000.0) for index in range(size)]
    writer.add_token_list([token.text for token in padded])
    writer.add_token_types([token.type for token in padded])
    if not byte_level:
        writer.add_token_scores([token.score for token in padded])
    if isinstance(clean_spaces := settings.get("clean_up_tokenization_spaces"), bool):
        writer.add_bool("tokenizer.ggml.clean_spaces", clean_spaces)
    named = {token.text: index for index, token in sorted((tokens | added).items(), reverse=True)}  # the first id wins
    add_special_tokens(writer, tokenizer, settings, config, named, size)
    add_chat_template(writer, folder, settings)


def _load_tokenizer(path: Path) -> Tokenizer | None:
    if not path.exists():
        return None
    text = read_text(path)
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"{path.name} is not a valid tokenizer: {error}") from error


def _steps(stage: Any) -> list[dict[str, Any]]:
    """The steps of a normalizer or pre-tokenizer, with sequences flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage.get("normalizers") or stage.get("pretokenizers", []) for step in _steps(inner)]


def _has_step(spec: dict[str, Any], kind: str) -> bool:
    return any(step["type"] == kind for step in _steps(spec["pre_tokenizer"]))


def _add_byte_level(writer: GGUFWriter, spec: dict[str, Any]) -> dict[int, _Token]:
    if not spec["model"]["merges"]:
        raise ModelError("tokenizer.json lists no merges")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(identify(spec))
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    return {index: _Token(text, TokenType.NORMAL) for text, index in spec["model"]["vocab"].items()}


def _add_sentencepiece(writer: GGUFWriter, path: Path, settings: dict[str, Any]) -> dict[int, _Token]:
    require(path)
    model = SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(path.read_bytes())
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"{path.name} is damaged, or is not a SentencePiece model") from error
    space_prefix = settings.get("add_prefix_space")
    _declare_sentencepiece(writer, model.Normalize("a").startswith("▁") if space_prefix is None else bool(space_prefix))
    tests = {
        TokenType.UNKNOWN: model.IsUnknown,
        TokenType.CONTROL: model.IsControl,
        TokenType.UNUSED: model.IsUnused,
        TokenType.BYTE: model.IsByte,
    }
    tokens = {}
    for index in range(model.GetPieceSize()):
        kind = next((kind for kind, test in tests.items() if test(index)), TokenType.NORMAL)
        tokens[index] = _Token(model.IdToPiece(index), kind, model.GetScore(index))
    return tokens


def _add_byte_fallback(writer: GGUFWriter, spec: dict[str, Any]) -> dict[int, _Token]:
    """A SentencePiece model that survives only as merges. Scoring each piece by its merge's rank keeps their order."""
    steps = _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"])
    space_prefix = any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    _declare_sentencepiece(writer, space_prefix)
    merges = spec["model"]["merges"]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    tokens = {}
    for text, index in spec["model"]["vocab"].items():
        kind = TokenType.BYTE if _BYTE_SPELLING.fullmatch(text) else TokenType.NORMAL
        if text == spec["model"]["unk_token"]:
            kind = TokenType.UNKNOWN
        tokens[index] = _Token(text, kind, -float(ranks.get(text, len(merges))))
    return tokens


def _declare_sentencepiece(writer: GGUFWriter, space_prefix: bool) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(space_prefix)


def _added_tokens(folder: Path, settings: dict[str, Any], spec: dict[str, Any]) -> dict[int, _Token]:
    """The tokens that are matched whole. Three files may list them, and the later ones say more."""
    listed = read_json(folder / "added_tokens.json", optional=True)
    try:
        entries = {int(index): {"content": text} for text, index in listed.items()}
        entries |= {entry["id"]: entry for entry in spec.get("added_tokens", [])}
        entries |= {int(index): entry for index, entry in (settings.get("added_tokens_decoder") or {}).items()}
        tokens = {}
        for index, entry in entries.items():
            control = _CONTROL_SPELLING.fullmatch(entry["content"]) or entry.get("special")
            tokens[index] = _Token(entry["content"], TokenType.CONTROL if control else TokenType.USER_DEFINED, -1000.0)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"added_tokens.json or tokenizer_config.json has a malformed token: {error!r}") from error
    if min(tokens, default=0) < 0:
        raise ModelError(f"an added token has the negative id {min(tokens)}")
    return tokens
