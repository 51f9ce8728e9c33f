"""A chat that grows by a turn at a time."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from forerun.chat.template import ChatTemplate
from forerun.errors import ForerunError
from forerun.graph.prompt import Prompt
from forerun.media.attachments import Attachment, with_markers
from forerun.text.tokens import common_length


class Turn(NamedTuple):
    added: Prompt  # what the template adds for the message, after the last reply's end token
    whole: Prompt | None  # the whole conversation, if the template has changed its earlier part


class Conversation:
    """Keeps the messages. The model's own tokens are never tokenized again, which could change them."""

    def __init__(self, template: ChatTemplate, system: str | None, **variables: object) -> None:
        self._template, self._variables = template, variables
        self._messages = [{"role": "system", "content": system}] if system else []
        self._images: list[Attachment] = []
        self._text = ""  # as the model has seen it

    @property
    def awaits_reply(self) -> bool:
        return bool(self._text)

    def opening(self) -> Prompt:
        """The system message alone, where the template can write that."""
        with suppress(ForerunError):
            return self._encode(self._messages, False) if self._messages else Prompt()
        return Prompt()

    def say(self, message: str, images: Sequence[Attachment] = ()) -> Turn:
        content = with_markers(message, len(images), len(self._images))
        self._images += images
        messages = [*self._messages, {"role": "user", "content": content}]
        whole, text = self._encode(messages, True), self._template.render(messages, **self._variables)  # type: ignore[arg-type]
        earlier = self._encode(self._messages, False) if self._text else self.opening()
        ends = self._template.tokenizer.end_of_generation
        while len(earlier) > 1 and ends.issuperset(earlier[-2:]):  # Phi-3 closes a finished chat with one more
            del earlier[-1:]
        turns, places = sum(token in ends for token in earlier), [at for at, token in enumerate(whole) if token in ends]
        by_turns = self._text and 0 < turns <= len(places)
        known = places[turns - 1] + 1 if by_turns else common_length(earlier, whole)
        continues = self._text and text.startswith(self._text)
        self._messages, self._text = [*messages, {"role": "assistant", "content": ""}], text
        return Turn(whole[known:], None if continues else whole)

    def hear(self, reply: str) -> None:
        """Adds to the reply to the last message."""
        self._messages[-1]["content"] += reply
        self._text += reply

    def _encode(self, messages: Sequence[dict[str, str]], add_generation_prompt: bool) -> Prompt:
        return self._template.encode_continued(messages, self._variables, (), add_generation_prompt, self._images)
