"""Clients that are heavy or careless, but within the limits. The soak test and serve_fairness.py run them."""

import base64
import contextlib
import http.client
import json
import random
import socket
import string
import struct
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def png_part(side: int, missing_rows: int = 0, mark: int = 0) -> dict[str, Any]:
    """A black square as a message's part. Its file is small, and differs with `mark`."""

    def chunk(name: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    rows = zlib.compress(bytes(((side + 7) // 8 + 1) * (side - missing_rows)))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    file = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"") + b"%d" % mark
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass
class HeavyClients:
    """The server's models are named "chat" and "embedder". The default sizes suit its default limits."""

    port: int
    seconds: float = 3  # for which a client holds on
    body_size: int = 8_000_000
    bodies: int = 100
    connections: int = 300
    grammar_size: int = 1_000_000
    logprob_tokens: int = 1000
    image_side: int = 8192
    images: int = 600

    def send(self, path: str, request: dict[str, Any], size: int = 0) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=3600)
        body = json.dumps({"model": "chat", **request}, separators=(",", ":")).encode()
        connection.request("POST", path, body.ljust(size))
        return connection

    def ask(self, path: str, request: dict[str, Any]) -> bytes:
        with contextlib.closing(self.send(path, request)) as connection:
            response = connection.getresponse()
            answer = response.read()
        if response.status != 200:
            raise RuntimeError(f"{response.status}: {answer[:300]!r}")
        return answer

    def hold(self, *connections: http.client.HTTPConnection | socket.socket) -> None:
        time.sleep(self.seconds)
        for connection in connections:
            connection.close()

    def large_grammar(self) -> bytes:
        text = "".join(random.Random(0).choices(string.ascii_lowercase, k=self.grammar_size))
        request = {"prompt": "hi", "max_tokens": 4, "n": 48, "seed": 1, "grammar": f'root ::= "{text}"'}
        return self.ask(COMPLETIONS, request)

    def many_logprobs(self) -> bytes:
        request = {"messages": [{"role": "user", "content": "a"}], "n": 128, "seed": 1, "ignore_eos": True}
        scores = {"max_tokens": self.logprob_tokens, "logprobs": True, "top_logprobs": 20}
        return self.ask(CHAT, request | scores)

    def every_slot(self) -> None:
        self.hold(self.send(COMPLETIONS, {"prompt": "Tell", "n": 128, "max_tokens": -1, "ignore_eos": True}))

    def embedding_batches(self) -> None:
        request = {"model": "embedder", "input": ["a b c d " * 30] * 2048}
        self.hold(*(self.send("/v1/embeddings", request, self.body_size) for _ in range(2)))

    def stalled_readers(self) -> None:
        request = {"tokens": [100] * (self.body_size // 5)}
        self.hold(*(self.send("/detokenize", request, self.body_size) for _ in range(2)))

    def large_image(self) -> bytes:
        messages = [{"role": "user", "content": [png_part(self.image_side)]}]
        return self.ask(CHAT, {"messages": messages, "max_tokens": 4, "seed": 1, "logprobs": True})

    def damaged_images(self) -> None:
        part = png_part(self.image_side, missing_rows=1)
        url = part["image_url"]["url"].rstrip("=")
        url = url[: len(url) - (len(url) - url.index(",") - 1) % 4]
        salt = random.randrange(10**8)
        parts = [part | {"image_url": {"url": f"{url}{salt:08}{i:04}"}} for i in range(self.images)]
        result = {"role": "tool", "tool_call_id": "a", "content": parts}
        self.hold(self.send(CHAT, {"messages": [{"role": "user", "content": "x"}, result], "max_tokens": 1}))

    def idle_connections(self) -> None:
        pool = [http.client.HTTPConnection("127.0.0.1", self.port) for _ in range(self.connections)]
        for connection in pool:
            connection.request("GET", "/v1/models")
            connection.getresponse().read()
        self.hold(*pool)

    def unfinished_bodies(self) -> None:
        head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % self.body_size
        all_but_one_byte = head + b" " * (self.body_size - 1)

        def upload(_: int) -> socket.socket:
            sock = socket.create_connection(("127.0.0.1", self.port))
            sock.sendall(all_but_one_byte)
            return sock

        with ThreadPoolExecutor(self.bodies) as uploaders:
            self.hold(*uploaders.map(upload, range(self.bodies)))

    def kinds(self) -> list[Callable[[], bytes | None]]:
        """Those that wait for their answer return it."""
        return [
            self.large_grammar,
            self.many_logprobs,
            self.every_slot,
            self.embedding_batches,
            self.stalled_readers,
            self.large_image,
            self.damaged_images,
            self.idle_connections,
            self.unfinished_bodies,
        ]
