"""The errors that forerun raises on purpose. Each message is one line that names the cause."""


class ForerunError(Exception):
    """The base of every error that a user's input or environment can cause."""


class ModelError(ForerunError):
    """A model, or a file that goes with one, is missing, damaged or of a kind that forerun does not run."""


class InputError(ForerunError, ValueError):
    """A prompt, message, option or batch is not valid."""


class ContextOverflowError(InputError):
    """A sequence would be longer than the context."""


class CacheFullError(ForerunError):
    """The KV pool has no room. Nothing has changed: release a sequence and try again."""
