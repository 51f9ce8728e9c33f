"""A stand-in for the Hugging Face hub on loopback: the two routes that downloads use."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789" * 4


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> file name -> bytes
        self.gated = set()  # repositories that list their files and serve none
        self.requests = []  # every path asked for
        self.downloads = []  # the names of the files sent
        self.halfway = threading.Event()  # set once half of a file is out
        self.proceed = threading.Event()  # clear it to hold back the other half
        self.proceed.set()

    def handle_error(self, request, client_address):
        """Tests kill clients on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        repository, _, name = path.removeprefix("/api/models").lstrip("/").partition(f"/resolve/{COMMIT}/")
        if (files := hub.repositories.get(repository)) is None:
            self._start(401, {"X-Error-Code": "RepoNotFound"})
        elif not name:
            listing = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            body = json.dumps(listing).encode()
            self._start(200, {}, len(body))
            self.wfile.write(body)
        elif repository in hub.gated:
            self._start(403, {"X-Error-Code": "GatedRepo"})
        else:
            body = files[name]
            self._start(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, len(body))
            if self.command == "GET":
                hub.downloads.append(name)
                self.wfile.write(body[: len(body) // 2])
                hub.halfway.set()
                hub.proceed.wait()
                self.wfile.write(body[len(body) // 2 :])

    do_HEAD = do_GET

    def _start(self, status, headers, length=0):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(key, value)
        self.end_headers()

    def log_message(self, *arguments):
        """The requests are in `Hub.requests`."""
