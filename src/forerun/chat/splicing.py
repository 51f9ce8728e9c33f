"""Tokenizes a prompt that is made of texts, control tokens and images."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from forerun.errors import InputError
from forerun.media.attachments import Attachment, MediaEncoder, split
from forerun.text.tokenizer import Tokenizer

NO_ENCODER = "this model takes no images, or was given no projector with --mmproj"


def splice(
    tokenizer: Tokenizer,
    parts: Iterable[str | int],
    images: Sequence[Attachment] = (),
    encoder: MediaEncoder | None = None,
) -> list[int]:
    """A text may hold the images' markers, but spells no control token. Neighbouring texts are tokenized as one."""
    if images and not encoder:
        raise InputError(f"{images[0].field}: {NO_ENCODER}")
    if images and encoder:
        parts = _expanded(tokenizer, parts, encoder.expand(images))
    tokens: list[int] = []
    for _, run in groupby(parts, key=lambda part: isinstance(part, str)):
        alike = list(run)
        if texts := [part for part in alike if isinstance(part, str)]:
            tokens += tokenizer.encode("".join(texts), parse_special=False)
        tokens += (part for part in alike if isinstance(part, int))
    return tokens


def _expanded(
    tokenizer: Tokenizer, parts: Iterable[str | int], layouts: list[list[str | Sequence[int]]]
) -> Iterator[str | int]:
    for part in parts:
        if isinstance(part, int):
            yield part
            continue
        for piece in split(part):
            if isinstance(piece, str):
                yield piece
                continue
            for item in layouts[piece] if piece < len(layouts) else ():
                yield from tokenizer.split_control(item) if isinstance(item, str) else item
