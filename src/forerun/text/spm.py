"""BPE on characters, with ▁ for a space and tokens for the bytes of a character that has none of its own."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from forerun.errors import ModelError
from forerun.text.bpe import merge_pairs
from forerun.text.library import bpe_encoder
from forerun.text.vocabulary import Vocabulary

_BYTES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_LINE_STARTS = re.compile(r"(?<![^\n])(?=[^▁\n])")
_METASPACE_WORDS = re.compile(r"\n+|▁[^▁\n]*")
UNKNOWN_PIECE = " unknown"  # no token that text can reach holds a plain space
UNREACHABLE = re.compile(r"[ \0\ud800-\udfff]|\A\Z")


def piece_bytes(spelling: str) -> bytes:
    return _BYTES.get(spelling) or spelling.replace("▁", " ").encode("utf-8", "surrogateescape")


def load_processor(model: Any, vocabulary: Vocabulary) -> Any:
    from sentencepiece import SentencePieceProcessor

    try:
        return SentencePieceProcessor(model_proto=model.SerializeToString())
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"{vocabulary.file.path}: the vocabulary is not valid: {error}") from None


class _CharacterBpe:
    add_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def words(self, text: str) -> list[str]:
        return self._word_pattern.findall(text.replace(" ", "▁"))

    def piece(self, spelling: str) -> bytes:
        return piece_bytes(spelling)

    @cached_property
    def _word_pattern(self) -> re.Pattern[str]:
        """SentencePiece has no words, but a cut that no token spans changes nothing and lets results be reused."""
        spellings, steps = " ".join(self._vocabulary.tokens), ["[^▁\n]++"]
        for separator in "▁\n":
            if before := set(re.findall(f"(?<=([^ ])){separator}", spellings)):
                steps.append(f"(?<=[{re.escape(''.join(before))}]){separator}")
        return re.compile(f".(?:{'|'.join(steps)})*+", re.DOTALL)


class MergeListBpe(_CharacterBpe):
    """The tokenizer model `gemma4`: neighbours join in the order of a list of merges."""

    space_prefix = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._merges = vocabulary.strings("tokenizer.ggml.merges")

    def encode_word(self, word: str) -> list[int | None]:
        vocabulary, tokens = self._vocabulary, list[int]()
        for token in self._encode(word):
            if token in vocabulary.control:  # plain text never becomes one
                tokens += (part for letter in vocabulary.tokens[token] for part in self._encode(letter))
            else:
                tokens.append(token)
        return [token if token < len(vocabulary) else None for token in tokens]

    @cached_property
    def _encode(self) -> Callable[[str], list[int]]:
        """A byte that the vocabulary lacks gets an id past its end."""
        ids = {spelling: len(self._vocabulary) + byte[0] for spelling, byte in _BYTES.items()} | self._vocabulary.ids
        try:
            return bpe_encoder(ids, merge_pairs(self._merges), byte_fallback=True)
        except ValueError as error:
            raise ModelError(f"{self._vocabulary.file.path}: the merges are not valid: {error!s:.200}") from None


class MetaspaceBpe(MergeListBpe):
    """The splitting rule `mmbert`: every space starts a word, and a line that lacks a leading space gains one."""

    def words(self, text: str) -> list[str]:
        return _METASPACE_WORDS.findall(_LINE_STARTS.sub("▁", text.replace(" ", "▁")))


class SentencePieceBpe(_CharacterBpe):
    """The tokenizer model `llama`: neighbours join in the order of the joined token's score."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._scores = vocabulary.per_token("tokenizer.ggml.scores", 0.0)
        self.space_prefix = vocabulary.file.get("tokenizer.ggml.add_space_prefix", bool, True)

    def encode_word(self, word: str) -> list[int | None]:
        processor, tokens = self._processor
        return [tokens[piece] for piece in processor.encode(word)]

    @cached_property
    def _processor(self) -> tuple[Any, list[int | None]]:
        """The library's model of the tokens that plain text may become, and our id for each of its pieces."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        vocabulary, scores = self._vocabulary, self._scores.tolist()
        model = ModelProto(
            trainer_spec={"model_type": "BPE", "byte_fallback": True},
            normalizer_spec={"add_dummy_prefix": False, "remove_extra_whitespaces": False},
        )
        add = model.pieces.add
        add(piece=UNKNOWN_PIECE, type="UNKNOWN")
        tokens: list[int | None] = [None]
        for spelling in _BYTES:
            add(piece=spelling, type="BYTE")
            tokens.append(vocabulary.ids.get(spelling))
        tokens[1] = vocabulary.ids.get("\0", tokens[1])  # the library allows no piece for NUL, so it comes as a byte
        for spelling, token in vocabulary.ids.items():
            if token not in vocabulary.control and spelling not in _BYTES and not UNREACHABLE.search(spelling):
                add(piece=spelling, score=scores[token])
                tokens.append(token)
        return load_processor(model, vocabulary), tokens
