"""Guards, limits, clients that leave, and shutting down."""

import contextlib
import os
import re
import select
import socket
import time
from pathlib import Path

import pytest
from serving import CHAT, COMPLETIONS, CONTEXT, ENDLESS, HELLO, Reply, Server, random_tokens, wait_until
from support import INGOT, ingot

SHORT = {"prompt": "a", "max_tokens": 2}
PAGE = "http://app.test:3000"


@pytest.fixture(scope="module")
def server(chat_model):
    """Runs two sequences and queues two. In such small steps, a long prompt takes a while on a GPU too."""
    flags = ["-np", 2, "-b", 16, "--max-queue", 2, "--max-body", "2M", "--pool-tokens", 2 * CONTEXT]
    with Server(chat_model, *flags, "--cors-origin", PAGE, "--allow-host", "proxy.test") as running:
        yield running


def test_choices_that_could_never_fit_the_queue_are_the_requests_fault(server):
    assert server.post(COMPLETIONS, {**SHORT, "n": 5}).refusal(400)["param"] == "n"
    assert "may have 4" in server.post(COMPLETIONS, {"prompt": ["a"] * 3, "n": 2}).refusal(400)["message"]
    server.wait_until_idle()
    assert len(server.call(COMPLETIONS, **SHORT, n=4)["choices"]) == 4
    server.wait_until_idle()


def test_only_this_machines_names_are_accepted_as_host(server):
    for host in ("localhost:1", "127.0.0.1", "[::1]:8080", "PROXY.test:443"):
        assert server.get("/v1/models", {"Host": host}).status == 200
    for host in ("page.test", "localhost.page.test:8080", "127.0.0.1.page.test"):
        assert server.get("/v1/models", {"Host": host}).refusal(403)["code"] == "host_not_allowed"


def test_ipv6_loopback_is_guarded_too(chat_model):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("hardware: this machine has no IPv6")
    with Server(chat_model, "-c", 256, "--host", "::1") as server:
        assert server.url.startswith("http://[::1]:") and "anyone" not in server.log
        assert server.post(COMPLETIONS, SHORT, {"Host": f"[::1]:{server.port}"}).status == 200
        assert server.get("/v1/models", {"Host": "page.test"}).refusal(403)


def test_every_address_takes_any_host_but_no_page_and_warns(chat_model):
    with Server(chat_model, "-c", 256, "--host", "0.0.0.0") as server:
        server.host = "127.0.0.1"
        assert "set --api-key" in server.log
        assert server.post(COMPLETIONS, SHORT, {"Host": "gpu-box.test"}).status == 200
        assert server.post(COMPLETIONS, SHORT, {"Origin": PAGE}).refusal(403)


def test_only_listed_origins_are_served(server):
    for origin in ("http://page.test", "null", "http://localhost:3000", PAGE + "0"):
        for method in ("POST", "OPTIONS"):
            reply = server.request(method, COMPLETIONS, SHORT, {"Origin": origin})
            assert reply.refusal(403)["code"] == "origin_not_allowed"
            assert "Access-Control-Allow-Origin" not in reply.headers
    for body, status in ((SHORT, 200), ({**SHORT, "stream": True}, 200), ({}, 400)):
        reply = server.post(COMPLETIONS, body, {"Origin": PAGE})
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, PAGE)


@pytest.mark.parametrize(
    "flags, env", [(["--api-key", "other", "--api-key", "sesame"], {}), ([], {"INGOT_API_KEY": "sesame"})]
)
def test_api_key(chat_model, flags, env):
    with Server(chat_model, "-c", 256, "--cors-origin", "*", *flags, env=env) as server:
        for wrong in (None, "Bearer ", "Bearer sesam", "Bearer sesame1", "sesame"):
            reply = server.post(COMPLETIONS, SHORT, {"Authorization": wrong})
            assert reply.refusal(401)["code"] == "invalid_api_key"
        assert server.post(COMPLETIONS, SHORT, {"Authorization": "Bearer sesame"}).status == 200
        assert [server.get(path).status for path in ("/metrics", "/v1/models", "/x")] == [401] * 3
        assert [server.get(path).status for path in ("/health", "/readyz")] == [200] * 2
        asking = {"Origin": PAGE, "Access-Control-Request-Headers": "authorization"}
        preflight = server.request("OPTIONS", CHAT, headers=asking)
        assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
        assert "sesam" not in server.log


def test_mistakes_on_the_command_line(server, chat_model, tmp_path):
    def complaint(*args, status):
        return ingot("serve", "--port", 0, *args, status=status, timeout=60).stderr

    assert "choose another --port" in complaint(chat_model, "--port", server.port, status=1)
    assert "API key is empty" in complaint(chat_model, "--api-key", "", status=2)
    assert "line end" in complaint(chat_model, "--api-key", "from a CRLF file\r", status=2)
    assert "--alias" in complaint(chat_model, chat_model, status=2)
    assert "--alias" in complaint(chat_model, "--alias", "a", "--alias", "b", status=2)
    assert "--memory-budget" in complaint(chat_model, "--memory-budget", "1k", status=1)
    (tmp_path / "cut.gguf").write_bytes(chat_model.read_bytes()[:1000])
    assert "cut.gguf" in complaint(chat_model, tmp_path / "cut.gguf", status=1)


