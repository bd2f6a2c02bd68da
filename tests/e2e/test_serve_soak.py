"""Many clients at once: good, bad and heavy ones. INGOT_SOAK_REQUESTS=5000 runs the full form."""

import contextlib
import json
import os
import random
import re
import shutil
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import (
    CHAT,
    COMPLETIONS,
    VISION_MODEL,
    Reply,
    Server,
    answers,
    heavy_clients,
    make_coder_folder,
    random_tokens,
    streamed_answers,
)
from support import INGOT, ingot

CLIENTS, ROUNDS = 64, 5
REQUESTS = int(os.environ.get("INGOT_SOAK_REQUESTS", 400))
SANITIZED = re.search(
    rb"__[at]san_init", INGOT.read_bytes()
)  # they hold on to freed memory, and map far more


def text_request(seed):
    """Prompts share their beginnings, so that the cache is both hit and split."""
    prompt = random_tokens(seed % 3, 40 + 20 * (seed % 7)) + random_tokens(seed, 5 + seed)
    extra = [{}, {"n": 2}, {"echo": True}, {"stop": ["e", "ta"]}, {"temperature": 0}, {"cache_salt": "s"}]
    return {"prompt": prompt, "seed": seed, "max_tokens": 4 + 2 * seed, "logprobs": 2, **extra[seed % 6]}


def chat_request(seed):
    messages = [{"role": "user", "content": f"Question {seed}? " * (1 + seed)}]
    return {"messages": messages, "seed": seed, "max_tokens": 16, "logprobs": True}


class Clients:
    """Each method is one kind of request, and checks what came back."""

    def __init__(self, server, texts, chats):
        self.server, self.texts, self.chats = server, texts, chats

    def whole(self, dice):
        seed = dice.randrange(len(self.texts))
        assert answers(self.server.complete(**text_request(seed))) == self.texts[seed]

    def streamed(self, dice):
        seed = dice.randrange(len(self.texts))
        assert streamed_answers(self.server.complete(**text_request(seed), stream=True)) == self.texts[seed]

    def chat(self, dice):
        seed = dice.randrange(len(self.chats))
        assert self.server.chat(**chat_request(seed))["choices"] == self.chats[seed]

    def slow_reader(self, dice):
        seed = dice.randrange(len(self.texts))
        with self.server.begin(
            COMPLETIONS, {**text_request(seed), "stream": True}, receive_buffer=1024
        ) as sock:
            sock.recv(1, socket.MSG_PEEK)
            time.sleep(dice.uniform(0.05, 0.3))
            assert streamed_answers(Reply.read(sock).events) == self.texts[seed]

    def leaver(self, dice):
        request = {**text_request(dice.randrange(24)), "max_tokens": 500, "stream": dice.random() < 0.5}
        data = self.server.encode("POST", COMPLETIONS, request)
        with self.server.connect() as sock:
            if dice.random() < 0.5:  # closing then sends a reset
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.sendall(data if dice.random() < 0.7 else data[: dice.randrange(len(data))])
            time.sleep(dice.uniform(0, 0.1))

    def malformed(self, dice):
        body = json.dumps(chat_request(1)).encode()
        self.server.post(CHAT, body[: dice.randrange(len(body))]).refusal(400)

    def wrong_type(self, dice):
        request = text_request(dice.randrange(24))
        request[dice.choice(sorted(request))] = dice.choice([{"a": []}, [[None]], -1.5e300])
        self.server.post(COMPLETIONS, request).refusal(400)

    def not_http(self, dice):
        with self.server.connect() as sock, contextlib.suppress(ConnectionError):
            sock.sendall(dice.randbytes(200) + b"\r\n\r\n")

    def watcher(self, dice):
        assert self.server.get(dice.choice(["/metrics", "/health", "/v1/models"])).status == 200

    def run(self, index):
        dice = random.Random(index)
        good = [self.whole, self.streamed, self.chat]
        bad = [self.slow_reader, self.leaver, self.leaver, self.malformed, self.wrong_type, self.not_http]
        dice.choice([*good, *good, *bad, self.watcher])(dice)


def footprint(pid):
    """Resident bytes, threads and open files."""
    status = Path(f"/proc/{pid}/status").read_text()
    resident, threads = (int(re.search(rf"{name}:\s*(\d+)", status)[1]) for name in ("VmRSS", "Threads"))
    return resident * 1024, threads, len(os.listdir(f"/proc/{pid}/fd"))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc to watch memory")
