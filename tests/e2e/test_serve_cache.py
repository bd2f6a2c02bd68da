"""One request gets the same tokens and log probabilities however the server came by them."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import COMPLETIONS, Server, answers, cached_tokens, random_tokens, wait_until
from support import FIXTURES


def request(seed, **extra):
    sampled = {"seed": seed, "temperature": 1, "max_tokens": 150, "ignore_eos": True, "logprobs": 5}
    return {"prompt": random_tokens(seed, 300), **sampled, **extra}


@pytest.fixture(scope="module")
def alone(chat_model):
    """The answers to 16 requests, each computed by itself from nothing."""
    with Server(chat_model, "-c", 512, "--no-prefix-cache") as server:
        replies = [server.complete(**request(seed)) for seed in range(16)]
        assert cached_tokens(server.complete(**request(0))) == 0
    return [answers(reply) for reply in replies]


@pytest.fixture
def start(chat_model, tmp_path):
    return lambda *flags: Server(chat_model, "-c", 512, "--cache-dir", tmp_path / "cache", *flags)


def state_files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 1000)


def check(server, alone, seed, **extra):
    """Returns how many tokens came from a cache."""
    reply = server.complete(**request(seed, **extra))
    assert answers(reply) == alone[seed]
    return cached_tokens(reply)


@pytest.mark.parametrize("pool, preempts", [(16384, False), (768, True)])
def test_among_15_others(chat_model, alone, pool, preempts):
    with Server(chat_model, "-c", 512, "--pool-tokens", pool) as server, ThreadPoolExecutor(16) as clients:
        list(clients.map(lambda seed: check(server, alone, seed), range(16)))
        assert (server.metric("preemptions_total") > 0) == preempts
        assert server.metric("steps_total") < 16 * 150, "no two requests ever shared a step"


def test_from_memory_and_only_with_the_same_salt(chat_model, alone):
    with Server(chat_model, "-c", 512) as server:
        for salt in (None, "a", "b"):
            assert check(server, alone, 0, cache_salt=salt) == 0
            assert 256 <= check(server, alone, 0, cache_salt=salt) < 300
        assert cached_tokens(server.complete(**request(1, n=4))) == 0


def test_from_disk_after_a_restart(start, alone, tmp_path):
    with start() as server:
        assert check(server, alone, 0) == 0
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.glob("cache/**/*"))
    with start() as server:
        assert check(server, alone, 0, cache_salt="other") == 0
        assert check(server, alone, 0) == server.metric("disk_tokens_total") >= 256
    with start("--kv-type", "q8_0") as server:
        first, second = server.complete(**request(0)), server.complete(**request(0))
        assert cached_tokens(first) == 0 < cached_tokens(second) and answers(first) == answers(second)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
    ],
    ids=["cut", "zeroed", "one bit"],
)
def test_a_damaged_file_is_a_miss(start, alone, tmp_path, damage):
    with start() as server:
        check(server, alone, 0)
    assert state_files(tmp_path)
    for path in state_files(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    with start() as server:
        assert check(server, alone, 0) == 0


def test_a_hash_collision_is_a_miss(start, alone, tmp_path):
    """Files are named by a hash. With another prompt's intact file under that name, the two have collided."""
    with start() as server:
        check(server, alone, 0)
    ours = state_files(tmp_path)
    with start() as server:
        check(server, alone, 1)
    others = [path for path in state_files(tmp_path) if path not in ours]
    assert ours
    for path, other in zip(ours, others, strict=True):
        path.write_bytes(other.read_bytes())
    with start() as server:
        assert check(server, alone, 0) == 0


@pytest.mark.parametrize("kv_type", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("family", ["attention", "recurrent"])
def test_a_saved_file_holds_nothing_of_another_salt(chat_model, tmp_path, family, kv_type):
    """The pool is so small that the second request gets the pages of the first."""
    model = chat_model if family == "attention" else FIXTURES / "tiny-q8_0.gguf"

    def saved(folder, *requests):
        flags = "-c", 128, "--pool-tokens", 128, "--kv-type", kv_type, "--cache-dir", tmp_path / folder
        with Server(model, *flags, "--no-speculation") as server:
            for salt, size in requests:
                server.complete(random_tokens(size, size), max_tokens=1, cache_salt=salt)
        return {path.name: path.read_bytes() for path in (tmp_path / folder).glob("states/*.state")}

    by_itself = saved("alone", ("ours", 70))
    assert by_itself and by_itself.items() < saved("after", ("theirs", 127), ("ours", 70)).items()


def is_writing(pid, folder):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{folder}/") and os.readlink(link).endswith("(deleted)"):
                return True
    return False


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc to see the write")
def test_kill_9_during_a_write(start, alone, tmp_path):
    with start() as server, contextlib.ExitStack() as sockets:
        pid, sent = server.process.pid, 0

        def caught_writing():
            """Freezes the server in the middle of a write, which shows as an open file without a name."""
            nonlocal sent
            four_pages = {"prompt": random_tokens(sent % 16, 300)[:256], "max_tokens": 1}
            sockets.enter_context(server.begin(COMPLETIONS, four_pages | {"cache_salt": str(sent)}))
            sent += 1
            assert sent < 200, "no write was seen"
            for _ in range(2000):
                if is_writing(pid, tmp_path):
                    os.kill(pid, signal.SIGSTOP)
                    os.waitid(os.P_PID, pid, os.WSTOPPED)
                    if is_writing(pid, tmp_path) and len(state_files(tmp_path)) < 4 * sent:
                        return True
                    os.kill(pid, signal.SIGCONT)
            return False

        wait_until(caught_writing, "a write")
        server.kill()
    with start() as server:
        cached = [check(server, alone, index % 16, cache_salt=str(index)) for index in range(sent)]
        assert min(cached) < 256


def test_two_servers_share_a_folder_within_its_size(start, alone, tmp_path):
    flags = ["--cache-size", "1M"]
    with start(*flags) as one, start(*flags) as two, ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda index: check((one, two)[index % 2], alone, index // 2), range(32)))
    assert 0 < sum(path.stat().st_size for path in state_files(tmp_path)) <= 10**6
