"""One heavy or careless client costs the others little. The soak test runs such clients in a crowd."""

import contextlib
import http.client
import json
import os
import re
import select
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from serving import CHAT, COMPLETIONS, CONTEXT, ENDLESS, HELLO, VISION_MODEL, Reply, Server, wait_until
from serving import heavy_clients as heavy
from support import ingot

SHORT = {"prompt": "a", "max_tokens": 2}
MB = 1_000_000


@pytest.fixture(scope="module")
def server(chat_model):
    """Bodies get 16 MB, and one request can have 98 MB of the rest."""
    flags = "--pool-tokens", CONTEXT, "--parallel", 64, "--request-memory", "128M", "--max-body", "4M"
    with Server(chat_model, *flags) as running:
        running.complete([50] * 3000, max_tokens=4)  # a GPU's driver loads kernels when they are first used
        yield running


def peak_growth(server, action):
    server.reset_peak()
    before = server.memory("VmRSS")
    result = action()
    return server.memory("VmHWM") - before, result


def test_choices_share_their_grammar(server):
    growth, answer = peak_growth(server, heavy.HeavyClients(server.port, grammar_size=200_000).large_grammar)
    assert len({choice["text"][:1] for choice in json.loads(answer)["choices"]}) == 1
    assert growth < 40 * MB  # a copy for each choice would take 400


def test_log_probabilities_take_about_the_size_of_their_reply(server):
    growth, answer = peak_growth(server, heavy.HeavyClients(server.port, logprob_tokens=60).many_logprobs)
    assert len(answer) > 8 * MB and growth < 2 * len(answer) + 20 * MB


def test_too_many_log_probabilities_are_refused_at_once_unless_they_are_streamed_or_may_not_come(server):
    request = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 2000}
    assert server.post(CHAT, request | {"ignore_eos": True}).refusal(400)["param"] == "logprobs"
    assert len(server.call(CHAT, **request, regex="a")["choices"]) == 128
    with server.begin(CHAT, request | {"ignore_eos": True, "stream": True}) as sock:
        assert sock.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
    server.wait_until_idle()


@pytest.mark.parametrize(("flags", "running"), [([], 300), (["-b", 100], 100)])
def test_parallel_may_pass_the_default_and_says_what_limits_it(chat_model, flags, running):
    with Server(chat_model, "--pool-tokens", CONTEXT, "--parallel", 300, *flags) as server:
        request = ENDLESS | {"n": 100}
        with ExitStack() as sockets:
            for _ in range(3):
                sockets.enter_context(server.begin(COMPLETIONS, request))
            server.wait_for("sequences_running", running)
        assert (f"lets {running} sequences run" in server.log) == (running < 300)


@pytest.mark.parametrize("hog", [{"n": 128}, {"prompt": ["a", "b", "c", "d"], "n": 16}])
def test_one_request_does_not_keep_every_slot(server, hog):
    with server.begin(COMPLETIONS, ENDLESS | hog):
        server.wait_for("sequences_running", 64)
        assert len(server.call(COMPLETIONS, **SHORT, n=3)["choices"]) == 3
    server.wait_until_idle()


@pytest.mark.parametrize(
    "path, request_",
    [
        ("/tokenize", {"prompt": "a", "ignored": [{}] * 600_000}),
        ("/tokenize", {"prompt": "a" * 3 * MB}),
        (CHAT, {"messages": [{"role": "user", "content": ""}] * 90_000}),
        (COMPLETIONS, {"prompt": [[50] * 120_000] * 2, "n": 128}),
    ],
    ids=["values", "text", "messages", "choices"],
)
def test_a_request_that_could_never_fit_the_memory_is_told_so(server, path, request_):
    growth, reply = peak_growth(server, lambda: server.post(path, request_))
    assert "--request-memory" in reply.refusal(413)["message"] and growth < 128 * MB
    server.wait_for("request_memory_bytes", 0)
    server.wait_until_idle()


def test_heavy_requests_take_turns(server):
    request = {"prompt": "a", "ignored": [{}] * 250_000}
    with ThreadPoolExecutor(6) as clients:
        growth, replies = peak_growth(
            server, lambda: list(clients.map(server.post, ["/tokenize"] * 6, [request] * 6))
        )
    assert [reply.status for reply in replies] == [200] * 6 and growth < 128 * MB


