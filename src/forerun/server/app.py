"""Puts the routes, the guard and the page together."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from forerun.dialects.errors import ApiError
from forerun.dialects.routes import ROUTES, Handler, body_type
from forerun.errors import ForerunError
from forerun.server.callers import Caller
from forerun.server.config import ServerConfig
from forerun.server.guard import Guard
from forerun.server.responses import error_response, reply_response
from forerun.server.routes import model, slots

_PAGE = Path(__file__).with_name("page")
# Whatever a model writes, the page runs and fetches nothing but its own files.
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_NOT_SERVED = "/audio/transcriptions", "/audio/translations", "/audio/speech"


def create_app(config: ServerConfig) -> FastAPI:
    """It answers 503 until `app.state.service` is set."""
    app = FastAPI(title="forerun", version=version("forerun"), docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service, app.state.config = None, config
    for path, handler in ROUTES.items():
        app.add_api_route(path, _endpoint(handler), methods=["POST"], name=handler.__name__)
    for module in model, slots:
        app.include_router(module.router)
    for path in _NOT_SERVED:
        for prefix in "", "/v1":
            app.add_api_route(prefix + path, _not_served, methods=["POST"], include_in_schema=False)
    if config.page:
        app.add_api_route("/", _page, methods=["GET", "HEAD"], include_in_schema=False)
        app.mount("/page", StaticFiles(directory=_PAGE))

    for kind in ApiError, ForerunError, RequestValidationError, HTTPException, MemoryError, Exception:
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, config=config, ready=lambda: app.state.service is not None)
    if config.origins:
        app.add_middleware(CORSMiddleware, allow_origins=config.origins, allow_methods=["*"], allow_headers=["*"])
    return app


def _endpoint(handler: Handler) -> Callable[..., Awaitable[Response]]:
    async def answer(body: Any, client: Caller) -> Response:
        return await reply_response(await handler(body, client))

    answer.__annotations__["body"] = body_type(handler)
    return answer


async def _page() -> Response:
    return FileResponse(_PAGE / "index.html", headers=_PAGE_HEADERS)


async def _not_served() -> Response:
    raise ApiError(501, "audio is not supported")


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope["path"])
