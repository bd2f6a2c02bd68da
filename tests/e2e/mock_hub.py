"""A hub on loopback, with a second server for large files as the real one has, and faults on demand."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE_SIZE = 5


def is_lfs(name):
    return name.endswith((".safetensors", ".gguf", ".bin", ".onnx"))


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def blob_name(name, data):
    return hashlib.sha256(data).hexdigest() if is_lfs(name) else git_hash(data)


def tree_entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
    if is_lfs(name):
        entry["lfs"] = {"oid": blob_name(name, data), "size": len(data), "pointerSize": 134}
    return entry


@dataclass
class Request:
    path: str
    headers: dict


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(OSError):  # many tests make the client hang up
            super().handle()

    def reply(self, status, body=b"", headers=None, cut=None):
        """With `cut`, only that many bytes are sent, and then the connection is closed."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])
        self.close_connection = cut is not None

    def send_file(self, data, headers=None, cut=None):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))) if asked else (0, None)
        if asked:
            headers = {**(headers or {}), "Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        self.reply(206 if asked else 200, data[start:end], headers, cut)

    def do_GET(self):
        server = self.server
        server.requests.append(Request(self.path, dict(self.headers)))
        for word, faults in server.faults.items():
            if word in self.path and faults:
                return faults.pop(0)(self)
        server.answer(self)

    do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    def __init__(self, answer, host="127.0.0.1", tls=None):
        super().__init__((host, 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer = answer
        self.url = f"{'https' if tls else 'http'}://{host}:{self.server_port}"
        self.requests = []
        self.faults = {}  # a word in a path -> what answers the next such requests, one each
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()

    def asked(self, word):
        return [request for request in self.requests if word in request.path]


class Hub(Server):
    def __init__(self, **options):
        super().__init__(self.route, **options)
        self.commits = {}  # (repo, revision) -> commit
        self.trees = {}  # commit -> {name: bytes}
        self.blobs = {}
        self.gated = {}  # repo -> the token that may download it
        self.store = Server(self.send_blob)

    def __exit__(self, *args):
        self.store.__exit__()
        super().__exit__()

    def publish(self, repo, files, revision="main"):
        commit = git_hash(repr(files).encode())
        self.commits[repo, revision] = self.commits[repo, commit] = commit
        self.trees[commit] = files
        self.blobs.update({blob_name(name, data): data for name, data in files.items()})
        return commit

    def send_blob(self, client):
        client.send_file(self.blobs[urlsplit(client.path).path.split("/")[-1]])

    def route(self, client):
        url = urlsplit(client.path)
        found = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path
        )
        repo, verb, revision, name = map(unquote, found.groups()) if found else ("",) * 4
        if all(known != repo for known, _ in self.commits):
            return client.reply(401, b"{}", {"X-Error-Message": "Invalid username or password."})
        commit = self.commits.get((repo, revision))
        if not commit:
            return client.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return client.reply(200, {"id": repo, "sha": commit})
        if verb == "tree":
            return self.send_tree(client, url, self.trees[commit])
        if repo in self.gated and client.headers["Authorization"] != f"Bearer {self.gated[repo]}":
            return client.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        self.send_contents(client, commit, name)

    def send_tree(self, client, url, files):
        entries = [{"type": "directory", "path": "empty", "oid": "0" * 40, "size": 0}]
        entries += [tree_entry(name, data) for name, data in files.items()]
        end = int(parse_qs(url.query).get("cursor", [0])[0]) + PAGE_SIZE
        links = f'<{self.url}/first>; rel="first", <{self.url}{url.path}?cursor={end}>; rel="next"'
        client.reply(200, entries[end - PAGE_SIZE : end], {"Link": links} if end < len(entries) else {})

    def send_contents(self, client, commit, name):
        data = self.trees[commit].get(name)
        if data is None:
            return client.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        blob = blob_name(name, data)
        if not is_lfs(name):
            return client.send_file(data, {"X-Repo-Commit": commit, "ETag": f'"{blob}"'})
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{blob}"', "X-Linked-Size": len(data)}
        location = f"{self.store.url}/{quote(name)}/{blob}?signature=secret"
        client.reply(302, b"Found", {**headers, "Location": location})
