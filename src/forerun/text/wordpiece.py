"""WordPiece, the tokenizer model `bert`. In a GGUF file `▁` starts a word, and other tokens continue one."""

import re
import unicodedata

from forerun.text.vocabulary import Vocabulary

_LONGEST_WORD = 100  # BERT was trained with longer ones as unknown
_WORDS = re.compile(r"[ \n]*[^ \n]+|[ \n]+")
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf"
    "\U0002f800-\U0002fa1f]"
)


class WordPieces:
    """Short enough in Python, which spares an embedding model the memory of `tokenizers` and its copy of the tokens."""

    add_bos = True
    space_prefix = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = {spelling: token for spelling, token in vocabulary.ids.items() if token not in vocabulary.control}
        self._longest = max(map(len, self._ids), default=0)
        self._unknown = [] if vocabulary.unk is None else [vocabulary.unk]
        lowercase = vocabulary.file.get("tokenizer.ggml.normalizer.lowercase", bool, True)
        strip_accents = vocabulary.file.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
        self._normal_forms = _NormalForms(lowercase, strip_accents)

    def words(self, text: str) -> list[str]:
        return _WORDS.findall(text)

    def encode_word(self, word: str) -> list[int]:
        parts = word.translate(self._normal_forms).split()
        return [token for part in parts for token in self._longest_matches("▁" + part)]

    def piece(self, spelling: str) -> bytes:
        return spelling.replace("▁", " ").encode("utf-8", "surrogateescape")

    def _longest_matches(self, word: str) -> list[int]:
        # Unless the vocabulary has it as a character, a ▁ in the text must not pass for the start of a word.
        if len(word) > 1 + _LONGEST_WORD or ("▁" in word[1:] and "▁▁" not in self._ids):
            return self._unknown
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


class _NormalForms(dict[int, str]):
    """A table for `str.translate`, filled as characters turn up."""

    def __init__(self, lowercase: bool, strip_accents: bool) -> None:
        self._lowercase, self._strip_accents = lowercase, strip_accents

    def __missing__(self, code: int) -> str:
        text = chr(code)
        if self._strip_accents:
            text = "".join(part for part in unicodedata.normalize("NFD", text) if unicodedata.category(part) != "Mn")
        text = "".join(map(_spaced, text.lower() if self._lowercase else text))
        if len(self) < 1 << 14:
            self[code] = text
        return text


def _spaced(character: str) -> str:
    """The character between spaces if it is a word by itself, a space if it is blank, and nothing if invisible."""
    category = unicodedata.category(character)
    if character in "\t\n\r" or category[0] == "Z":
        return " "
    if character == "\ufffd" or category in ("Cc", "Cf", "Co"):
        return ""
    if category[0] == "P" or (category[0] == "S" and character.isascii()) or _IDEOGRAPH.match(character):
        return f" {character} "
    return character