def test_a_body_that_has_stalled_gives_way_and_is_told(server):
    data = server.encode("POST", "/tokenize", b'{"prompt": "a"}'.ljust(4 * MB))
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(server.connect()) for _ in range(3)]
        for sock in stalled:
            sock.sendall(data[:-1])
        wait_until(lambda: server.metric("request_memory_bytes") > 11 * MB, "the bodies to be counted")
        with server.connect() as sock:
            sock.sendall(data)
            assert Reply.read(sock).status == 200
        for sock in stalled:
            sock.sendall(data[-1:])
        statuses = [Reply.read(sock).status for sock in stalled]
    assert set(statuses) == {200, 503}


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_all_of_a_large_body_gets_its_413(server, chunked):
    with contextlib.closing(http.client.HTTPConnection(server.host, server.port)) as connection:
        connection.request("POST", COMPLETIONS, [b" " * MB] * 40 if chunked else b" " * 40 * MB)
        assert connection.getresponse().status == 413


def test_a_stalled_reader_holds_no_model_and_is_dropped(chat_model, tmp_path):
    other = shutil.copy(chat_model, tmp_path / "other.gguf")
    flags = ["-c", 4096, "--pool-tokens", 4096]
    needed = re.search(
        r"needs (\S+) MB", ingot("serve", other, *flags, "--port", 0, "--memory-budget", 1, status=1).stderr
    )
    flags += ["--memory-budget", int(float(needed[1]) * 1.3 * MB)]
    long_reply = {
        "model": chat_model.stem,
        "prompt": [50] * 3000,
        "echo": True,
        "logprobs": 20,
        "max_tokens": 0,
    }
    with (
        Server(chat_model, other, *flags, "--idle-timeout", 600) as server,
        server.begin(COMPLETIONS, long_reply, receive_buffer=4096) as sock,
    ):
        sock.recv(1, socket.MSG_PEEK)
        assert server.complete(**SHORT, model="other") and "unloaded" in server.log
        assert len(Reply.read(sock).json["choices"][0]["logprobs"]["tokens"]) == 3000
    with (
        Server(chat_model, "-c", 256, "--idle-timeout", 0.5) as server,
        server.begin("/detokenize", {"tokens": [50] * 1_900_000}, receive_buffer=4096),
    ):
        wait_until(lambda: "POST /detokenize 499" in server.log, "the reader to be dropped")


def test_idle_connections_give_way_and_health_always_answers(chat_model):
    with (
        Server(chat_model, "--pool-tokens", CONTEXT, "--max-connections", 3) as server,
        contextlib.ExitStack() as stack,
    ):
        pool = [stack.enter_context(server.connect()) for _ in range(3)]
        for sock in pool:
            sock.sendall(server.encode("GET", "/v1/models"))
            assert Reply.read(sock).status == 200
            time.sleep(0.05)
        wait_until(lambda: server.post(COMPLETIONS, SHORT).status == 200, "a place")
        assert len(select.select(pool, [], [], 1)[0]) == 1 and pool[0].recv(1) == b""

        for running in range(1, 4):
            stack.enter_context(server.begin(COMPLETIONS, ENDLESS))
            server.wait_for("sequences_running", running)
        assert server.post(COMPLETIONS, SHORT).refusal(503)["code"] == "too_many_connections"
        for _ in range(100):
            stack.enter_context(server.connect())
            time.sleep(0.002)
        assert [server.get(path).status for path in ("/health", "/readyz", "/metrics")] == [200] * 3


def test_a_client_that_has_closed_its_connection_finds_the_place_free(chat_model):
    with Server(chat_model, "--pool-tokens", CONTEXT, "--max-connections", 1) as server:
        for _ in range(100):
            assert server.get("/health").status == 200
            assert server.get("/v1/models").status == 200
            assert server.post(COMPLETIONS, SHORT).status == 200
        for _ in range(10):
            with server.begin(COMPLETIONS, ENDLESS):
                server.wait_for("sequences_running", 1)
            assert server.post(COMPLETIONS, SHORT).status == 200
            server.wait_until_idle()


def test_a_health_check_under_way_keeps_no_request_out(chat_model):
    with Server(chat_model, "--pool-tokens", CONTEXT, "--max-connections", 1) as server:
        check = server.encode("GET", "/health")
        for _ in range(20):
            with server.connect() as sock:
                sock.sendall(check[:-2])
                assert server.post(COMPLETIONS, SHORT).status == 200


def image_chat(*parts, role="user", **more):
    message = {"role": role, "tool_call_id": "a", "content": list(parts)}
    return {"messages": [*HELLO, message], "max_tokens": 2, "seed": 1, "logprobs": True, **more}


