"""Writing a file so that a failure or a kill never leaves half of it under its name."""

import errno
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from forerun.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuses a path that cannot be replaced, or that is one of `inputs` under any name."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists():
        if any(path.samefile(source) for source in inputs if source.exists()):
            raise InputError(f"{path} is part of the input; choose another output file")
        if not path.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yields a temporary path beside `path`, which replaces `path` once the block has ended without an error.

    A `private` file has mode 0600, and any other keeps the mode of the one that it replaces.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        if private or path.is_file():  # before anything is written
            partial.touch(0o600)
            partial.chmod(0o600 if private else path.stat().st_mode | stat.S_IWUSR)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno in _NO_ROOM or error.filename == str(partial):  # it names no file, or one that nobody knows
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
