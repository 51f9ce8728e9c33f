"""Puts the routes, the guard and the page together."""

from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from forerun.errors import ForerunError
from forerun.server.errors import ApiError
from forerun.server.guard import Guard
from forerun.server.routes import anthropic, chat, completions, embeddings, model, native, responses, slots
from forerun.server.settings import Settings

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


def create_app(settings: Settings) -> FastAPI:
    """It answers 503 until `app.state.service` is set."""
    app = FastAPI(title="forerun", version=version("forerun"), docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service = None
    for module in chat, completions, responses, anthropic, native, embeddings, model, slots:
        app.include_router(module.router)
    for path in _NOT_SERVED:
        for prefix in "", "/v1":
            app.add_api_route(prefix + path, _not_served, methods=["POST"], include_in_schema=False)
    if settings.page:
        app.add_api_route("/", _page, methods=["GET", "HEAD"], include_in_schema=False)
        app.mount("/page", StaticFiles(directory=_PAGE))

    for kind in ApiError, ForerunError, RequestValidationError, HTTPException, MemoryError, Exception:
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, settings=settings, ready=lambda: app.state.service is not None)
    if settings.origins:
        app.add_middleware(CORSMiddleware, allow_origins=settings.origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _page() -> Response:
    return FileResponse(_PAGE / "index.html", headers=_PAGE_HEADERS)


async def _not_served() -> Response:
    raise ApiError(501, "audio is not supported")


async def _refuse(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response(request.scope["path"])
