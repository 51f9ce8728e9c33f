"""A server's life: it listens at once, loads its model meanwhile, and on a signal lets running requests end."""

import logging
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn

from forerun.dialects.service import Service
from forerun.errors import InputError
from forerun.server.app import create_app
from forerun.server.config import ServerConfig

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = (
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            if host != "localhost"
            else (socket.AF_INET, ("127.0.0.1", port))
        )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', None) or error}") from None


class Server:
    def __init__(
        self, listener: socket.socket, config: ServerConfig, load: Callable[[], Service], grace: int = 30
    ) -> None:
        self._listener, self._load = listener, load
        self.app = create_app(config)
        # Clients keep a connection for 5 s. With as short a time here, they would now and then write to a closed one.
        options = uvicorn.Config(
            self.app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=grace,
        )
        self._uvicorn = uvicorn.Server(options)
        self._failure: BaseException | None = None

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """Returns after a signal or `stop`. Raises what loading the model does."""
        # uvicorn raises its signal again when it has stopped.
        ours = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, lambda *_: self.stop()) for number in ours}
        threading.Thread(target=self._start, name="load", daemon=True).start()
        try:
            self._uvicorn.run([self._listener])
        finally:
            if self.app.state.service:
                self.app.state.service.close()
            for number, handler in before.items():
                signal.signal(number, handler)
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def _start(self) -> None:
        try:
            self.app.state.service = self._load()
            log.info("server is listening on %s", self.url)
        except BaseException as error:
            self._failure = error
            self.stop()