def test_soak(chat_model, tmp_path):
    with Server(chat_model, "-c", 512, "--no-prefix-cache") as server:
        texts = [answers(server.complete(**text_request(seed))) for seed in range(24)]
        chats = [server.chat(**chat_request(seed))["choices"] for seed in range(8)]

    flags = ["-c", 512, "--pool-tokens", 1024, "--cache-dir", tmp_path, "--cache-size", "2M"]
    with Server(chat_model, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        clients, footprints = Clients(server, texts, chats), []
        for first in range(ROUNDS):
            list(pool.map(clients.run, range(first, REQUESTS, ROUNDS)))
            server.wait_for("connections", 1)
            server.wait_until_idle()
            footprints.append(footprint(server.process.pid))
        counts = {name: server.metric(name) for name in ("preemptions_total", "cached_tokens_total")}
        assert server.metric("requests_total", 'status="5') == 0
        assert "no memory" not in server.log
    print("resident bytes, threads and files after each round:", footprints, counts)
    assert counts["cached_tokens_total"] > 0
    resident, threads, files = (
        last - early for early, last in zip(footprints[1], footprints[-1], strict=True)
    )
    assert threads <= 3 and files <= 3  # the last connections may still be closing
    if not SANITIZED:
        assert resident < 8 << 20


def make_embedder(chat_folder, path):
    shutil.copytree(chat_folder, path)
    kinds = {"": "Transformer", "pooling": "Pooling"}
    modules = [{"path": at, "type": f"sentence_transformers.models.{kind}"} for at, kind in kinds.items()]
    (path / "modules.json").write_text(json.dumps(modules))
    (path / "pooling").mkdir()
    (path / "pooling/config.json").write_text('{"pooling_mode": "mean"}')
    ingot("convert", path, "-q", "q8_0", "-o", path.with_suffix(".gguf"))
    return path.with_suffix(".gguf")


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc to watch memory")
def test_soak_beside_heavy_clients_within_the_bound_on_memory(chat_folder, tmp_path):
    """The bound is that of docs/limits.md. The cap adds the threads' stacks, which it counts though they are
    hardly touched. It has no room for a GPU's driver."""
    connections, request_memory = 64, 96_000_000
    models = [VISION_MODEL, make_embedder(chat_folder, tmp_path / "embedder"), "-a", "chat", "-a", "embedder"]
    flags = ["-c", 512, "--pool-tokens", 8192, "--image-max-tokens", 64, "--max-body", "1M"]
    flags += ["--max-connections", connections, "--request-memory", request_memory, "--device", "cpu"]
    for_requests = request_memory + (connections + 64) * 1_000_000
    cap = [] if SANITIZED else ["prlimit", f"--data={100_000_000 + for_requests + (connections + 8 << 23)}"]
    sizes = {"body_size": 1_000_000, "bodies": 20, "connections": 80, "grammar_size": 100_000}
    sizes |= {"logprob_tokens": 8, "image_side": 1024 if SANITIZED else 3000, "images": 100, "seconds": 0.2}
    many_cores = {"MALLOC_ARENA_MAX": "512"}
    with Server(*models, *flags, launcher=cap, env=many_cores) as server, ThreadPoolExecutor(17) as pool:
        texts = [answers(server.complete(**text_request(seed))) for seed in range(24)]
        chats = [server.chat(**chat_request(seed))["choices"] for seed in range(8)]
        server.call("/v1/embeddings", input="load it")
        clients, heavy = Clients(server, texts, chats), heavy_clients.HeavyClients(server.port, **sizes)
        at_rest, replies, resident = server.memory("VmRSS"), {}, []
        for _ in range(1 if SANITIZED else max(3, REQUESTS // 500)):
            for index, kind in enumerate(heavy.kinds()):
                load = pool.submit(kind)
                list(pool.map(clients.run, range(16 * index, 16 * (index + 1))))
                if load.result():
                    choices = json.loads(load.result())["choices"]
                    assert replies.setdefault(kind.__name__, choices) == choices
            server.wait_for("request_memory_bytes", 0)
            server.wait_for("connections", 1)
            server.wait_until_idle()
            resident.append(server.memory("VmRSS"))
        assert server.metric("requests_total", 'status="5') == 0
        peak = server.memory("VmHWM")
    print("resident bytes at rest:", at_rest, "at the peak:", peak, "after each round:", resident)
    if not SANITIZED:
        assert peak < at_rest + for_requests
        assert resident[-1] - resident[1] < 8 << 20


def dense_requests(size):
    """Bodies of about that size whose internal form is far larger, for the editors' and Ollama's routes."""
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 1000}
    gap = {"input_prefix": "", "input_suffix": "", "n_predict": 1}
    return [
        ("/api/chat", {"messages": [{"role": "tool"}] * (size // 18)}),
        ("/api/chat", {"messages": [calls] * (size // 30_000)}),
        ("/api/chat", {"messages": [{"role": "tool", "images": [""] * (size // 4)}]}),
        ("/api/generate", {"prompt": "1" * (size // 2), "suffix": "1" * (size // 2)}),
        ("/api/embed", {"input": ["1" * (size // 100_000)] * 2048}),
        ("/infill", {**gap, "input_extra": [{"text": "1"}] * (size // 15)}),
        ("/infill", {**gap, "guided_choice": [f"\1{i}" for i in range(size // 16)]}),
        (
            "/infill",
            {**gap, "structured_outputs": {"json": json.dumps({"enum": [[]] * (size // 4)})}},
        ),
    ]


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc to watch memory")
def test_dense_bodies_stay_within_the_memory_for_requests(chat_folder, tmp_path):
    coder, budget = make_coder_folder(chat_folder, tmp_path / "coder"), 32_000_000
    flags = ["-c", 128, "--pool-tokens", 512, "--max-body", "1100k", "--request-memory", budget]
    with Server(coder, make_embedder(chat_folder, tmp_path / "embedder"), *flags) as server:
        server.call("/api/embed", input=["load it"] * 200)
        server.call("/infill", input_prefix="", input_suffix="", guided_choice=["a"])
        at_rest = server.memory("VmRSS")
        server.reset_peak()
        for size in (100_000, 300_000, 1_000_000):
            for path, body in dense_requests(size):
                assert server.post(path, {**body, "stream": False}).status in (200, 400, 413)
                assert SANITIZED or server.memory("VmHWM") < at_rest + budget + 1_000_000, (path, size)
        server.wait_for("request_memory_bytes", 0)
