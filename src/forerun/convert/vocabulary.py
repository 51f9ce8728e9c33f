"""A checkpoint's tokenizer, as GGUF's list of tokens."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from forerun.convert.encoder_vocabulary import add_unigram, add_wordpiece
from forerun.convert.folder import read_json
from forerun.convert.special import add_chat_template, add_special_tokens
from forerun.convert.tokenizer_files import load_tokenizer, read_sentencepiece, read_settings, with_usual_specials
from forerun.convert.tokenizer_json import TokenizerSpec
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.settings import Config
from forerun.text.pretokenizer import identify_rule
from forerun.text.vocabulary import END_SPELLINGS, END_TOKENS_KEY

log = logging.getLogger(__name__)

# Many checkpoints forget to mark their control tokens as special.
_CONTROL_SPELLING = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@]")
# Their checkpoints call these special, but a reply cannot be understood without them.
_VISIBLE = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
_PLAIN_TYPES = (TokenType.NORMAL, TokenType.USER_DEFINED)
_BYTE_SPELLING = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class _Token:
    text: str
    type: TokenType
    score: float = 0.0


def add_vocabulary(writer: GGUFWriter, folder: Path, config: Config, checkpoint: Checkpoint) -> None:
    """Adds every tokenizer key. The list is padded to the number of rows in the embedding."""
    settings, size = read_settings(folder), checkpoint.settings.count("vocab_size")
    spec = load_tokenizer(folder, settings, checkpoint.tokenizer_class)
    kind, byte_level = spec.kind if spec else None, spec is not None and _is_byte_level(spec)
    settings = with_usual_specials(settings, checkpoint.tokenizer_class, kind)
    tokens = _add_model(writer, folder, spec, settings, checkpoint)
    nfc = spec is not None and any(step["type"] == "NFC" for step in spec.normalizers)
    if nfc or byte_level:  # a "no" is written too, or the default of the splitting rule applies
        writer.add_bool("tokenizer.ggml.normalizer.nfc", nfc)
    if (count := max(tokens, default=-1) + 1) > size:
        raise ModelError(f"the tokenizer has {count} tokens, but the model has room for {size}")

    added = _added_tokens(folder, settings, spec)
    if spec and _starts_words_at_spaces(spec):  # its runs of spaces never match
        added = {index: token for index, token in added.items() if token.text.strip("▁")}
    scored = not (byte_level or kind == "WordPiece")
    if scored and (beyond := sorted(added.keys() - tokens.keys())) != [*range(count, count + len(beyond))]:
        raise ModelError(f"added SentencePiece tokens must be numbered consecutively from {count}")
    for index, token in added.items():
        if index >= size:
            log.warning(
                "skipping added token %r: its id %d is not below the vocabulary size %d", token.text, index, size
            )
        elif index not in tokens or tokens[index].text != token.text or tokens[index].type in _PLAIN_TYPES:
            tokens[index] = token

    padded = [tokens.get(index) or _Token(f"[PAD{index}]", TokenType.UNUSED, -10000.0) for index in range(size)]
    # llama.cpp looks for user-defined tokens in the raw text, before spaces become ▁.
    raw = None if byte_level else TokenType.USER_DEFINED
    writer.add_token_list([token.text.replace("▁", " ") if token.type == raw else token.text for token in padded])
    writer.add_token_types([token.type for token in padded])
    if scored:
        writer.add_token_scores([token.score for token in padded])
    if isinstance(clean_spaces := settings.get("clean_up_tokenization_spaces"), bool):
        writer.add_bool("tokenizer.ggml.clean_spaces", clean_spaces)
    named = {token.text: index for index, token in sorted((tokens | added).items(), reverse=True)}  # the first id wins
    add_special_tokens(writer, spec, settings, config, named, size)
    _add_end_tokens(writer, folder, config, padded)
    add_chat_template(writer, folder, settings)


def _add_end_tokens(writer: GGUFWriter, folder: Path, config: Config, tokens: list[_Token]) -> None:
    """Where a checkpoint lists several, those that no engine knows by their spelling, such as GLM's `<|user|>`."""
    sources = read_json(folder / "generation_config.json", optional=True), config, config.get("text_config")
    lists = [source.get("eos_token_id") for source in sources if isinstance(source, Mapping)]
    listed = next((one for one in lists if isinstance(one, list)), [])
    known = [index for index in listed if type(index) is int and 0 <= index < len(tokens)]
    ends = [one for one in known if tokens[one].type == TokenType.CONTROL and tokens[one].text not in END_SPELLINGS]
    if ends:
        writer.add_array(END_TOKENS_KEY, known)
    for add, index in zip((writer.add_eom_token_id, writer.add_eot_token_id), reversed(ends), strict=False):
        add(index)  # llama.cpp has only these two keys


