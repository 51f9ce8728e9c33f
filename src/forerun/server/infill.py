"""The prompt that asks a code model for what lies between a prefix and a suffix."""

from collections.abc import Sequence

from forerun.server.errors import ApiError
from forerun.server.fields import Body, Mixed
from forerun.server.service import Service


class Snippet(Body):
    text: str
    filename: str = "tmp"


def infill_prompt(
    service: Service,
    prefix: str | Mixed,
    suffix: str | Mixed,
    snippets: Sequence[Snippet] = (),
    typed: str | Mixed = "",
) -> list[int]:
    """`snippets` are from other files. `typed` is the start of the present line, which editors send apart."""
    t = service.runtime.tokenizer
    if t.fim_pre is None or t.fim_suf is None or t.fim_mid is None:
        raise ApiError(
            400,
            "infill is not supported by this model: it has no prefix, suffix and middle tokens",
            type="not_supported_error",
        )

    def text(content: str | Mixed) -> list[int]:
        return service.tokenize(content, add_special=False, parse_special=False)

    tokens = [] if t.fim_rep is None else [t.fim_rep, *text("myproject\n")]
    for snippet in snippets:
        tokens += text("\n\n--- snippet ---\n\n") if t.fim_sep is None else [t.fim_sep, *text(f"{snippet.filename}\n")]
        tokens += text(snippet.text)
    tokens += [] if t.fim_sep is None else [t.fim_sep, *text("filename\n")]
    tokens += [t.bos] if t.add_bos and t.bos is not None else []
    before, after = [t.fim_pre, *text(prefix), *text(typed)], [t.fim_suf, *text(suffix)]
    return [*tokens, *(after + before if service.settings.suffix_first else before + after), t.fim_mid]
