"""Byte-level vocabularies with ranks and no merges: Kimi's tiktoken.model and Mistral's tekken.json."""

import base64
from pathlib import Path

from pydantic import Base64Bytes, BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from forerun.convert.folder import read_text
from forerun.convert.tokenizer_json import TokenizerSpec, first_error
from forerun.errors import ModelError
from forerun.text.bpe import byte_spelling
from forerun.text.pretokenizer import RULES

_RANK = TypeAdapter[int](NonNegativeInt)


class _TekkenConfig(BaseModel):
    pattern: str
    default_vocab_size: NonNegativeInt
    default_num_special_tokens: NonNegativeInt


class _TekkenToken(BaseModel):
    rank: NonNegativeInt
    token_bytes: Base64Bytes


class _TekkenSpecial(BaseModel):
    rank: NonNegativeInt
    token_str: str


class _Tekken(BaseModel):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial]  # the first files leave them out, but those come with a tokenizer.json


def read_tekken(path: Path) -> TokenizerSpec:
    try:
        file = _Tekken.model_validate_json(read_text(path))
    except ValidationError as error:
        raise ModelError(f"{path.name} is not a valid tokenizer: {first_error(error)}") from None
    first, size = file.config.default_num_special_tokens, file.config.default_vocab_size
    ranked = {first + token.rank: token.token_bytes for token in file.vocab if first + token.rank < size}
    spec = _from_ranks(ranked, file.config.pattern)
    spec.added = {token.rank: {"content": token.token_str, "special": True} for token in file.special_tokens}
    spec.single = [*(token.rank for token in file.special_tokens if token.token_str == "<s>"), None]
    return spec


def read_tiktoken(path: Path) -> TokenizerSpec:
    """The file does not say how words are split. Moonshot's checkpoints are the ones that use this name."""
    ranked = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranked[_RANK.validate_python(rank)] = base64.b64decode(token, validate=True)
        except ValueError:
            raise ModelError(f"line {number} of {path.name} is not a token and its rank: {line!r:.40}") from None
    return _from_ranks(ranked, *RULES["kimi-k2"].patterns)


def _from_ranks(ranked: dict[int, bytes], pattern: str) -> TokenizerSpec:
    """Any two neighbours may join if they make a token, so each way to cut a token in two is a merge."""
    spec = TokenizerSpec("BPE", {index: byte_spelling(token) for index, token in sorted(ranked.items())})
    for token in spec.vocab.values():
        cuts = [(token[:at], token[at:]) for at in range(1, len(token))]
        cuts = [(left, right) for left, right in cuts if left in spec.ids and right in spec.ids]
        spec.merges += sorted(cuts, key=lambda pair: spec.ids[pair[0]])
    spec.ignore_merges = True
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    spec.pre_tokenizers = [split, {"type": "ByteLevel", "use_regex": False}]
    return spec
