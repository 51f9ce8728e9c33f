"""Replies, server-sent events and errors, as HTTP responses."""

import asyncio
from collections.abc import AsyncIterator

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException

from forerun.dialects.errors import ApiError
from forerun.dialects.fields import Json
from forerun.dialects.routes import dumps
from forerun.dialects.service import EventStream


async def reply_response(reply: object) -> Response:
    if not isinstance(reply, EventStream):
        return Response(await asyncio.to_thread(dumps, reply), media_type="application/json")
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_frames(reply), headers=headers, media_type="text/event-stream")


def error_response(error: Exception, path: str) -> Response:
    if isinstance(error, RequestValidationError):  # each place starts with the part of the request, such as its body
        error = ApiError.of_faults([{**fault, "loc": fault["loc"][1:]} for fault in error.errors()])
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail).with_headers(error.headers or {})
    error = ApiError.of(error)
    body = error.anthropic_body() if path.startswith("/v1/messages") else error.body()
    return JSONResponse(body, error.status, error.headers)


async def _frames(stream: EventStream) -> AsyncIterator[bytes]:
    def frame(event: Json) -> bytes:
        name = f"event: {event['type']}\n" if stream.named else ""
        # Some clients split lines wherever Unicode allows it, so nothing but ASCII is sent.
        return b"%bdata: %b\n\n" % (name.encode(), dumps(event, ascii_only=True))

    try:
        async for event in stream.events:
            yield frame(event)
    except Exception as error:  # the status has gone out already
        yield frame(stream.failure(ApiError.of(error)))
    else:
        if stream.done:
            yield b"data: [DONE]\n\n"
