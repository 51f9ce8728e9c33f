"""Text to tokens and back: tokenizers, chat templates and stop strings."""

from forerun.text.chat import ChatTemplate
from forerun.text.stream import TextStream
from forerun.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "TextStream", "Tokenizer"]
