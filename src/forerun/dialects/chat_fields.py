"""What the three chat dialects have in common in a request."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from forerun.api.options import ChatOptions, Messages, format_schema
from forerun.dialects.errors import ApiError
from forerun.dialects.fields import GenerationBody, Json, with_options
from forerun.errors import InputError
from forerun.media.attachments import NOT_YET

ToolName = Annotated[str, Field(min_length=1, max_length=256)]


class ChatBody(with_options(GenerationBody, ChatOptions, reasoning_format=str)):  # type: ignore[misc]
    @abstractmethod
    def conversation(self) -> Messages:
        """In the shape of OpenAI's chat completions."""

    @abstractmethod
    def own_options(self) -> Json:
        """Those that the dialect spells its own way. None leaves one as it is."""

    def options(self, encode: Callable[[str], list[int]]) -> Json:
        options: Json = super().options(encode)
        return options | {name: value for name, value in self.own_options().items() if value is not None}


def checked_format(given: Json | None, field: str) -> Json | None:
    """For a `response_format` that goes by another name."""
    try:
        return given if given is not None and format_schema(given) is not None else None
    except InputError as error:
        raise ApiError(400, f"{field} {error}", field) from None


def unsupported(field: str, kind: object) -> ApiError:
    """For a part of a message."""
    status = 501 if kind in NOT_YET else 400
    return ApiError(status, f"{field}.type is {kind!r:.40}, which this server does not take there", field)
