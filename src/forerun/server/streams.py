"""Server-sent events."""

from collections.abc import AsyncIterator, Callable

from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from forerun.server.errors import ApiError
from forerun.server.run import Json


def event_stream(
    events: AsyncIterator[Json], failure: Callable[[ApiError], Json], *, named: bool = False, done: bool = False
) -> StreamingResponse:
    """With `named`, each event's `type` is its name too. With `done`, a good stream ends as OpenAI's do."""

    def frame(event: Json) -> bytes:
        # Some clients split lines wherever Unicode allows it, so nothing but ASCII is sent.
        return (
            (f"event: {event['type']}\n" if named else "").encode()
            + b"data: "
            + to_json(event, ensure_ascii=True)
            + b"\n\n"
        )

    async def frames() -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield frame(event)
        except Exception as error:  # the status has gone out already
            yield frame(failure(ApiError.of(error)))
        else:
            if done:
                yield b"data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(frames(), headers=headers, media_type="text/event-stream")
