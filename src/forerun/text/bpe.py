"""Byte-level BPE, the tokenizer model `gpt2`."""

import logging
from functools import cached_property
from typing import Any

from forerun.errors import ModelError
from forerun.text.splitting import RULES, WordSplitter
from forerun.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# Tokens spell a visible Latin-1 byte as itself, and the other bytes in order from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_LETTERS = [chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256)]
_BYTES = {letter: bytes([byte]) for byte, letter in enumerate(_LETTERS)}


class BytePairs:
    space_prefix = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, file = vocabulary, vocabulary.file
        self._merges = vocabulary.strings("tokenizer.ggml.merges")
        name = file.get("tokenizer.ggml.pre", str, "")
        if not name:
            log.warning("%s names no splitting rule in tokenizer.ggml.pre; the default one may not suit it", file.path)
        elif name not in RULES:
            raise ModelError(f"{file.path}: unknown splitting rule {name!r:.40} in tokenizer.ggml.pre")
        self._rule = RULES[name or "default"]
        self.add_bos = self._rule.add_bos
        self.words = WordSplitter(self._rule)

    def encode_word(self, word: str) -> list[int]:
        ids, control = self._vocabulary.ids, self._vocabulary.control
        spelling = word.encode().decode("latin-1").translate(_LETTERS)
        if self._rule.whole_words and spelling in ids:
            symbols = [spelling]
        else:
            symbols = [token.value for token in self._merger.tokenize(spelling)]
        tokens = []
        for symbol in symbols:
            if symbol in ids and ids[symbol] not in control:
                tokens.append(ids[symbol])
            else:  # plain text never becomes a control token, and a byte without a token is dropped
                tokens += (ids[letter] for letter in symbol if letter in ids)
        return tokens

    def piece(self, spelling: str) -> bytes:
        return b"".join(_BYTES.get(letter) or letter.encode("utf-8", "surrogateescape") for letter in spelling)

    @cached_property
    def _merger(self) -> Any:
        from tokenizers.models import BPE

        # The library must know every symbol, token or not: it would join the neighbours of a byte that it lacks.
        # Of a repeated merge it would keep the last rank, where the first counts.
        merges = [merge.partition(" ")[::2] for merge in dict.fromkeys(self._merges)]
        symbols = dict.fromkeys(_LETTERS)
        symbols.update(dict.fromkeys(map("".join, merges)))
        merges = [merge for merge in merges if merge[0] in symbols and merge[1] in symbols]
        try:
            return BPE(dict(zip(symbols, range(len(symbols)), strict=True)), merges, cache_capacity=0)
        except (TypeError, UnicodeError):
            raise ModelError(f"{self._vocabulary.file.path}: tokenizer.ggml.merges is not valid UTF-8") from None
