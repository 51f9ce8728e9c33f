"""The images of a chat. Each leaves a marker in its message's text, so whatever rearranges texts moves images too."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from forerun.errors import InputError, UnsupportedInputError
from forerun.graph.chunks import Chunk

MEDIA_MARKER = "<__media__>"  # where a user wants an image in a plain text

_SECRET = f"image{secrets.token_hex(16)}n"  # no text can spell it, and no template escapes it
MARKER = re.compile(rf"{_SECRET}(\d{{1,9}})n")
_IMAGES = "image", "image_url", "input_image"
NOT_YET = "audio", "audio_url", "input_audio", "video", "video_url", "input_video"


class Attachment(NamedTuple):
    field: str  # for errors
    source: object


class MediaEncoder(Protocol):
    """What a prompt needs of a vision encoder."""

    placeholder: str  # what a chat template writes for an image

    def expand(self, images: Sequence[Attachment]) -> list[list[str | Chunk]]:
        """For each, the markup and the chunks that stand for it."""


def marker(index: int) -> str:
    return f"{_SECRET}{index}n"


def detach(messages: Any) -> tuple[Any, list[Attachment]]:
    """Copies of the messages, with a marker as the text of each image part. What is misshapen stays as it is."""
    images: list[Attachment] = []

    def marked(part: Any, field: str) -> Any:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in NOT_YET:
            raise UnsupportedInputError(f"{field}: audio and video are not supported")
        if kind not in _IMAGES:
            return part
        named = part.get("field")  # a dialect that has rearranged the messages says where the part came from
        field = named[:200] if isinstance(named, str) else field
        images.append(Attachment(field, _source(part, field)))
        return {"type": "text", "text": marker(len(images) - 1)}

    def copied(message: Any, field: str) -> Any:
        if not isinstance(message, Mapping) or not isinstance(parts := message.get("content"), list | tuple):
            return message
        return {**message, "content": [marked(part, f"{field}.content[{at}]") for at, part in enumerate(parts)]}

    if not isinstance(messages, list | tuple):
        return messages, images
    return [copied(message, f"messages[{at}]") for at, message in enumerate(messages)], images


def joined(texts: Sequence[str]) -> str:
    """Parts go on lines of their own, but what stands around an image is the model's business."""
    is_text = [not MARKER.fullmatch(text) for text in texts]
    return "".join("\n" * (at > 0 and is_text[at - 1] and is_text[at]) + text for at, text in enumerate(texts))


def with_markers(text: str, count: int, start: int = 0) -> str:
    """Puts that many images where the text has MEDIA_MARKER, or else before it."""
    if not count or MEDIA_MARKER not in text:
        return "".join(map(marker, range(start, start + count))) + text
    first, *rest = text.split(MEDIA_MARKER)
    if len(rest) != count:
        raise InputError(f"the text has {len(rest)} of {MEDIA_MARKER}, but the number of images is {count}")
    return first + "".join(marker(at) + after for at, after in enumerate(rest, start))


def split(text: str) -> Iterator[str | int]:
    """The texts between the markers, and the number of each marker's image."""
    return (int(piece) if at % 2 else piece for at, piece in enumerate(MARKER.split(text)) if piece)


def _source(part: Mapping[str, Any], field: str) -> object:
    """As OpenAI, transformers and Anthropic spell it."""
    match next(
        (part[key] for key in ("image_url", "image", "url", "path", "source") if part.get(key) is not None), None
    ):
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"
        case {"url": str(url)}:
            return url
        case None | Mapping():
            raise InputError(f"{field} has no image: expected a URL, such as a data URL")
        case source:
            return source
