"""One model, which answers rows in the dialects that the server speaks."""

import xxhash
from pydantic_core import from_json

from forerun.batch.record import Record, model_digests, recorded_options
from forerun.batch.results import Result, answered, refused
from forerun.batch.rows import Row
from forerun.dialects.config import ServiceConfig
from forerun.dialects.errors import ApiError
from forerun.dialects.routes import ROUTES, body_type
from forerun.dialects.service import Client, Service

_ROWS_AHEAD = 4  # are tokenized while they wait for a slot
_SPARE_PAGES = 8  # rows with one prefix run together, so old prefixes need not fill the pool


def rows_at_once(config: ServiceConfig) -> int:
    """How many rows keep a worker busy."""
    return config.slots + _ROWS_AHEAD


class Worker:
    def __init__(self, config: ServiceConfig) -> None:
        self._service = Service(config, spare_pages=_SPARE_PAGES)
        self._record = model_digests(self._service.model) | recorded_options(self._service.config)
        self.rows_at_once = rows_at_once(config)

    async def record(self) -> Record:
        return self._record

    def close(self) -> None:
        self._service.close()

    async def answer(self, row: Row) -> Result:
        body, handler, client = from_json(row.body) | {"stream": False}, ROUTES[row.url], Client(self._service)
        if body.get("seed") is None and "seed" not in self._service.config.defaults:
            # So that it matters not when or where a row runs.
            body["seed"] = xxhash.xxh32_intdigest(str(row.custom_id).encode()) >> 1
        try:
            with client.cleanup:
                return answered(row, await handler(body_type(handler).model_validate(body), client), self._record)
        except Exception as error:
            return refused(row, ApiError.of(error))
