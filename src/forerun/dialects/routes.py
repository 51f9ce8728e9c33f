"""Which function answers which path. Each takes a body and a `Client`, and returns JSON or an `EventStream`."""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, get_type_hints

from pydantic_core import to_json

from forerun.dialects import anthropic, chat, completions, embeddings, native, responses
from forerun.dialects.fields import Body
from forerun.dialects.service import Client

Handler = Callable[[Any, Client], Awaitable[Any]]

ROUTES: dict[str, Handler] = {
    **dict.fromkeys(("/v1/chat/completions", "/chat/completions"), chat.chat_completions),
    "/apply-template": chat.apply_template,
    "/v1/completions": completions.completions,
    **dict.fromkeys(("/v1/responses", "/responses"), responses.responses),
    "/v1/messages": anthropic.messages,
    "/v1/messages/count_tokens": anthropic.count_tokens,
    **dict.fromkeys(("/completion", "/completions"), native.completion),
    "/infill": native.infill,
    "/v1/embeddings": embeddings.openai_embeddings,
    **dict.fromkeys(("/embedding", "/embeddings"), embeddings.embeddings),
    **dict.fromkeys(("/rerank", "/reranking", "/v1/rerank", "/v1/reranking"), embeddings.rerank),
}


@cache
def body_type(handler: Handler) -> type[Body]:
    kind: type[Body] = get_type_hints(handler)["body"]
    return kind


def dumps(content: object, *, ascii_only: bool = False) -> bytes:
    """A reply may hold arrays. The standard library takes longer to spell them than a small model to make them."""
    return to_json(content, ensure_ascii=ascii_only, fallback=lambda array: array.tolist(), inf_nan_mode="null")
