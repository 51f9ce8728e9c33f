"""The errors that forerun raises on purpose. Each message is one line that names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class ForerunError(Exception):
    """The base of every error that a user's input or environment can cause."""


class ModelError(ForerunError):
    """A model, or a file that goes with one, is missing, damaged or of a kind that forerun does not run."""


class InputError(ForerunError, ValueError):
    """A prompt, message, option or batch is not valid."""

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # the argument or the request's field that is at fault


class ContextOverflowError(InputError):
    """A sequence would be longer than the context."""

    sizes: tuple[int, int] | None = None  # the prompt's and the context's, where the prompt leaves no room for a reply


class UnsupportedInputError(InputError):
    """The input is of a kind that no model takes yet, such as audio."""


class DeviceError(ForerunError):
    """A device is missing, too small, or has failed."""


class ForkedError(ForerunError):
    """A child process has inherited a model in the middle of another thread's work."""

    def __init__(
        self, message: str = "the process was forked while another thread used this model: load it again"
    ) -> None:
        super().__init__(message)


class CacheFullError(ForerunError):
    """The KV pool has no room. Nothing has changed: release a sequence and try again."""


class QueueFullError(ForerunError):
    """As many requests are running and waiting as a server allows."""


@contextmanager
def naming(field: str) -> Iterator[None]:
    """Says which input an InputError is about."""
    try:
        yield
    except InputError as error:
        error.args, error.field = (f"{field}: {error}",), field.partition("[")[0]
        raise
