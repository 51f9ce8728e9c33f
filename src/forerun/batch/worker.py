"""One engine, which answers rows by calling the server's routes without a socket."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import xxhash
from pydantic_core import from_json, to_json
from starlette.types import Message

from forerun.batch.results import Result, answered
from forerun.batch.rows import Row
from forerun.server.app import create_app
from forerun.server.blueprint import Blueprint
from forerun.server.settings import MOST_CHOICES

_ROWS_AHEAD = 4  # are tokenized while they wait for a slot
_SPARE_PAGES = 8  # rows with one prefix run together, so old prefixes need not fill the pool


def rows_at_once(blueprint: Blueprint) -> int:
    """How many rows keep a worker busy."""
    return blueprint.settings.slots + _ROWS_AHEAD


class Worker:
    def __init__(self, blueprint: Blueprint) -> None:
        # Rows are limited in size as they are read, and in number by the job.
        settings = replace(blueprint.settings, queue=rows_at_once(blueprint) * MOST_CHOICES, body_bytes=2**62)
        backend = replace(blueprint.backend, spare_pages=_SPARE_PAGES)
        self._app, self._seed = create_app(settings), settings.sampling.seed
        self._app.state.service = replace(blueprint, backend=backend, settings=settings).open()

    def close(self) -> None:
        self._app.state.service.close()

    async def answer(self, row: Row) -> Result:
        body = from_json(row.body) | {"stream": False}
        if body.get("seed") is None and self._seed is None:  # so that it matters not when or where a row runs
            body["seed"] = xxhash.xxh32_intdigest(str(row.custom_id).encode()) >> 1
        status, reply = await self._post(row.url, to_json(body))
        return answered(row, status, from_json(reply))

    async def _post(self, path: str, body: bytes) -> tuple[int, bytes]:
        incoming, outgoing = asyncio.Queue[Message](), list[Message]()
        incoming.put_nowait({"type": "http.request", "body": body})

        async def send(message: Message) -> None:
            outgoing.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        with suppress(Exception):  # the app logs it and sends a 500, before it raises it again
            await self._app(scope, incoming.get, send)
        start, *pieces = outgoing
        return start["status"], b"".join(piece["body"] for piece in pieces)
