"""The one difference between `tokenizers` 0.x and 1.x that concerns us: 1.x compiles a tokenizer before it encodes."""

from collections.abc import Callable
from typing import Any


def encoder(model: Any, normalizer: Any = None, pre_tokenizer: Any = None) -> Callable[[str], list[int]]:
    """A function from a text to its ids. Threads may share it."""
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer(model)
    if normalizer is not None:
        tokenizer.normalizer = normalizer
    if pre_tokenizer is not None:
        tokenizer.pre_tokenizer = pre_tokenizer
    if hasattr(tokenizer, "compile"):
        tokenizer = tokenizer.compile()
    elif normalizer is None and pre_tokenizer is None:  # `encode` would keep offsets and masks for every token
        return lambda text: [token.id for token in model.tokenize(text)]
    return lambda text: tokenizer.encode(text).ids
