"""The output's rows, in OpenAI's batch format. An error also names its line of the input."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from forerun.batch.rows import ID_PREFIX, Row

OPENING = f'{{"id":"{ID_PREFIX}'.encode()  # of every result


@dataclass(frozen=True)
class Result:
    text: bytes  # a line of JSON
    error: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


def malformed(row: Row) -> Result:
    return _failed(row, None, "invalid_row", row.fault)


def answered(row: Row, status: int, body: dict[str, Any]) -> Result:
    response = {"status_code": status, "request_id": row.id.replace(ID_PREFIX, "req_"), "body": body}
    if status != 200:
        return _failed(row, response, body["error"]["type"], body["error"]["message"])
    usage = body["usage"]
    prompt, new = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    return Result(
        _spell(row, response, None),
        prompt_tokens=usage[f"{prompt}_tokens"],
        cached_tokens=usage.get(f"{prompt}_tokens_details", {}).get("cached_tokens", 0),
        completion_tokens=usage.get(f"{new}_tokens", 0),
    )


def _failed(row: Row, response: dict[str, Any] | None, code: str, cause: str) -> Result:
    message = f"line {row.line}: {cause}"
    return Result(_spell(row, response, {"code": code, "message": message, "line": row.line}), message)


def _spell(row: Row, response: dict[str, Any] | None, error: dict[str, Any] | None) -> bytes:
    # Some readers split lines wherever Unicode allows it, so nothing but ASCII is written.
    fields = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
    return to_json(fields, ensure_ascii=True) + b"\n"
