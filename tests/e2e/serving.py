"""Starting `ingot serve` on a free loopback port and talking to it with the standard library alone.

INGOT_SERVE_ARGS holds extra flags for every server, such as `--device cuda --exact`. A test's own win.
"""

import http.client
import importlib
import json
import os
import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from support import INGOT, ROOT

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello there"}]
CONTEXT = 131072  # long enough that no device fills it while a test watches
ENDLESS = {"prompt": "x", "max_tokens": CONTEXT, "ignore_eos": True}
PATIENCE = 120  # seconds; only a broken server makes a test wait this long
MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
VISION_MODEL = ROOT / "tests/fixtures/tiny-q8_0.gguf"

sys.path.insert(0, str(ROOT / "bench"))
heavy_clients = importlib.import_module("heavy_clients")


def make_chat_folder(path):
    from make_model import make_model

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 320}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": CONTEXT}
    return make_model(path, "smollm2-135m", **sizes, **heads, tie_word_embeddings=False)


def make_coder_folder(chat_folder, path):
    """The tiny model, with its last ordinary tokens turned into those for filling in the middle."""
    folder = shutil.copytree(chat_folder, path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, like = tokenizer["model"]["vocab"], tokenizer["added_tokens"][0]
    for text in MARKERS:
        tokenizer["model"]["merges"].pop()
        tokenizer["added_tokens"].insert(0, like | {"id": vocabulary.popitem()[1], "content": text})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def random_tokens(seed, count):
    return random.Random(seed).choices(range(40, 200), k=count)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @classmethod
    def read(cls, sock, method="POST"):
        with closing(http.client.HTTPResponse(sock, method=method)) as response:
            response.begin()
            return cls(response.status, response.headers, response.read())

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def events(self):
        """A stream's JSON events."""
        assert self.status == 200 and self.headers["Content-Type"].startswith("text/event-stream"), self.data
        *events, done, rest = [e for e in self.data.decode().split("\n\n") if not e.startswith(":")]
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") for event in events)
        return [json.loads(event[len("data: ") :]) for event in events]

    def refusal(self, status):
        assert self.status == status, self.data[:500]
        error = self.json["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error


def answers(reply):
    """What must not depend on how a text completion was computed."""
    return [(choice["text"], choice["logprobs"], choice["finish_reason"]) for choice in reply["choices"]]


def streamed_answers(events):
    """The same as answers(), added up from a stream."""
    choices = {}
    for choice in (choice for event in events for choice in event["choices"]):
        text, logprobs, finish = choices.get(choice["index"], ("", None, None))
        assert finish is None
        if choice["logprobs"]:
            logprobs = {key: (logprobs or {}).get(key, []) + more for key, more in choice["logprobs"].items()}
        choices[choice["index"]] = (text + choice["text"], logprobs, choice["finish_reason"])
    return [choices[index] for index in sorted(choices)]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


class Server:
    """A context manager. Unless the test killed it, the server must exit with status 0 at the end."""

    def __init__(self, *args, env=None, launcher=()):
        self.folder = tempfile.TemporaryDirectory()
        self.log_path = Path(self.folder.name, "log")
        extra = shlex.split(os.environ.get("INGOT_SERVE_ARGS", ""))
        inherited = {key: value for key, value in os.environ.items() if not key.endswith("_API_KEY")}
        self.killed = False
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*launcher, INGOT, "serve", "--port", "0", "-t", "2", *extra, *map(str, args)],
                stdin=subprocess.DEVNULL,
                stderr=log,
                env={**inherited, "INGOT_CACHE": self.folder.name, **(env or {})},
            )

    def __enter__(self):
        def ready():
            assert self.process.poll() is None, self.log
            return re.search(r"listening on (https?://\[?(.*?)\]?:(\d+))\n", self.log)

        try:
            found = wait_until(ready, "the server to start")
        except BaseException:
            self.kill()
            raise
        self.url, self.host, self.port = found[1], found[2], int(found[3])
        return self

    def __exit__(self, failure, *_):
        try:
            if not self.killed and not failure:
                if "shutting down" not in self.log:
                    self.terminate()
                assert self.process.wait(PATIENCE) == 0, self.log[-5000:]
        finally:
            self.kill()
            print(self.log[-5000:])  # pytest shows it if the test failed
            self.folder.cleanup()

    def terminate(self):
        self.process.terminate()

    def kill(self):
        self.killed = True
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def memory(self, name):
        """VmRSS or VmHWM, in bytes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{name}:\s*(\d+)", status)[1]) * 1024

    def reset_peak(self):
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def connect(self, receive_buffer=None):
        sock = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        if receive_buffer:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        sock.settimeout(PATIENCE)
        sock.connect((self.host, self.port))
        return sock

    def encode(self, method, path, body=b"", headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Host": f"127.0.0.1:{self.port}", "Content-Length": len(data), **(headers or {})}
        lines = [f"{name}: {value}\r\n" for name, value in headers.items() if value is not None]
        return f"{method} {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode() + data

    def begin(self, path, body, **options):
        """Sends a request and returns the socket, with the reply unread."""
        sock = self.connect(**options)
        sock.sendall(self.encode("POST", path, body))
        return sock

    def request(self, method, path, body=b"", headers=None):
        with self.connect() as sock:
            sock.sendall(self.encode(method, path, body, headers))
            return Reply.read(sock, method)

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def call(self, path, **body):
        reply = self.post(path, body)
        assert reply.status == 200, reply.data[:500]
        return reply.events if body.get("stream") else reply.json

    def complete(self, prompt, **body):
        return self.call(COMPLETIONS, prompt=prompt, **body)

    def chat(self, messages=HELLO, **body):
        return self.call(CHAT, messages=messages, **body)

    def metric(self, name, label=""):
        """The sum of a metric's series whose labels contain `label`."""
        series = re.findall(rf"^ingot_{name}(\{{.*\}})? (\S+)$", self.get("/metrics").data.decode(), re.M)
        return sum(float(value) for labels, value in series if label in labels)

    def wait_for(self, name, value):
        wait_until(lambda: self.metric(name) == value, f"{name} to be {value}")

    def wait_until_idle(self):
        for name in ("sequences_waiting", "sequences_running", "pages_in_use"):
            self.wait_for(name, 0)
