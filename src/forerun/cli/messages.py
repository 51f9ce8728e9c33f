"""A conversation in a file: a JSON list of messages, in OpenAI's shape."""

import json
from pathlib import Path
from typing import Any

from forerun.errors import InputError
from forerun.formats.atomic import check_output, replacing
from forerun.formats.text import display_name, read_text

Message = dict[str, Any]


def read_messages(path: Path) -> list[Message]:
    try:
        messages = json.loads(read_text(path))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{display_name(path)} is not JSON: {error}") from None
    if not isinstance(messages, list) or not all(isinstance(one, dict) and "role" in one for one in messages):
        raise InputError(f"{display_name(path)} must hold a list of messages, each with a role")
    return messages


def write_messages(path: Path, messages: list[Message]) -> None:
    """Replaces no file but another conversation."""
    check_output(path, [])
    if path.exists() and path.stat().st_size:
        try:
            read_messages(path)
        except InputError:
            raise InputError(f"{path} exists, and is not a saved conversation: choose another name") from None
    with replacing(path, private=True) as partial:
        partial.write_text(json.dumps(messages, indent=1) + "\n")
