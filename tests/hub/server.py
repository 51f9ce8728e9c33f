"""A stand-in for the Hugging Face hub on loopback: a repository's listing, and its files by ranges."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "0123456789" * 4
PEEK = 1 << 30  # a request for less is taken to be for a header


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = COMMIT
        self.repositories = {}  # name -> file name -> bytes
        self.gated = set()  # repositories that list their files and serve none
        self.lists_digests = True  # a mirror may list only names
        self.heeds_ranges = True
        self.redirects = False  # as the hub does for large files
        self.allowance = None  # the bytes of downloads that are sent before every connection drops
        self.most_at_once = None  # the bytes after which each download's connection drops
        self.requests = []  # every path asked for
        self.peeks = []  # the names of the files whose header was asked for
        self.downloads = []  # the names of the files sent
        self.sent = 0  # bytes of those
        self.halfway = threading.Event()  # set once half of a file is out
        self.proceed = threading.Event()  # clear it to hold back the other half
        self.proceed.set()

    def handle_error(self, request, client_address):
        """Tests kill clients on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.redirects and "/resolve/" in path and not urlsplit(self.path).query:
            return self._start(302, {"Location": f"{self.path}?signed"})
        if path != "/api/agent-harnesses":  # which huggingface_hub asks for by itself, once in a while
            hub.requests.append(path)
        parts = re.fullmatch(r"(?:/api/models)?/(.*?)(?:/resolve/(\w+)/(.*))?", path)
        repository, revision, name = parts.groups()
        if (files := hub.repositories.get(repository)) is None:
            self._start(401, {"X-Error-Code": "RepoNotFound"})
        elif not name:
            detailed = hub.lists_digests and "blobs" in parse_qs(urlsplit(self.path).query)
            siblings = [{"rfilename": name} | (_details(body) if detailed else {}) for name, body in files.items()]
            body = json.dumps({"id": repository, "sha": hub.commit, "siblings": siblings}).encode()
            self._start(200, {}, len(body))
            self.wfile.write(body)
        elif len(revision) == len(COMMIT) and revision != hub.commit:  # every branch is at the one commit
            self._start(404, {"X-Error-Code": "RevisionNotFound"})
        elif repository in hub.gated:
            self._start(403, {"X-Error-Code": "GatedRepo"})
        else:
            self._send(name, files[name])
        return None

    do_HEAD = do_GET

    def _send(self, name, body):
        hub, asked = self.server, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if not (asked and hub.heeds_ranges):
            self._start(200, headers, len(body))
        elif (start := int(asked[1])) >= (size := len(body)):
            return self._start(416, {"Content-Range": f"bytes */{size}"})
        else:
            body = body[start : int(asked[2]) + 1]
            self._start(206, headers | {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{size}"}, len(body))
        if self.command == "HEAD":
            return None
        if asked and int(asked[2]) < PEEK:
            hub.peeks.append(name)
            return self.wfile.write(body)
        hub.downloads.append(name)
        body = body[: hub.most_at_once][: None if hub.allowance is None else max(hub.allowance - hub.sent, 0)]
        hub.sent += len(body) // 2
        self.wfile.write(body[: len(body) // 2])
        hub.halfway.set()
        hub.proceed.wait()
        hub.sent += len(body) - len(body) // 2
        return self.wfile.write(body[len(body) // 2 :])

    def _start(self, status, headers, length=0):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(key, value)
        self.end_headers()

    def log_message(self, *arguments):
        """The requests are in `Hub.requests`."""


def _details(body):
    lfs = {"sha256": hashlib.sha256(body).hexdigest(), "size": len(body), "pointerSize": 130}
    return {"size": len(body), "blobId": hashlib.sha1(body).hexdigest(), "lfs": lfs}