def test_requests_during_the_first_load_are_a_503(chat_model, tmp_path):
    """The load waits for its template, which comes through a pipe."""
    os.mkfifo(tmp_path / "template")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Server(chat_model, "-c", 256, "--port", port, "--chat-template-file", tmp_path / "template")
    server.host, server.port = "127.0.0.1", port
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(server.kill)
        with (tmp_path / "template").open("w") as pipe:
            for reply in (server.get("/health"), server.get("/readyz"), server.post(COMPLETIONS, SHORT)):
                assert reply.refusal(503)["code"] == "loading"
            pipe.write("{{ messages[0].content }}")
        with server:
            assert server.chat(max_tokens=1)


def test_a_large_body_is_refused_before_it_is_sent(server):
    reply = server.post(COMPLETIONS, b"", {"Content-Length": 2_000_001})
    assert "--max-body" in reply.refusal(413)["message"]
    assert server.post(COMPLETIONS, b'{"prompt": "a"}'.ljust(2_000_000)).status == 200


def test_a_chunked_body_is_limited_too(server):
    def send(body, path=COMPLETIONS):
        with server.connect() as sock:
            headers = {"Content-Length": None, "Transfer-Encoding": "chunked"}
            with contextlib.suppress(ConnectionError):
                sock.sendall(
                    server.encode("POST", path, b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body), headers)
                )
            return Reply.read(sock)

    assert send(b'{"prompt": "a"}').status == 200
    assert send(b" " * 2_000_001).refusal(413)
    assert send(b" " * 2_000_001, "/v1/messages").json["error"]["type"] == "request_too_large"


def test_other_limits_on_a_request(server):
    assert "nested" in server.post(CHAT, b'{"a":' * 129 + b"1" + b"}" * 129).refusal(400)["message"]
    assert server.post(CHAT, {"messages": HELLO}, {"Content-Encoding": "gzip"}).refusal(415)
    assert server.get("/health", {"X-Long": "x" * 70000}).status == 431
    scores = {"prompt": [50] * 100000, "echo": True, "logprobs": 20}
    assert server.post(COMPLETIONS, scores).refusal(400)["param"] == "echo"


def test_large_bodies_wait_only_while_others_hold_much_memory_and_not_for_ever(chat_model):
    flags = ["--pool-tokens", CONTEXT, "--max-body", "2M", "--request-memory", "200M", "--idle-timeout", 2]
    large, many_values = {"prompt": "a", "ignored": "x" * 1_900_000}, {**ENDLESS, "ignored": [{}] * 300_000}
    with Server(chat_model, *flags) as server:
        with server.begin(COMPLETIONS, large | ENDLESS), server.begin(COMPLETIONS, large | ENDLESS):
            server.wait_for("sequences_running", 2)
            assert server.post("/tokenize", many_values).status == 200
        server.wait_until_idle()

        with server.begin(COMPLETIONS, many_values), server.begin(COMPLETIONS, many_values) as second:
            server.wait_for("sequences_running", 2)
            assert server.post("/tokenize", many_values).refusal(503)["code"] == "server_busy"
            with server.begin("/tokenize", many_values) as waiting:
                assert server.post("/tokenize", SHORT).status == 200
                assert not select.select([waiting], [], [], 0.3)[0]
                second.close()
                assert Reply.read(waiting).status == 200


def test_the_memory_of_a_large_body_goes_back_to_the_system(chat_model):
    if re.search(rb"__[at]san_init", INGOT.read_bytes()):
        pytest.skip("sanitizers hold on to freed memory")
    with Server(chat_model, "-c", 256, "--device", "cpu") as server:
        status = Path(f"/proc/{server.process.pid}/status")

        def kilobytes(name):
            return int(re.search(rf"{name}:\s*(\d+)", status.read_text())[1])

        server.call("/tokenize", prompt="a", ignored=[{}] * 500_000)
        wait_until(lambda: kilobytes("VmRSS") < kilobytes("VmHWM") - 50_000, "the memory to shrink")


