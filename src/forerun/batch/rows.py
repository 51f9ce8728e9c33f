"""The input: one request on each line, in OpenAI's batch format."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from pydantic_core import from_json, to_json

from forerun.formats.text import read_lines

ID_PREFIX = "batch_req_"
_ROUTES = "chat/completions", "completions", "embeddings", "responses", "rerank"
_PROMPT_FIELDS = "tools", "instructions", "messages", "prompt", "input"  # in the order that a prompt has them
_WINDOW_ROWS, _WINDOW_BYTES = 1024, 16 << 20


@dataclass(frozen=True)
class Row:
    line: int
    custom_id: str | None
    url: str = ""
    body: bytes = b""  # a JSON object
    fault: str = ""  # why it cannot be run

    @property
    def id(self) -> str:
        """Names the request and not its place, so a result is recognised after other lines have changed."""
        content = [self.line] if self.fault else [self.custom_id, self.url, self.body.decode()]
        return ID_PREFIX + xxhash.xxh3_128_hexdigest(to_json(content))


def read_rows(path: Path, most_bytes: int) -> Iterator[Row]:
    """Holds one line at a time, and no more than `most_bytes` of that."""
    for number, line in enumerate(read_lines(path, most_bytes + 1), 1):
        text = line.strip().removeprefix("\ufeff")  # joined files have more BOMs
        if len(line) > most_bytes or len(text.encode(errors="replace")) > most_bytes:
            yield Row(number, None, fault=f"the row has more than {most_bytes} bytes: see --max-body")
        elif text:
            yield _parse(number, text)


def by_prefix(rows: Iterable[Row]) -> Iterator[Row]:
    """Sorts a window of rows at a time, so that prompts which begin alike run together."""
    window, size = list[Row](), 0
    for row in rows:
        window.append(row)
        size += len(row.body)
        if len(window) == _WINDOW_ROWS or size > _WINDOW_BYTES:
            yield from sorted(window, key=_prompt)
            window, size = [], 0
    yield from sorted(window, key=_prompt)


def _prompt(row: Row) -> bytes:
    body = from_json(row.body or b"{}")
    return to_json([row.url, *map(body.get, _PROMPT_FIELDS)])


def _parse(line: int, text: str) -> Row:
    try:
        given: Any = from_json(text.encode(), allow_inf_nan=False)
    except UnicodeEncodeError as error:
        return Row(
            line, None, fault=f"the row is not valid UTF-8 or UTF-16: byte 0x{ord(text[error.start]) & 0xFF:02X}"
        )
    except ValueError as error:
        return Row(line, None, fault=f"the row is not valid JSON: {str(error).replace(' line 1 ', ' ')}")
    if not isinstance(given, dict):
        return Row(line, None, fault="the row must be an object, with custom_id, url and body")
    name, method, url, body = given.get("custom_id"), given.get("method", "POST"), given.get("url"), given.get("body")
    if not isinstance(name, str) or not name:
        return Row(line, None, fault=f"custom_id must be a string that is not empty, not {name!r:.40}")
    if str(method).upper() != "POST":
        return Row(line, name, fault=f"method must be POST, not {method!r:.40}")
    if (route := str(url).lower().strip("/").removeprefix("v1/")) not in _ROUTES:
        return Row(line, name, fault=f"url must be one of /v1/{', /v1/'.join(_ROUTES)}, not {url!r:.60}")
    if not isinstance(body, dict):
        return Row(line, name, fault=f"body must be an object, not {body!r:.40}")
    return Row(line, name, f"/v1/{route}", to_json(body))
