"""Joins a Ray cluster, or starts one that stays on this machine."""

import logging
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any
from urllib.parse import urlsplit

from forerun.errors import InputError

LOCAL = "local"
PROXY_VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "no") for case in (str.lower, str.upper)]

# Despite its name, the first keeps Ray on the loopback interface on Linux too. Ray reads it as it is imported.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_STORE_BYTES = 256 << 20  # it holds only the rows in flight; Ray's default is 30% of memory
_CONNECT_SECONDS = 10


@contextmanager
def ray_session(address: str) -> Iterator[Any]:
    """Yields the module."""
    with ExitStack() as stack:
        with _environment(_PRIVATE | _dead_end(stack) if address == LOCAL else {}):
            try:
                import ray
            except ImportError:
                raise InputError("--ray needs Ray: pip install 'forerun[ray]'") from None
            try:
                _connect(ray, address)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot reach Ray at {address}: {error}") from None
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its news of lost workers
        stack.callback(ray.shutdown)
        yield ray


def _dead_end(stack: ExitStack) -> dict[str, str]:
    """Proxy settings under which no HTTP request leaves the machine.

    Even with the dashboard and statistics off, one of Ray's processes asks the clouds' metadata services where it
    runs, and no option stops it. The proxy is a port that we hold, and on which nothing listens.
    """
    (held := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
    proxy = f"http://127.0.0.1:{held.getsockname()[1]}"
    return {name: "127.0.0.1,localhost" if name.lower() == "no_proxy" else proxy for name in PROXY_VARIABLES}


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ |= variables
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ |= before


def _connect(ray: Any, address: str) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == LOCAL:
        ray.init(LOCAL, include_dashboard=False, object_store_memory=_STORE_BYTES, **quiet)
        return
    if address != "auto":  # Ray itself would try for minutes
        place = urlsplit(address if "://" in address else f"//{address}")
        if not place.hostname or not place.port:
            raise ValueError("expected auto, HOST:PORT or ray://HOST:PORT")
        socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
    ray.init(address, **quiet)
