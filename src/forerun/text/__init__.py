"""Text to tokens and back. The names listed here are public, for programs that need a model's text and no weights."""

import importlib
from typing import TYPE_CHECKING

from forerun.text.stream import TextStream
from forerun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.chat.template import ChatTemplate

__all__ = ["ChatTemplate", "TextStream", "Tokenizer"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Templates are built on this package, so they cannot be imported with it."""
        if name != "ChatTemplate":
            raise AttributeError(f"module 'forerun.text' has no attribute {name!r}")
        return importlib.import_module("forerun.chat.template").ChatTemplate
