"""Turns generated tokens into text as they come."""

import codecs
import re

from forerun.text.tokenizer import Tokenizer

# transformers' `clean_up_tokenization_spaces` takes the spaces out of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_UNFINISHED = re.compile(r" [ 'nvr]{0,16}\Z")  # an end that more text may turn into one of them


class TextStream:
    """Holds back the bytes of a character until its last token arrives. Bytes that form none become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, special: bool | frozenset[int] = False, *, fresh: bool = False) -> None:
        """`special` is whether control tokens are spelled out, or which.

        A `fresh` text continues no prompt, as with an encoder-decoder model: it loses the space that encoding would
        add, and those before punctuation if the vocabulary asks.
        """
        self._tokenizer, self._special = tokenizer, special
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space, self._clean = fresh and tokenizer.space_prefix, fresh and tokenizer.clean_spaces
        self._held = ""

    def push(self, token: int) -> str:
        special = token in self._special if isinstance(self._special, frozenset) else bool(self._special)
        piece = self._tokenizer.piece(token, special=special)
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        text = self._decoder.decode(piece)
        if not self._clean:
            return text
        text = self._held + text
        end = found.start() if (found := _UNFINISHED.search(text)) else len(text)
        self._held = text[end:]
        return _cleaned(text[:end])

    def flush(self) -> str:
        """Ends the stream, with U+FFFD if it ends inside a character."""
        held, self._held = self._held, ""
        return _cleaned(held) + self._decoder.decode(b"", final=True)


def _cleaned(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
