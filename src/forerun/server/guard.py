"""What every request passes first: its origin, its key, the size of its body, and a watch on its connection."""

import asyncio
import codecs
import hmac
import ipaddress
from collections.abc import Callable
from contextlib import ExitStack
from urllib.parse import urlsplit

from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.dialects.errors import ApiError
from forerun.owners import OWNER
from forerun.server.config import ServerConfig
from forerun.server.responses import error_response

_PAGE = "/", "/favicon.ico"
_WITHOUT_KEY = "/health", "/v1/health", "/models", "/v1/models"


class Guard:
    """Routes find the key's number in `OWNER`, and in `state.cleanup` a stack that unwinds when they end."""

    def __init__(self, app: ASGIApp, config: ServerConfig, ready: Callable[[], bool]) -> None:
        self._app, self._config, self._ready = app, config, ready

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, headers = scope["path"], Headers(scope=scope)
        of_page = path in _PAGE or path.startswith("/page/")
        try:
            self._check_origin(headers)
            owner = 0 if of_page or path in _WITHOUT_KEY else self._owner(headers)
            if not (of_page or self._ready()):
                raise ApiError(503, "Loading model")
            if (body := await self._read(headers, receive)) is None:
                return None
        except ApiError as error:
            return await error_response(error, path)(scope, receive, send)

        MutableHeaders(scope=scope)["content-type"] = (
            "application/json"  # curl -d says otherwise, and llama-server takes it
        )
        with ExitStack() as cleanup:
            cleanup.callback(OWNER.reset, OWNER.set(owner))
            scope["state"] = {**scope.get("state", {}), "cleanup": cleanup}
            return await self._run_while_connected(scope, body, receive, send)

    def _check_origin(self, headers: Headers) -> None:
        """A browser sends some requests before it asks whether it may, so CORS's headers alone would not do."""
        origin, allowed = headers.get("origin"), self._config.origins
        if origin is None or "*" in allowed or origin.lower() in allowed:
            return
        # Another site can point its own name at this machine, and so pass for the server's page.
        own = origin.partition("://")[2] == headers.get("host") and (not self._config.loopback or _is_local(origin))
        if not own:
            raise ApiError(403, f"the origin {origin!r:.100} is not allowed: name it in --cors-origins")

    def _owner(self, headers: Headers) -> int:
        if not self._config.api_keys:
            return 0
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for index, key in enumerate(self._config.api_keys):
            if any(hmac.compare_digest(key.encode(), one.encode("latin-1")) for one in given):
                return index
        message = "Invalid API Key: send one as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'"
        raise ApiError(401, message).with_headers({"WWW-Authenticate": "Bearer"})

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """The body, if it is empty or sound JSON. None if the client has left."""
        most, body = self._config.body_bytes, bytearray()
        declared, more = int(headers.get("content-length", 0)), True
        while more and max(declared, len(body)) <= most:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if max(declared, len(body)) > most:
            raise ApiError(413, f"the body has more than {most} bytes: see --max-body")
        text = bytes(body).removeprefix(codecs.BOM_UTF8)
        try:
            if text:  # unlike the json module, this refuses lone surrogates and more than 200 levels
                from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        return text

    async def _run_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        messages = asyncio.Queue[Message]()
        messages.put_nowait({"type": "http.request", "body": body})
        answered = False

        async def forward(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        work = asyncio.ensure_future(self._app(scope, messages.get, forward))
        gone = asyncio.ensure_future(receive())  # with the body read, only the connection's end is left to receive
        gone.add_done_callback(lambda _: answered or work.cancel())
        try:
            await asyncio.wait([work])
            if not work.cancelled():
                work.result()
        finally:
            work.cancel()
            gone.cancel()


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_local(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False
