"""Whose request the running code is preparing.

A cache that all of a server's API keys shared would tell one, by the time of a reply, what another has sent. So caches
of words, schemas and grammars go by this owner, as cached prefixes go by a request's.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import ParamSpec, TypeVar

OWNER = ContextVar("owner", default=0)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def cached_for_each_owner(size: int) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`lru_cache`, for positional arguments."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @lru_cache(size)
        def cached(_: int, *arguments: Hashable) -> Result:
            return function(*arguments)  # type: ignore[arg-type, call-arg]

        @wraps(function)
        def call(*arguments: Arguments.args, **_: Arguments.kwargs) -> Result:
            return cached(OWNER.get(), *arguments)

        return call

    return decorate
