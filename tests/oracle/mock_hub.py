"""A Hugging Face hub on loopback, with the faults that real ones have."""

import hashlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 2


def describe(path, data):
    blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": path, "size": len(data), "oid": blob}
    if path.endswith((".gguf", ".safetensors")):
        entry |= {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
    return entry


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path, authorization = unquote(url.path), self.headers["Authorization"]
        hub.requests.append((path, authorization, self.headers["Range"]))
        repository = path.removeprefix("/api/models").lower()
        if hub.token and authorization != f"Bearer {hub.token}":
            self.answer(401, f"bad token {authorization}".encode())
        elif hub.statuses:
            self.answer(hub.statuses.pop(0), b"<html>")
        elif repository == "/own/repo/revision/main":
            self.answer(200, json.dumps({"sha": hub.revision()}).encode())
        elif repository == f"/own/repo/tree/{hub.revision()}":
            self.list_files(int(parse_qs(url.query).get("cursor", [0])[0]), url.path)
        elif repository.startswith(f"/own/repo/resolve/{hub.revision()}/"):
            self.send_file(path.split("/", 5)[5])
        else:
            self.answer(404)

    def list_files(self, start, path):
        hub = self.server
        entries = [{"type": "directory", "path": "docs"}]
        entries += [describe(*file) | hub.lies for file in hub.files.items()]
        link = f'<{(hub.mirror or hub).url}{path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        headers = {"Link": link} if start + PAGE < len(entries) else {}
        self.answer(200, json.dumps(entries[start : start + PAGE]).encode(), **headers)

    def send_file(self, name):
        hub = self.server
        if hub.mirror:
            target = f"{hub.mirror.url}/own/repo/resolve/{hub.revision()}/{quote(name)}"
            return self.answer(302, b"moved", Location=target)
        data, status, headers = hub.damage(hub.files[name]), 200, {}
        if hub.ranges and (wanted := self.headers["Range"]):
            start = int(wanted.removeprefix("bytes=").removesuffix("-"))
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            data, status = data[start:], 206
        headers["Content-Length"] = len(data)
        self.answer(status, data[: hub.cuts.pop(0)] if hub.cuts else data, **headers)
        hub.hang_up.wait(30)


class MockHub(ThreadingHTTPServer):
    """Serves `files` as the repository own/repo."""

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.files = {}
        self.requests = []  # Each with its path, Authorization and Range.
        self.token = None
        self.mirror = None  # Another hub, which gets the downloads and the later pages.
        self.ranges = True
        self.statuses = []  # Of the next answers.
        self.cuts = []  # The bytes after which the next downloads break off.
        self.lies = {}  # Fields that replace the true ones in the listing.
        self.damage = lambda data: data
        self.hang_up = threading.Event()  # While clear, a download stays open after its last byte.
        self.hang_up.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.hang_up.set()
        self.shutdown()
        self.server_close()

    def revision(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()

    def downloads(self):
        return [(path.split("/", 5)[5], at) for path, _, at in self.requests if "/resolve/" in path]
