"""Turns generated tokens into text as they come."""

import codecs

from forerun.text.tokenizer import Tokenizer


class TextStream:
    """Holds back the bytes of a character until its last token arrives. Bytes that form none become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, special: bool | frozenset[int] = False) -> None:
        """`special` is whether control tokens are spelled out, or which."""
        self._tokenizer, self._special = tokenizer, special
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        special = token in self._special if isinstance(self._special, frozenset) else bool(self._special)
        return self._decoder.decode(self._tokenizer.piece(token, special=special))

    def flush(self) -> str:
        """Ends the stream, with U+FFFD if it ends inside a character."""
        return self._decoder.decode(b"", final=True)
