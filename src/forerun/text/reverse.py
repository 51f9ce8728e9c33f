"""Reverse prompts: texts at which the model hands control back. Unlike stop strings, they stay in the output."""

from collections import deque
from collections.abc import Iterable, Sequence

from forerun.text.tokenizer import Tokenizer

_TOKENS = 32  # that are looked at


class ReversePrompts:
    """Watches a text. `slack` is how many bytes may follow a reverse prompt."""

    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer, slack: int, history: Iterable[int]) -> None:
        self._texts, self._tokenizer, self._slack = [text.encode() for text in texts], tokenizer, slack
        self._ids = {ids[0] for text in texts if len(ids := tokenizer.encode(text)) == 1}
        self._recent = deque(history, _TOKENS)

    def push(self, token: int) -> bool:
        self._recent.append(token)
        return self.matched

    @property
    def matched(self) -> bool:
        if not self._texts or not self._recent:
            return False
        text = b"".join(self._tokenizer.piece(token, special=True) for token in self._recent)
        return self._recent[-1] in self._ids or any(one in text[-len(one) - self._slack :] for one in self._texts)