def test_a_full_queue_is_a_503(server):
    with server.begin(COMPLETIONS, {**ENDLESS, "n": 2}):
        server.wait_for("sequences_running", 2)
        with server.begin(COMPLETIONS, ENDLESS):
            server.wait_for("sequences_waiting", 1)
            reply = server.post(COMPLETIONS, {**SHORT, "n": 2, "stream": True})
            assert reply.refusal(503)["code"] == "server_busy" and reply.headers["Retry-After"]
            server.wait_for("sequences_waiting", 1)  # the choice that did fit is withdrawn
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_sequence(server, stream):
    left_before = server.metric("requests_total", 'status="499"')
    with server.begin(COMPLETIONS, {**ENDLESS, "n": 2, "stream": stream}):
        server.wait_for("sequences_running", 2)
        with server.begin(COMPLETIONS, {**ENDLESS, "stream": stream}):
            server.wait_for("sequences_waiting", 1)
        server.wait_for("sequences_waiting", 0)
        assert server.metric("sequences_running") == 2
    server.wait_until_idle()

    generated = server.metric("generated_tokens_total")
    prompts = [random_tokens(seed, CONTEXT - 1) for seed in range(2)]
    with server.begin(COMPLETIONS, {"prompt": prompts, "stream": stream, "cache_salt": str(stream)}):
        wait_until(lambda: server.metric("pages_in_use") > 0, "the prefill")
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") == generated, "the prefill ran to its end"
    wait_until(lambda: server.metric("requests_total", 'status="499"') >= left_before + 3, "the count")


def test_a_long_prompt_does_not_hold_up_others(server):
    with server.begin(COMPLETIONS, {"prompt": random_tokens(9, CONTEXT - 1)}) as long:
        wait_until(lambda: server.metric("pages_in_use") > 0, "the prefill")
        assert server.complete("a", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert not select.select([long], [], [], 0)[0], "the long prompt was answered first"
    server.wait_until_idle()


def test_connections_past_the_limit_are_a_503(chat_model):
    with Server(chat_model, "--pool-tokens", CONTEXT, "--max-connections", 2) as server:
        with server.begin(COMPLETIONS, ENDLESS), server.begin(COMPLETIONS, ENDLESS):
            server.wait_for("sequences_running", 2)
            assert server.post(COMPLETIONS, SHORT).refusal(503)["code"] == "too_many_connections"
        wait_until(lambda: server.post(COMPLETIONS, SHORT).status == 200, "a free connection")


def test_stalled_clients_are_dropped_but_waiting_ones_are_not(chat_model):
    with Server(chat_model, "--idle-timeout", 1, "-np", 1, "--pool-tokens", CONTEXT) as server:
        running = server.begin(COMPLETIONS, ENDLESS)
        server.wait_for("sequences_running", 1)
        queued = [server.begin(COMPLETIONS, {**SHORT, "stream": stream}) for stream in (False, True)]
        with server.connect() as silent, server.connect() as cut_short, server.connect() as trickling:
            cut_short.sendall(server.encode("POST", COMPLETIONS, SHORT)[:-1])
            trickling.sendall(b"GET /health HTTP/1.1\r\nX-Slow: ")
            for _ in range(600):
                if select.select([trickling], [], [], 0.1)[0]:
                    break
                trickling.sendall(b"x")
            assert Reply.read(trickling).refusal(408) == Reply.read(cut_short).refusal(408)
            assert silent.recv(1) == b""
        time.sleep(0.3)  # the queued ones are now well past the timeout too
        running.close()
        for sock in queued:
            with sock:
                assert b'"finish_reason":"' in Reply.read(sock).data

        server.wait_for("connections", 1)
        left = server.metric("requests_total", 'status="499"')
        with server.begin(COMPLETIONS, {**ENDLESS, "logprobs": 20, "stream": True}, receive_buffer=4096):
            wait_until(
                lambda: server.metric("requests_total", 'status="499"') > left, "the reader to be dropped"
            )
            server.wait_until_idle()


def test_sigterm_lets_requests_finish(chat_model):
    with Server(chat_model, "-np", 1, "--pool-tokens", CONTEXT, "--drain-timeout", 600) as server:
        with server.begin(COMPLETIONS, ENDLESS):
            server.wait_for("sequences_running", 1)
            queued = server.begin(COMPLETIONS, {**SHORT, "ignore_eos": True})
            # On a busy machine the first reply's reader may fall behind, and the second then takes its place.
            wait_until(
                lambda: server.metric("sequences_waiting") or select.select([queued], [], [], 0)[0], "a place"
            )
            server.process.terminate()
            wait_until(lambda: server.get("/readyz").status == 503, "the drain")
            assert server.get("/health").status == 200
            assert server.post(COMPLETIONS, SHORT).refusal(503)["code"] == "shutting_down"
        with queued:
            assert Reply.read(queued).json["usage"]["completion_tokens"] == 2


def test_requests_that_outlast_the_drain_are_told(chat_model):
    with (
        Server(chat_model, "--pool-tokens", CONTEXT, "--drain-timeout", 0.1) as server,
        server.begin(COMPLETIONS, ENDLESS) as whole,
        server.begin(COMPLETIONS, {**ENDLESS, "stream": True}) as streamed,
    ):
        server.wait_for("sequences_running", 2)
        server.process.terminate()
        assert Reply.read(streamed).events[-1]["error"] == Reply.read(whole).refusal(503)
