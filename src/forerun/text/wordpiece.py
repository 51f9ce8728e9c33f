"""WordPiece, the tokenizer model `bert`. In a GGUF file `▁` starts a word, and other tokens continue one."""

import re
import unicodedata
from functools import lru_cache

from forerun.text.vocabulary import Vocabulary

_WORDS = re.compile(r"[ \n]*[^ \n]+|[ \n]+")
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf"
    "\U0002f800-\U0002fa1f]"
)


class WordPieces:
    """The `tokenizers` library is no help here: it gives up on words over a limit, and is cubic up to it."""

    add_bos = True
    space_prefix = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = {spelling: token for spelling, token in vocabulary.ids.items() if token not in vocabulary.control}
        self._longest = max(map(len, self._ids), default=0)
        self._unknown = [] if vocabulary.unk is None else [vocabulary.unk]

    def words(self, text: str) -> list[str]:
        return _WORDS.findall(text)

    def encode_word(self, word: str) -> list[int]:
        parts = "".join(map(_normalize, word)).split()
        return [token for part in parts for token in self._longest_matches("▁" + part)]

    def piece(self, spelling: str) -> bytes:
        return spelling.replace("▁", " ").encode("utf-8", "surrogateescape")

    def _longest_matches(self, word: str) -> list[int]:
        tokens, start = [], 0
        while start < len(word):
            match = word[start : start + self._longest]
            while match and match not in self._ids:
                match = match[:-1]
            if not match:
                return self._unknown
            tokens.append(self._ids[match])
            start += len(match)
        return tokens


@lru_cache(maxsize=1 << 14)
def _normalize(character: str) -> str:
    """The character in lower case without accents, between spaces if it is a word by itself."""
    character = unicodedata.normalize("NFD", character)[0]
    category = unicodedata.category(character)
    if character in "\t\n\v\f\r\x85" or category[0] == "Z":
        return " "
    if character == "\ufffd" or category in ("Cc", "Cf", "Co"):
        return ""
    if category[0] == "P" or (category[0] == "S" and character.isascii()) or _IDEOGRAPH.match(character):
        return f" {character} "
    return character.lower()
