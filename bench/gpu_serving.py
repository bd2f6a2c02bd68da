"""The HTTP workloads of gpu_speed.py, and their client.

Each user sends the next request as soon as a streamed reply has ended. The requests are made beforehand, and
one thread reads all the sockets and parses only each reply's end, so that the client is not the bottleneck.
"""

import itertools
import json
import random
import re
import selectors
import socket
import string
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

Fields = dict[str, Any]

SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
PENALTY = {"presence_penalty": 0.5}
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer"},
    "role": {"enum": ["smith", "clerk"]},
}
# No reply completes it, so all have the same length.
PEOPLE = {
    "type": "array",
    "minItems": 200,
    "items": {
        "type": "object",
        "properties": PERSON,
        "required": list(PERSON),
        "additionalProperties": False,
    },
}
SCHEMA = {
    "type": "object",
    "properties": {"people": PEOPLE},
    "required": ["people"],
    "additionalProperties": False,
}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}}
AS_CALL = {
    "tools": [{"type": "function", "function": {"name": "enrol", "parameters": SCHEMA, "strict": True}}],
    "tool_choice": "required",
}
LAST_CHUNK = b"\r\n0\r\n\r\n"
KEPT_BYTES = 1024  # of a reply's end, which has its usage
PATIENCE = 60  # seconds
SEEDS = itertools.count()


@dataclass
class Workload:
    name: str
    fields: Sequence[Fields] = ({},)  # the users take these in turn
    users: int = 32
    prompt: int = 32
    reply: int = 256
    most_runs: int = sys.maxsize


WORKLOADS = {
    "one": Workload("1 user, 32 in and 256 out, top-k and top-p", users=1),
    "plain": Workload("32 users, 32 in and 256 out, top-k and top-p"),
    "beside": Workload("the same, one of them with `presence_penalty`", [PENALTY, *[{}] * 31]),
    "penalty": Workload("all with `presence_penalty`", [PENALTY]),
    "logprobs": Workload("all with `logprobs`, 5 alternatives", [{"logprobs": 5}]),
    "regex": Workload("all with a regex", [{"regex": "[a-z ]{9000}"}]),
    "schema": Workload("half with a schema, half with a tool call", [AS_JSON, AS_CALL]),
    "long": Workload("128 users, 1,024 in and 256 out", users=128, prompt=1024, most_runs=2),
}
SATURATED = Workload(
    "256 users, 1,000 in and 1,000 out, q8_0 cache", users=256, prompt=1000, reply=1000, most_runs=1
)


def encode_request(load: Workload, user: int) -> bytes:
    fields, dice = load.fields[user % len(load.fields)], random.Random(next(SEEDS))
    body = SAMPLED | fields | {"max_tokens": load.reply, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    if is_chat := fields in (AS_JSON, AS_CALL):
        body["messages"] = [{"role": "user", "content": "".join(dice.choices(string.digits, k=load.prompt))}]
    else:
        body["prompt"] = dice.choices(range(10, 250), k=load.prompt)
    data, path = json.dumps(body), "/v1/chat/completions" if is_chat else "/v1/completions"
    return f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()


@dataclass
class User:
    sock: socket.socket
    requests: list[bytes]
    started: float
    ends: list[float] = field(default_factory=list)  # of each reply
    tokens: list[int] = field(default_factory=list)
    tail: bytes = b""

    def advance(self) -> bool:
        """Reads what has come, and after a reply's end sends the next request. False after the last."""
        data = self.sock.recv(1 << 16)
        if not data or not (self.tail or data.startswith(b"HTTP/1.1 200")):
            sys.exit(f"the server broke off or refused: {(self.tail + data).decode(errors='replace')}")
        self.tail = (self.tail + data)[-KEPT_BYTES:]
        if not self.tail.endswith(LAST_CHUNK):
            return True
        if not (usage := re.search(rb'"completion_tokens": ?(\d+)', self.tail)):
            sys.exit(f"a reply failed: {self.tail.decode(errors='replace')}")
        self.tail = b""
        self.ends.append(time.perf_counter())
        self.tokens.append(int(usage[1]))
        if goes_on := len(self.ends) < len(self.requests):
            self.sock.sendall(self.requests[len(self.ends)])
        return goes_on


def rate_between(users: list[User], start: float, end: float) -> float:
    """Users drift apart, so a reply counts by the share of its time that lies within."""
    tokens = sum(
        count * max(min(ended, end) - max(sent, start), 0) / (ended - sent)
        for user in users
        for count, (sent, ended) in zip(
            user.tokens, itertools.pairwise([user.started, *user.ends]), strict=True
        )
    )
    return tokens / (end - start)


def measure(port: int, load: Workload, runs: int) -> list[float]:
    """Generated tokens a second in each run. A run lasts until every user has had one more reply."""
    runs = min(runs, load.most_runs)
    requests = [[encode_request(load, index) for _ in range(runs)] for index in range(load.users)]
    with ExitStack() as stack:
        sockets = stack.enter_context(selectors.DefaultSelector())
        connections = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in requests]
        start = time.perf_counter()
        users = [User(sock, own, start) for sock, own in zip(connections, requests, strict=True)]
        for user in users:
            sockets.register(user.sock, selectors.EVENT_READ, user)
            user.sock.sendall(user.requests[0])
        while sockets.get_map():
            for key, _ in sockets.select(PATIENCE) or sys.exit("the server fell silent"):
                if not key.data.advance():
                    sockets.unregister(key.fileobj)
    ends = [max(user.ends[run] for user in users) for run in range(runs)]
    return [rate_between(users, *window) for window in itertools.pairwise([start, *ends])]
