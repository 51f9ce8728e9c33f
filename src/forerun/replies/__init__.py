"""A chat with tools and reasoning: the prompt and the grammar for a model's template, and the parts of its reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from forerun.text import ChatTemplate


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a JSON schema; empty for a tool that takes nothing


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]  # as in OpenAI's chat completions, with `reasoning_content`
    tools: Sequence[Tool] = ()
    choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel: bool = True
    schema: Mapping[str, Any] | None = None  # that the content must follow
    grammar: str | None = None  # likewise, in GBNF
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking
    add_generation_prompt: bool = True
    prefill: bool = True  # whether a last message of the assistant's is continued
    reasoning_apart: bool = True  # if not, it stays in the content, markers and all


class Event(NamedTuple):
    """A "call" begins a tool call, and its text is the tool's name. The texts of its "arguments" add up to JSON."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class Parser:
    """The events do not depend on how the text is cut up, other than in where their own texts are cut."""

    def push(self, text: str) -> list[Event]:
        return [Event("content", text)] if text else []

    def flush(self) -> list[Event]:
        return []


class Exchange:
    """One request's prompt, and what reads the replies to it. Raises InputError, naming the field."""

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template, self._chat = template, chat
        self.prompt = template.encode(chat.messages, add_generation_prompt=chat.add_generation_prompt, **chat.variables)
        # The fields of SamplingOptions that constrain the reply.
        self.constraints: dict[str, Any] = {"grammar": chat.grammar, "json_schema": chat.schema}
        self.shown: frozenset[int] = frozenset()  # the control tokens that the parser needs spelled out

    def text(self) -> str:
        """The prompt, for people to read."""
        chat = self._chat
        return self._template.render(chat.messages, add_generation_prompt=chat.add_generation_prompt, **chat.variables)

    def parser(self) -> Parser:
        return Parser()
