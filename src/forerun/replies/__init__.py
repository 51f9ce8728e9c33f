"""A chat with tools and reasoning: the prompt and the grammar for a model's template, and the parts of its reply."""

from forerun.replies.chat import Chat, Tool
from forerun.replies.events import Event
from forerun.replies.exchange import Exchange
from forerun.replies.parser import Parser

__all__ = ["Chat", "Event", "Exchange", "Parser", "Tool"]
