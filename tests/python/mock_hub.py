"""A hub on loopback that answers as the real one does, and can be told to misbehave."""

import contextlib
import hashlib
import json
import re
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "acme/tiny"
COMMIT = "c0" * 20
LARGE = ".safetensors", ".gguf"
# Decoding and encoding this again would change it, and break the signature.
SIGNED_QUERY = "?disposition=inline%3B%20name%2A%3D%27%27&Signature=a~b%2Fc__"


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]

    @property
    def name(self) -> str:
        """What follows the revision, or on the storage server the whole path."""
        path = urlsplit(self.target).path
        return unquote(re.sub(r"^.*/resolve(-cache)?/[^/]+", "", path).lstrip("/"))


def etag_of(name: str, content: bytes) -> str:
    if name.endswith(LARGE):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class MockHub:
    """Serves `files` as MODEL. Shards are redirected to `storage`, which is another origin."""

    def __init__(self, files: dict[str, bytes], tls: ssl.SSLContext | None = None) -> None:
        self.files = dict(files)
        self.revisions = {"main", COMMIT}
        self.requests: list[Request] = []
        self.storage_requests: list[Request] = []
        self.errors: list[tuple[int, str]] = []  # The next replies: a status and its X-Error-Code.
        self.headers: dict[str, dict[str, str]] = {}  # Replace the true ones, by file name.
        self.bodies: dict[str, bytes] = {}  # Likewise.
        self.error_headers: dict[str, str] = {}  # Sent with each of `errors`.
        self.cuts: list[int] = []  # The next shard bodies break off after this many bytes.
        self.cut_name: str | None = None  # If set, `cuts` apply only to this shard.
        self.has_listing = True
        self.sends_not_found_code = True  # Some mirrors answer a bare 404 for an absent file.
        self.unavailable_names: set[str] = set()  # Listed files that get a bare 404.
        self.before_storage_response: Callable[[], object] = lambda: None
        self.honours_ranges = True
        self.servers = [self._serve(False, tls), self._serve(True, tls)]
        scheme = "https" if tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self.servers[0].server_port}"
        other_name = "127.0.0.1" if tls else "localhost"  # The certificate has one name.
        self.storage = f"{scheme}://{other_name}:{self.servers[1].server_port}"

    def close(self) -> None:
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def _serve(self, is_storage: bool, tls: ssl.SSLContext | None) -> ThreadingHTTPServer:
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                request = Request(self.command, self.path, dict(self.headers))
                status, headers, body = (hub._store if is_storage else hub._resolve)(request)
                self.send_response(status)
                for key, value in ({"Content-Length": str(len(body))} | headers).items():
                    self.send_header(key, value)
                self.end_headers()
                if self.command != "GET":
                    return
                if is_storage and hub.cuts and hub.cut_name in (None, request.name):
                    body = body[: hub.cuts.pop(0)]
                with contextlib.suppress(ConnectionError):  # A client may read only a header.
                    self.wfile.write(body)

            def do_HEAD(self) -> None:
                self.do_GET()

            def log_message(self, format: str, *args: object) -> None:
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        return server

    def _resolve(self, request: Request) -> tuple[int, dict[str, str], bytes]:
        self.requests.append(request)
        if self.errors:
            status, code = self.errors.pop(0)
            return status, {"X-Error-Code": code} | self.error_headers, b""
        path, name = urlsplit(request.target).path, request.name
        if path in (f"/api/models/{MODEL}/revision/{revision}" for revision in ("main", COMMIT)):
            if not self.has_listing:
                return 404, {}, b""
            siblings = [{"rfilename": name} for name in self.files]
            return 200, {}, json.dumps({"sha": COMMIT, "siblings": siblings}).encode()
        if not path.startswith((f"/{MODEL}/resolve/", "/api/resolve-cache/")):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if unquote(path.split("/")[-2 - name.count("/")]) not in self.revisions:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers = {"X-Repo-Commit": COMMIT}
        if name in self.unavailable_names or not (name in self.files or self.sends_not_found_code):
            return 404, {}, b""
        if name not in self.files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        content = self.files[name]
        etag = f'"{etag_of(name, content)}"'
        if path.startswith("/api/"):
            return 200, headers | {"ETag": etag}, self.bodies.get(name, content)
        headers |= {"X-Linked-Etag": etag, "Location": f"/api/resolve-cache/{COMMIT}/{name}"}
        if name.endswith(LARGE):
            headers["X-Linked-Size"] = str(len(content))
            headers["Location"] = f"{self.storage}/{name}{SIGNED_QUERY}"
        return 307, headers | self.headers.get(name, {}), b"Redirecting"

    def _store(self, request: Request) -> tuple[int, dict[str, str], bytes]:
        self.storage_requests.append(request)
        self.before_storage_response()
        content = self.bodies.get(request.name, self.files[request.name])
        if "Range" not in request.headers or not self.honours_ranges:
            return 200, {}, content
        first = int(request.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        span = f"bytes {first}-{len(content) - 1}/{len(content)}"
        return 206, {"Content-Range": span}, content[first:]