def _add_model(
    writer: GGUFWriter, folder: Path, spec: TokenizerSpec | None, settings: dict[str, Any], checkpoint: Checkpoint
) -> dict[int, _Token]:
    """Adds the keys of the tokenizer's algorithm, and returns its own tokens."""
    match spec:
        case TokenizerSpec(kind="WordPiece"):
            return {index: _Token(text, TokenType.NORMAL) for index, text in add_wordpiece(writer, spec).items()}
        case TokenizerSpec(kind="Unigram"):
            return _add_unigram(writer, spec)
        case TokenizerSpec() if _is_byte_level(spec):
            return _add_byte_level(writer, spec)
        case TokenizerSpec() if _starts_words_at_spaces(spec):
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre("mmbert")
            _add_merges(writer, spec)
            return _scored_by_merges(spec)
        case TokenizerSpec(kind="BPE", byte_fallback=True) if checkpoint.byte_fallback_model == "gemma4":
            return _add_merge_list(writer, spec)
        case _ if (folder / "tokenizer.model").exists():
            return _add_sentencepiece(writer, folder / "tokenizer.model", settings)
        case TokenizerSpec(kind="BPE", byte_fallback=True):
            return _add_byte_fallback(writer, spec)
        case TokenizerSpec():
            raise ModelError(f"tokenizer.json holds a {spec.kind} model that is neither byte-level nor byte-fallback")
    raise ModelError(
        "the checkpoint has neither tokenizer.json nor tokenizer.model, nor vocab.json with merges.txt,"
        " vocab.txt, spiece.model, sentencepiece.bpe.model, tekken.json or tiktoken.model"
    )


def _is_byte_level(spec: TokenizerSpec) -> bool:
    has_step = any(step["type"] == "ByteLevel" for step in spec.pre_tokenizers)
    return spec.kind == "BPE" and not spec.byte_fallback and has_step


def _starts_words_at_spaces(spec: TokenizerSpec) -> bool:
    """As mmBERT does. Unlike SentencePiece, it never joins two spaces."""
    match spec.pre_tokenizers:
        case [{"type": "Metaspace", "prepend_scheme": "always", "split": True}]:
            return (
                spec.kind == "BPE" and spec.byte_fallback and any(one["type"] == "Replace" for one in spec.normalizers)
            )
    return False


def _add_byte_level(writer: GGUFWriter, spec: TokenizerSpec) -> dict[int, _Token]:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(identify_rule(spec.normalizers, spec.pre_tokenizers, whole_words=spec.ignore_merges))
    _add_merges(writer, spec)
    return {index: _Token(text, TokenType.NORMAL) for index, text in spec.vocab.items()}


def _add_unigram(writer: GGUFWriter, spec: TokenizerSpec) -> dict[int, _Token]:
    add_unigram(writer, spec)
    tokens = {}
    for index, text in spec.vocab.items():
        kind = TokenType.BYTE if spec.byte_fallback and _BYTE_SPELLING.fullmatch(text) else TokenType.NORMAL
        tokens[index] = _Token(text, TokenType.UNKNOWN if text == spec.unknown else kind, spec.scores[index])
    return tokens


def _add_merge_list(writer: GGUFWriter, spec: TokenizerSpec) -> dict[int, _Token]:
    writer.add_tokenizer_model("gemma4")
    writer.add_add_space_prefix(False)
    _add_merges(writer, spec)
    return _scored_by_merges(spec)


def _add_merges(writer: GGUFWriter, spec: TokenizerSpec) -> None:
    if not spec.merges:
        raise ModelError("the tokenizer lists no merges")
    writer.add_token_merges([" ".join(pair) for pair in spec.merges])


def _add_sentencepiece(writer: GGUFWriter, path: Path, settings: dict[str, Any]) -> dict[int, _Token]:
    model = read_sentencepiece(path)
    space_prefix = bool(settings.get("add_prefix_space", model.normalizer_spec.add_dummy_prefix))
    _declare_sentencepiece(writer, space_prefix)
    tokens = {}
    for index, piece in enumerate(model.pieces):
        kind = TokenType(piece.type)  # GGUF took its numbers from SentencePiece
        if kind == TokenType.USER_DEFINED and space_prefix:  # or the text after each would gain a space
            kind = TokenType.NORMAL
        tokens[index] = _Token(piece.piece, kind, piece.score)
    return tokens


def _add_byte_fallback(writer: GGUFWriter, spec: TokenizerSpec) -> dict[int, _Token]:
    """A SentencePiece model that survives only as merges."""
    stages = spec.normalizers + spec.pre_tokenizers
    space_prefix = any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in stages)
    _declare_sentencepiece(writer, space_prefix)
    return _scored_by_merges(spec)


def _scored_by_merges(spec: TokenizerSpec) -> dict[int, _Token]:
    """Scoring each piece by its merge's rank keeps their order."""
    merges = spec.merges
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    tokens = {}
    for index, text in spec.vocab.items():
        kind = TokenType.BYTE if _BYTE_SPELLING.fullmatch(text) else TokenType.NORMAL
        if text == spec.unknown:
            kind = TokenType.UNKNOWN
        tokens[index] = _Token(text, kind, -float(ranks.get(text, len(merges))))
    return tokens


def _declare_sentencepiece(writer: GGUFWriter, space_prefix: bool) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(space_prefix)


def _added_tokens(folder: Path, settings: dict[str, Any], spec: TokenizerSpec | None) -> dict[int, _Token]:
    """The tokens that are matched whole. Three files may list them, and the later ones say more."""
    listed = read_json(folder / "added_tokens.json", optional=True)
    try:
        entries = {int(index): {"content": text} for text, index in listed.items()}
        entries |= spec.added if spec else {}
        entries |= {int(index): entry for index, entry in (settings.get("added_tokens_decoder") or {}).items()}
        tokens = {}
        for index, entry in entries.items():
            text = entry["content"]
            control = (_CONTROL_SPELLING.fullmatch(text) or entry.get("special")) and text not in _VISIBLE
            tokens[index] = _Token(text, TokenType.CONTROL if control else TokenType.USER_DEFINED, -1000.0)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"added_tokens.json or tokenizer_config.json has a malformed token: {error!r}") from error
    if min(tokens, default=0) < 0:
        raise ModelError(f"an added token has the negative id {min(tokens)}")
    return tokens