def test_an_image_is_decoded_once_unless_its_state_is_missing():
    picture = heavy.png_part(4000)
    with Server(VISION_MODEL, "--image-max-tokens", 64) as server:
        growth, first = peak_growth(server, lambda: server.call(CHAT, **image_chat(picture)))
        assert growth > 40 * MB
        growth, second = peak_growth(server, lambda: server.call(CHAT, **image_chat(picture)))
        assert growth < 10 * MB and second["choices"] == first["choices"]
    with Server(VISION_MODEL, "--image-max-tokens", 64, "--no-prefix-cache") as server:
        assert server.call(CHAT, **image_chat(picture))["choices"] == first["choices"]
        assert server.call(CHAT, **image_chat(picture, n=2))["choices"][:1] == first["choices"]


def test_damaged_images_have_a_budget_and_are_dropped_with_their_client():
    with Server(VISION_MODEL) as server:
        lacking_all = heavy.png_part(8192, missing_rows=8191)
        server.call(CHAT, **image_chat(*[lacking_all] * 17, role="tool"))
        assert server.log.count("can't be read") == 16 and server.log.count("pixels in all") == 1

        parts = [heavy.png_part(8192, missing_rows=1, mark=mark) for mark in range(16)]
        with server.begin(CHAT, image_chat(*parts, role="tool")):
            wait_until(lambda: server.metric("request_memory_bytes") > 200 * MB, "the decoding")
        wait_until(lambda: " 499 " in server.log, "the request to end")
        assert server.log.count("can't be read") < 16 + 8


def test_a_server_out_of_memory_says_so():
    launcher = ["prlimit", f"--data={128 << 20}"]
    with Server(
        VISION_MODEL, "--pool-tokens", 1024, "--parallel", 2, "--device", "cpu", launcher=launcher
    ) as server:
        reply = server.post("/tokenize", {"prompt": "a", "ignored": [{}] * MB})
        assert reply.refusal(503)["code"] == "out_of_memory"
        wait_until(lambda: "for want of memory" in server.log, "the log line")
        # Each connection's thread takes 8 MiB of the cap for its stack.
        with contextlib.ExitStack() as stack:
            for _ in range(20):
                stack.enter_context(server.connect())
            assert server.post(COMPLETIONS, SHORT).refusal(503)["code"] == "out_of_memory"
        assert "a connection was refused" in server.log
        wait_until(lambda: server.post(COMPLETIONS, SHORT).status == 200, "the server to recover")


def test_a_small_disk_keeps_the_newest_states_and_some_room(chat_model, tmp_path):
    """The disk is mounted in a namespace of the server's own, and seen from here through /proc."""
    mount = f'mount -t tmpfs -o size=1m tmpfs "{tmp_path}" && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("hardware: this kernel allows no mount in a user namespace")
    with Server(
        chat_model, "-c", 512, "--pool-tokens", 512, "--cache-dir", tmp_path, launcher=launcher
    ) as server:

        def cached(first):
            reply = server.complete([first] * 300, max_tokens=1)
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached(first) for first in range(40, 60)] == [0] * 20
        wait_until(
            lambda: [cached(first) for first in (57, 58, 59)] and server.metric("disk_tokens_total"), "a hit"
        )
        assert shutil.disk_usage(f"/proc/{server.process.pid}/root{tmp_path}").free > 50_000
        assert cached(40) == 0 and "not being saved" not in server.log


def test_sigterm_during_the_load_is_a_clean_exit(chat_model, tmp_path):
    """The load waits for its template, which comes through a pipe."""
    os.mkfifo(tmp_path / "template")
    server = Server(chat_model, "--cache-dir", tmp_path, "--chat-template-file", tmp_path / "template")
    try:
        with (tmp_path / "template").open("w") as pipe:
            server.terminate()
            pipe.write("{{ messages }}")
        assert server.process.wait(60) == 0 and "before the models were loaded" in server.log
    finally:
        server.kill()


def test_several_processes_on_a_whole_model_are_told_what_is_wrong(chat_model):
    told = ingot("serve", chat_model, env={"SLURM_STEP_NUM_TASKS": "4"}, status=2).stderr
    assert "4 processes" in told and "srun -n 1" in told and "ingot split" in told


def test_a_later_model_that_cannot_load_fails_at_the_start(chat_model):
    flags = ["--port", 0, "--mmproj", VISION_MODEL.with_name("mmproj-tiny-f16.gguf")]
    assert "mmproj" in ingot("serve", VISION_MODEL, chat_model, *flags, status=1, timeout=60).stderr
