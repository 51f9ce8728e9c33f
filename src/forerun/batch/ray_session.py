"""Joins a Ray cluster, or starts one that stays on this machine."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from forerun.errors import InputError

LOCAL = "local"

# Despite its name, the first keeps Ray on the loopback interface on Linux too. Ray reads it as it is imported.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_STORE_BYTES = 256 << 20  # it holds only the rows in flight; Ray's default is 30% of memory
_CONNECT_SECONDS = 10


@contextmanager
def ray_session(address: str) -> Iterator[Any]:
    """Yields the module."""
    with patch.dict(os.environ, _PRIVATE if address == LOCAL else {}):
        try:
            import ray
        except ImportError:
            raise InputError("--ray needs Ray: pip install 'forerun[ray]'") from None
        try:
            _connect(ray, address)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach Ray at {address}: {error}") from None
    with redirect_stdout(sys.stderr):  # Ray prints its news of lost workers
        try:
            yield ray
        finally:
            ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == LOCAL:
        # Even with the dashboard and statistics off, their process asks the clouds' metadata services where it runs,
        # and reports to Ray's makers. No option leaves it out.
        with patch("ray._private.node.Node.start_api_server"):
            ray.init(LOCAL, include_dashboard=False, object_store_memory=_STORE_BYTES, **quiet)
        return
    if address != "auto":  # Ray itself would try for minutes
        place = urlsplit(address if "://" in address else f"//{address}")
        if not place.hostname or not place.port:
            raise ValueError("expected auto, HOST:PORT or ray://HOST:PORT")
        socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
    ray.init(address, **quiet)
