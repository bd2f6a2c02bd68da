"""The Python package and the JSON calls of ingot.h, laid out as in a wheel. The server is the reference."""

import ctypes
import importlib
import io
import json
import locale
import logging
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from measure_support import write_prose
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image
from serving import CHAT, ENDLESS, HELLO, VISION_MODEL, Server
from support import BUILD, ROOT, ingot, run
from test_serve_soak import make_embedder

SEEDED = {"seed": 7, "max_tokens": 24}
NEVER_ENDS = {"extra": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site packages")
    shutil.copytree(ROOT / "python/ingot", folder / "ingot")
    run("cmake", "--install", BUILD, "--component", "wheel", "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def package(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("INGOT_CA_FILE", "")  # so that what the package sets does not reach other tests
        yield importlib.import_module("ingot")


@pytest.fixture(scope="module")
def embedder(chat_folder, tmp_path_factory):
    return make_embedder(chat_folder, tmp_path_factory.mktemp("python") / "embedder")


@pytest.fixture(scope="module")
def server(chat_model, embedder):
    models = [chat_model, embedder, VISION_MODEL, "-a", "chat", "-a", "embedder", "-a", "vision"]
    with Server(*models, "-t", 1, "-c", 2048, "--device", "cpu") as running:
        yield running


@pytest.fixture(scope="module")
def model(package, chat_model):
    with package.Model(chat_model, threads=1, device="cpu", parallel=1) as opened:
        yield opened


def script(site, text, *args, **options):
    return run(
        sys.executable, "-c", text, *args, env={"PYTHONPATH": site, **options.pop("env", {})}, **options
    )


def test_replies_are_the_servers(model, server, package):
    served = server.chat(model="chat", **SEEDED)
    reply = model.chat("Hello there", **SEEDED)
    assert reply.message["content"] == served["choices"][0]["message"]["content"] != ""
    assert (reply.finish_reason, reply.prompt_tokens, reply.completion_tokens) == (
        served["choices"][0]["finish_reason"],
        served["usage"]["prompt_tokens"],
        served["usage"]["completion_tokens"],
    )
    stream = model.chat(HELLO, stream=True, **SEEDED)
    pieces = [piece.text for piece in stream]
    assert len(pieces) > 5 and "".join(pieces) == stream.reply.text == reply.text and list(stream) == []
    text = server.complete("Once ü\0", model="chat", **SEEDED)["choices"][0]["text"]
    assert model.generate("Once ü\0", **SEEDED).text == text
    assert model.tokenize("Once ü") == server.call("/tokenize", model="chat", prompt="Once ü")["tokens"]
    assert f"ingot {package.version()}\n" == ingot("--version").stdout and model.device


def test_a_setting_of_none_is_left_out(package, chat_model):
    with package.Model(chat_model, threads=1, context=64) as model:
        reply = model.generate("Once", max_tokens=None, extra={"ignore_eos": True})
        assert reply.prompt_tokens + reply.completion_tokens >= model.context
        assert model.generate("Once", max_tokens=1, extra=None).completion_tokens == 1


def test_raw_requests_have_openais_shapes(model, server):
    body = {"messages": HELLO, "n": 2, "logprobs": True, **SEEDED}
    whole = model.submit("chat/completions", body).result()
    ChatCompletion.model_validate(whole)
    assert whole["choices"] == server.call(CHAT, model="chat", **body)["choices"]
    chunks = [
        *map(ChatCompletionChunk.model_validate, model.submit("chat/completions", body | {"stream": True}))
    ]
    second = "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == 1)
    assert second == whole["choices"][1]["message"]["content"]
    events = list(model.submit("responses", {"input": "Hi", "max_output_tokens": 16, "stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events))) and len(events) > 4


def test_tools_and_images(package, server):
    file = io.BytesIO()
    Image.linear_gradient("L").resize((64, 64)).save(file, "png")
    asked = [{"role": "user", "content": [package.image(file.getvalue()), {"type": "text", "text": "Time?"}]}]
    schema = {"type": "object", "properties": {"zone": {"enum": ["UTC"]}}, "required": ["zone"]}
    tools = [
        {
            "type": "function",
            "function": {"name": "clock", "parameters": schema | {"additionalProperties": False}},
        }
    ]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "clock"}}, "seed": 1}
    with package.Model(VISION_MODEL, threads=1, context=2048, device="cpu") as model:
        served = server.chat(asked, model="vision", **SEEDED)
        reply = model.chat(asked, **SEEDED)
        assert reply.text == served["choices"][0]["message"]["content"]
        assert (
            reply.prompt_tokens
            == served["usage"]["prompt_tokens"]
            > model.chat("Time?", **SEEDED).prompt_tokens
        )
        reply = model.chat("Time?", reasoning_effort="none", **forced)
        (call,) = reply.tool_calls
        assert (call.name, json.loads(call.arguments), reply.finish_reason) == (
            "clock",
            {"zone": "UTC"},
            "tool_calls",
        )
        result = {"role": "tool", "tool_call_id": call.id, "content": "noon"}
        turns = [{"role": "user", "content": "Time?"}, reply.message, result]
        assert model.chat(turns, tools=tools, max_tokens=1).prompt_tokens > reply.prompt_tokens
    with package.Model(VISION_MODEL, threads=1, images=False) as blind, pytest.raises(package.InvalidRequest):
        blind.chat(asked)


def test_embeddings_are_the_servers(package, embedder, server):
    texts = ["one", "two ü"]
    served = [
        row["embedding"] for row in server.call("/v1/embeddings", model="embedder", input=texts)["data"]
    ]
    with package.Model(embedder, threads=1, context=64, device="cpu") as model:
        assert model.embed(texts) == served and model.embed([]) == model.rerank("a", []) == []
        many = model.embed(["a"] * 2048 + texts, dimensions=2)
        assert len(many) == 2050 and many[-2:] == model.embed(texts, dimensions=2)
        with pytest.raises(package.TooLong, match="index 1"):
            model.embed(["a", "z!" * 100])
        with pytest.raises(package.InvalidRequest, match="cannot generate"):
            model.chat("Hi")
        with pytest.raises(package.InvalidRequest, match="cannot rank"):
            model.rerank("a", texts)
        request = model.submit("embeddings", {"input": ["z!" * 30] * 2048})
        request.cancel()
        with pytest.raises(package.Cancelled):
            request.result()


def test_errors_have_kinds(package, model, chat_model, tmp_path):
    cases = [
        (package.NotFound, "no such file", lambda: package.Model(tmp_path / "absent.gguf")),
        (package.InvalidRequest, "did you mean threads", lambda: package.Model(chat_model, thread=1)),
        (package.InvalidRequest, "did you mean cuda", lambda: package.Model(chat_model, device="cdua")),
        (package.InvalidRequest, "'context' must be", lambda: package.Model(chat_model, context="big")),
        (package.InvalidRequest, "NUL", lambda: package.Model(f"{chat_model}\0x")),
        (package.InvalidRequest, "temperature", lambda: model.chat("Hi", temperature=9, stream=True)),
        (package.InvalidRequest, "no embeddings", lambda: model.embed(["a"])),
        (package.InvalidRequest, "endpoint", lambda: model.submit("chat", {})),
        (package.TooLong, "context", lambda: package.Model(chat_model, context=64).generate("z!" * 64)),
        (TypeError, "temprature", lambda: model.chat("Hi", temprature=0)),
        (TypeError, "list of texts", lambda: model.embed("a")),
    ]
    for kind, words, attempt in cases:
        with pytest.raises(kind, match=words):
            attempt()


def test_an_abandoned_or_cancelled_reply_gives_up_its_slot(package, model):
    """The model runs one sequence at a time, so each reply here needs the last one to have stopped."""
    for _ in model.generate("x", stream=True, **NEVER_ENDS):
        break
    with model.generate("x", stream=True, **NEVER_ENDS) as kept:
        next(kept)
    request = model.submit("completions", ENDLESS)
    threading.Timer(0.05, request.cancel).start()
    with pytest.raises(package.Cancelled):
        request.result()
    with ThreadPoolExecutor(4) as threads:
        texts = set(threads.map(lambda _: model.generate("x", **SEEDED).text, range(8)))
    assert len(texts) == 1


def test_closing_cancels_and_unloads(package, chat_model, tmp_path):
    def is_mapped():
        return str(copy) in Path("/proc/self/maps").read_text()

    copy = shutil.copy(chat_model, tmp_path)
    with package.Model(copy, threads=1) as model:
        stream = model.generate("x", stream=True, **NEVER_ENDS)
        assert next(stream) and is_mapped()
    assert not is_mapped()
    with pytest.raises(package.Cancelled):
        stream.result()
    with pytest.raises(package.Error, match="closed"):
        model.chat("Hi")


def test_the_c_calls_time_out_and_cancel(package, chat_model):
    binding = sys.modules["ingot._library"]
    library, failure, text = binding.library(), binding.Failure(), ctypes.c_char_p()
    handle = library.ingot_open_json(bytes(chat_model), b'{"threads": 1}', None)
    for endpoint, body in [(0, b"[]"), (0, b"{"), (0, None), (99, b"{}")]:
        assert not library.ingot_submit(handle, endpoint, body, failure) and failure.kind == 1
    request = library.ingot_submit(handle, 1, json.dumps(ENDLESS).encode(), None)
    assert [library.ingot_read(request, seconds, text, None) for seconds in (0, 0.01, float("nan"))] == [
        1
    ] * 3
    threading.Timer(0.05, library.ingot_cancel, [request]).start()
    assert [(library.ingot_read(request, -1, text, failure), failure.kind) for _ in range(2)] == [(3, 5)] * 2
    library.ingot_request_free(request)
    library.ingot_close(handle)

    assert not library.ingot_open_json(b"/" + b"x/" * 900, None, failure)
    assert len(failure.message) == 1022 and failure.kind in (0, 2)


def test_the_log_goes_to_logging(package, caplog, capfd):
    with caplog.at_level(logging.INFO, "ingot"):
        package.Model(VISION_MODEL, threads=1, context=2048, device="cpu").close()
    assert ("ingot", logging.INFO, "loading: 0%") in caplog.record_tuples
    assert any(level == logging.WARNING and "longer than" in line for _, level, line in caplog.record_tuples)
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_locale_with_a_decimal_comma(package, embedder, model, tmp_path, monkeypatch):
    numeric = 'LC_NUMERIC\ndecimal_point "<U002C>"\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n'
    letters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
    (tmp_path / "source").write_text(numeric)
    (tmp_path / "charmap").write_text(f"<code_set_name> ANSI_X3.4-1968\nCHARMAP\n{letters}END CHARMAP\n")
    run(
        "localedef",
        "-c",
        "-i",
        tmp_path / "source",
        "-f",
        tmp_path / "charmap",
        tmp_path / "comma",
        status=None,
    )
    monkeypatch.setenv("LOCPATH", str(tmp_path))

    def results():
        with package.Model(embedder, threads=1, context=64) as pooled:
            scored = model.submit("completions", {"prompt": "x", "temperature": 0.5, "logprobs": 1, **SEEDED})
            return pooled.embed(["a"]), scored.result()["choices"]

    plain, before = results(), locale.setlocale(locale.LC_NUMERIC)
    locale.setlocale(locale.LC_NUMERIC, "comma")
    try:
        assert results() == plain and locale.localeconv()["decimal_point"] == ","
    finally:
        locale.setlocale(locale.LC_NUMERIC, before)


def test_a_handler_of_the_log_may_drop_a_model_while_another_thread_forks(site):
    text = """if True:
        import ingot, logging, os, queue, signal, sys, threading
        from ingot._library import Handle
        releasers, forked = queue.Queue(), threading.Event()
        garbage = [Handle(1, lambda _: releasers.put(threading.current_thread()))]
        class Slow(logging.Handler):
            def handle(self, record):
                garbage.clear()
                forked.wait()
        logging.getLogger("ingot").addHandler(Slow())
        logging.getLogger("ingot").setLevel(logging.INFO)
        load = lambda: ingot.Model(sys.argv[1], threads=1, context=2048, device="cpu")
        threading.Thread(target=load).start()
        releaser = releasers.get()
        releaser.join(10)  # the thread that logs can't end yet
        print(releaser.is_alive(), flush=True)
        child = os.fork()
        forked.set()
        if not child:
            signal.alarm(60)
            os._exit(load().context != 2048)
        print(os.waitpid(child, 0)[1])
    """
    assert script(site, text, VISION_MODEL, timeout=120).stdout.split() == ["False", "0"]


def test_ctrl_c_fork_and_exit_in_mid_reply(site, chat_model):
    text = """if True:
        import ingot, os, signal, sys, threading
        model = ingot.Model(sys.argv[1], threads=1, parallel=1)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            model.submit("completions", {"prompt": "x", "max_tokens": -1, "ignore_eos": True}).result()
        except KeyboardInterrupt:
            print(model.generate("x", max_tokens=1).completion_tokens, flush=True)
        if not os.fork():
            try:
                model.generate("x")
            except ingot.Error as refusal:
                model.close()
                sys.exit(str(refusal))
        os.wait()
        stream = model.generate("x", stream=True, extra={"ignore_eos": True})
        threading.Thread(target=stream.result, daemon=True).start()
    """
    result = script(site, text, chat_model, timeout=120)
    assert result.stdout == "1\n" and "do not survive fork" in result.stderr


def test_convert_and_evaluate_are_the_commands(package, chat_folder, chat_model, tmp_path):
    made = package.convert(chat_folder, tmp_path / "-a b.gguf", quant="q8_0", threads=1, pure=False)
    assert made.path.read_bytes() == chat_model.read_bytes() and made.bytes == chat_model.stat().st_size
    corpus = [write_prose(tmp_path / "text.txt")]
    teacher = package.make_teacher(
        chat_folder, tmp_path / "t", corpus=corpus, tokens=64, length=32, threads=1
    )
    printed = json.loads(ingot("eval", made.path, "--teacher", teacher, "--json", "-t", 1).stdout)
    assert package.evaluate(made.path, teacher, threads=1).kl_mean == printed["quality"]["kl_mean"] > 0
    with pytest.raises(package.InvalidRequest, match="did you mean q4_k_m"):
        package.convert(chat_folder, tmp_path, quant="q4_km")
    for several in ({"quant": "q4_0,q8_0"}, {"quant": ["q4_0", "q8_0"]}, {"ladder": True}):
        with pytest.raises(package.InvalidRequest, match="one GGUF"):
            package.convert(chat_folder, tmp_path, **several)
    with pytest.raises(package.Error, match="absent"):
        package.evaluate(made.path, tmp_path / "absent")


def test_the_command_is_the_program(site):
    env = {"PYTHONPATH": site}
    assert run(sys.executable, "-m", "ingot", "--version", env=env).stdout == ingot("--version").stdout
    assert "did you mean pull" in run(sys.executable, "-m", "ingot", "plul", env=env, status=2).stderr


def test_the_systems_certificates_come_before_certifis(package, monkeypatch, tmp_path):
    import certifi

    files = sys.modules["ingot._files"]
    (tmp_path / "own.pem").touch()
    for name, expected in [("own.pem", str(tmp_path / "own.pem")), ("absent.pem", certifi.where())]:
        monkeypatch.delenv("INGOT_CA_FILE")
        monkeypatch.setattr(files, "SYSTEM_STORES", [str(tmp_path / name)])
        files.name_certificates()
        assert os.environ["INGOT_CA_FILE"] == expected
