"""Errors, in the shape of the dialect that was spoken."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from forerun.errors import CacheFullError, ContextOverflowError, ForerunError, UnsupportedInputError

log = logging.getLogger(__name__)

# By status: llama-server's name for it, which OpenAI's clients take too, and Anthropic's.
_TYPES = {
    401: ("authentication_error", "authentication_error"),
    403: ("permission_error", "permission_error"),
    404: ("not_found_error", "not_found_error"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_error"),
    500: ("server_error", "api_error"),
    501: ("not_supported_error", "invalid_request_error"),
    503: ("unavailable_error", "overloaded_error"),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, **details: Any) -> None:
        """`param` is the field at fault. `details` go into the error object, and may replace its type."""
        super().__init__(message)
        self.status, self.message, self.param, self.details = status, message, param, details
        self.headers = {"Retry-After": "1"} if status in (429, 503) else {}

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case RequestValidationError():
                return _invalid(error)
            case HTTPException():
                result = cls(error.status_code, error.detail)
                result.headers |= error.headers or {}
                return result
            case CacheFullError() | MemoryError():
                return cls(503, str(error) or "out of memory")
            case UnsupportedInputError():
                return cls(501, str(error))
            case ContextOverflowError():
                return cls(400, str(error), type="exceed_context_size_error")
            case ForerunError():
                return cls(400, str(error))
        log.error("a request failed", exc_info=error)
        return cls(500, f"internal error: {type(error).__name__}")

    def about(self, param: str) -> "ApiError":
        self.param = param
        return self

    def body(self, path: str = "") -> dict[str, Any]:
        ours, anthropics = _TYPES.get(self.status, ("invalid_request_error", "invalid_request_error"))
        if path.startswith("/v1/messages"):
            return {"type": "error", "error": {**self.details, "type": anthropics, "message": self.message}}
        return {
            "error": {"code": self.status, "message": self.message, "type": ours, "param": self.param} | self.details
        }

    def response(self, path: str) -> JSONResponse:
        return JSONResponse(self.body(path), self.status, self.headers)


def _invalid(error: RequestValidationError) -> ApiError:
    """A field that may have several forms has a fault for each. The one that got furthest is likeliest to be meant."""

    def path(fault: Any) -> list[int | str]:
        forms = "str", "int", "float", "bool"
        steps = fault["loc"][1:]
        return [
            step
            for step in steps
            if isinstance(step, int) or (step.isidentifier() and step.islower() and step not in forms)
        ]

    fault = max(error.errors(), key=lambda fault: len(path(fault)))
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path(fault)).lstrip(".")
    return ApiError(400, f"{field or 'the body'}: {fault['msg']:.300}", field or None)
