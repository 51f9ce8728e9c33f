"""Text to tokens and back: tokenizers and stop strings."""

from forerun.text.stream import TextStream
from forerun.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
