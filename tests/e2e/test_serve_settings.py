"""A server's settings: its file, its folder of models, defaults for requests, sleeping and TLS."""

import http.client
import os
import re
import shutil
import ssl
import unicodedata

import pytest
from serving import CHAT, ENDLESS, HELLO, PATIENCE, Reply, Server, answers, wait_until
from support import ROOT, ingot, run

REQUEST = {"prompt": "Hello", "seed": 1, "ignore_eos": True, "logprobs": 1}
SMALL = ["-c", 256, "--pool-tokens", 256]
THINKER = (
    "{{ messages[-1].content }}{{ word }}{{ other }}"
    "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
)


def listed(server):
    return {model["id"]: model for model in server.get("/v1/models").json["data"]}


def write(folder, text, encoding="utf-8"):
    (folder / "serve.ini").write_bytes(text.encode(encoding))
    return folder / "serve.ini"


def test_a_flag_overrides_a_section_and_that_overrides_the_shared_one(chat_model, tmp_path):
    text = f"""version = 1
api-key = secret
[*]
c = 128
top-k = 1
n = 3
no-prefix-cache = true
flash-attn = on
[plain]
model = {chat_model}
[tuned]
m = {chat_model}
alias = second, third
ctx-size = 256
top-k = 50
temp = 1.7
n-predict = 9
no-prefix-cache = false
load-on-startup = true
"""
    key = {"Authorization": "Bearer secret"}
    with Server("--config", write(tmp_path, text), "--top-k", 5) as server:
        assert server.get("/v1/models").refusal(401)
        models = server.get("/v1/models", key).json["data"]
        assert [(m["id"], m["aliases"], m["max_model_len"], m["loaded"]) for m in models] == [
            ("plain", [], 128, True),
            ("tuned", ["second", "third"], 256, True),
        ]

        def ask(model, **fields):
            return server.post("/v1/completions", {**REQUEST, "model": model, **fields}, key).json

        spelled_out = ask("plain", temperature=1.7, top_k=5, max_tokens=9)
        assert ask("third")["model"] == "tuned" and answers(ask("third")) == answers(spelled_out)
        assert answers(ask("tuned", temperature=1, max_tokens=3)) == answers(ask("plain"))
        assert answers(ask("tuned", top_k=50)) != answers(spelled_out)
        twice = {name: [ask(name, prompt=[50] * 100) for _ in "12"][1] for name in ("plain", "tuned")}
        cached = {name: r["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for name, r in twice.items()}
        assert cached == {"plain": False, "tuned": True}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_type_and_save_it(chat_model, tmp_path, encoding):
    name, long_name = "é" + "n" * 80, "a b;#" + "m" * 220 + ".gguf"
    (tmp_path / long_name).symlink_to(chat_model)
    lines = [
        "# mine",
        f"[ {unicodedata.normalize('NFD', name)} ] ; the first",
        f'  Model: "~/{long_name}"\t# long',
        "",
        "\tLLAMA_ARG_CTX_SIZE=192 ",
        "--pool-tokens =\xa0192\ralias =",
    ]
    with Server(
        "--config", write(tmp_path, "\r\n".join(lines), encoding), env={"HOME": str(tmp_path)}
    ) as server:
        assert listed(server)[name]["max_model_len"] == 192


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("tmep = 0.5", "did you mean --temp?"),
        ("modle = b.gguf", "did you mean model?"),
        ("temp = 0,5", "'0,5' is not a number"),
        ("temp =", "temp has no value"),
        ("temp 0.5", "expected KEY = VALUE"),
        ("= 0.5", "expected KEY = VALUE"),
        ("device = gpuu", "is not one of"),
        ("quant = q4_km", "q4_k_m"),
        ("exact = maybe", "true or false"),
        ("port = 1", "move it to [*]"),
        ("model = b.gguf", "on line 3 already"),
        ("chat-template-kwargs = {think: 1}", "--chat-template-kwargs"),
        ('chat-template-kwargs = {"a": "b ; c"}', "starts a comment"),
        ("chat-template-file = nowhere.jinja", "does not exist"),
        ('alias = "one", "two"', "without quotes"),
        ("alias = [one, two]", "without quotes"),
        ("[*]\napi-key = 'a #long key'", "does not end with it"),
        ("[chat]", "on line 2 already"),
        ("[other", "like [NAME]"),
        ("[chatt]", "did you mean [chat]?"),
        ("[*]\nalias = b", "under a model's heading"),
        ("[*]\nconfig = other.ini", "can't name another"),
        ("[other]\nmodel = ./missing.gguf", "missing.gguf"),
    ],
)
def test_a_typo_is_refused_with_its_line(chat_model, tmp_path, lines, words):
    path = write(tmp_path, f"; comment\n[chat]\nmodel = {chat_model}\n\n{lines}\n; more\n")
    result = ingot("serve", "--config", path, "--port", 0, status=None, timeout=PATIENCE)
    assert result.returncode == (1 if "missing" in lines else 2)
    assert f"{path}:{5 + lines.count(chr(10))}: " in result.stderr and words in result.stderr


def test_the_home_folder_is_known_in_a_heading_and_an_adapter(chat_model, tmp_path):
    (tmp_path / "m.gguf").symlink_to(chat_model)
    path, home = write(tmp_path, "[~/m.gguf]\nc = 128\n"), {"HOME": str(tmp_path)}
    with Server("--config", path, env=home) as server:
        assert list(listed(server)) == ["~/m.gguf"]
    write(tmp_path, "[~/m.gguf]\nlora = sql=~/absent\n")
    assert f"{tmp_path}/absent" in ingot("serve", "--config", path, "--port", 0, status=1, env=home).stderr


def test_two_models_cannot_share_an_alias(chat_model, tmp_path):
    path = write(tmp_path, f"[a]\nmodel = {chat_model}\n[b]\nmodel = {chat_model}\nalias = a\n")
    assert "two models are named 'a'" in ingot("serve", "--config", path, "--port", 0, status=2).stderr


def test_a_folder_of_models(chat_folder, chat_model, tmp_path):
    folder = tmp_path / "models"
    for name in ("nested", "parts", "empty"):
        (folder / name).mkdir(parents=True)
    assert "holds no GGUF" in ingot("serve", "--models-dir", folder, status=1).stderr
    for name in ("one.gguf", "nested/any-Q8_0.gguf", "nested/mmproj-other-F16.gguf", "._one.gguf"):
        (folder / name).symlink_to(chat_model)
    shutil.copytree(chat_folder, folder / "source")
    ingot("convert", chat_folder, "-q", "q8_0", "--split-max-size", "150k", "-o", folder / "parts/big.gguf")
    assert len(list((folder / "parts").iterdir())) > 1
    (folder / "cut.gguf").write_bytes(chat_model.read_bytes()[:20000])
    (folder / "notes.txt").write_text("not a model")
    settings = write(tmp_path, f"models-dir = {folder}\nc = 256\n[one]\nc = 128\n")
    with Server("--config", settings) as server:
        contexts = {name: model["max_model_len"] for name, model in listed(server).items()}
        assert contexts == {"one": 128, "nested": 256, "parts": 256, "source": 256}
        assert server.log.count("not served: ") == 1 and "cut.gguf" in server.log
        assert len({server.complete(**REQUEST, model=name)["choices"][0]["text"] for name in contexts}) == 1


def test_defaults_for_thinking_give_way_to_a_request(chat_model, tmp_path):
    (tmp_path / "t.jinja").write_text(THINKER)
    text = f"""chat-template-file = {tmp_path / "t.jinja"}
n = 30
[brief]
model = {chat_model}
reasoning-budget = 2
chat-template-kwargs = {{"word": " a b c"}}
[silent]
model = {chat_model}
chat-template-kwargs = {{"enable_thinking": false}}
[off]
model = {chat_model}
reasoning = off
"""
    with Server("--config", write(tmp_path, text), *SMALL) as server:

        def usage(model, **fields):
            counts = server.chat(model=model, seed=1, ignore_eos=True, **fields)["usage"]
            return counts["prompt_tokens"], counts["completion_tokens_details"]["reasoning_tokens"]

        def size(more):
            return server.call("/tokenize", model="off", content=HELLO[0]["content"] + more)["count"]

        prompt, thought = usage("brief")
        assert prompt == size(" a b c<think>") and 2 <= thought < 15
        assert usage("brief", thinking_budget=-1)[1] == usage("brief", reasoning_effort="high")[1] == 30
        assert usage("brief", chat_template_kwargs={"other": " d"})[0] == size(" a b c d<think>")
        assert usage("brief", chat_template_kwargs={"word": ""})[0] == size("<think>")
        for name in ("silent", "off"):
            assert usage(name) == (size("<think></think>"), 0)
            assert usage(name, reasoning_effort="high") == (size("<think>"), 30)


def test_an_idle_model_sleeps_and_a_busy_one_does_not(chat_model):
    with Server(chat_model, "--sleep-idle-seconds", 0.3) as server:
        first = answers(server.complete(**REQUEST))
        server.wait_for("model_loaded", 0)
        assert server.get("/health").status == server.get("/readyz").status == 200
        assert answers(server.complete(**REQUEST)) == first
        with server.begin("/v1/completions", ENDLESS):
            server.wait_for("sequences_running", 1)
            loads = server.metric("model_loads_total")
            wait_until(lambda: server.metric("busy_seconds_total") > 0.6, "the model's time to be up")
            assert (server.metric("model_loaded"), server.metric("model_loads_total")) == (1, loads)
        server.wait_for("model_loaded", 0)


def make_certificate(folder, name):
    key, certificate = folder / f"{name}.key", folder / f"{name}.crt"
    kind = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    run("openssl", "req", *kind.split(), *names, "-keyout", key, "-out", certificate)
    return certificate, key


def test_tls(chat_model, tmp_path):
    certificate, key = make_certificate(tmp_path, "own")
    trusting = ssl.create_default_context(cafile=certificate)
    flags = ["--ssl-cert-file", certificate, "--ssl-key-file", key, "--max-body", "10k", "--idle-timeout", 1]
    with Server(chat_model, *flags) as server:
        assert server.url.startswith("https://")
        connect_plainly = server.connect
        server.connect = lambda: trusting.wrap_socket(connect_plainly(), server_hostname=server.host)
        with connect_plainly() as silent, connect_plainly() as plain:
            assert server.chat(max_tokens=50, ignore_eos=True, stream=True)[-1]["choices"][0]["finish_reason"]
            assert server.post(CHAT, b" " * 20000).refusal(413)
            with server.begin("/v1/completions", ENDLESS):
                server.wait_for("sequences_running", 1)
            server.wait_until_idle()
            plain.sendall(server.encode("GET", "/health"))
            with pytest.raises((http.client.HTTPException, ConnectionError)):
                Reply.read(plain)
            assert silent.recv(1) == b""


def test_a_bad_certificate_or_key_is_named(chat_model, tmp_path):
    certificate, key = make_certificate(tmp_path, "own")
    other_key, locked = make_certificate(tmp_path, "other")[1], tmp_path / "locked.key"
    run("openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked)
    assert "needs both" in ingot("serve", chat_model, "--ssl-key-file", key, status=2).stderr
    for pair, words in [
        ((key, key), f"{key}: holds no PEM certificate"),
        ((certificate, locked), f"{locked}: holds no PEM private key"),
        ((certificate, other_key), f"{other_key}: is not the key"),
    ]:
        flags = ["--ssl-cert-file", pair[0], "--ssl-key-file", pair[1], "--port", 0]
        assert words in ingot("serve", chat_model, *flags, status=1, timeout=PATIENCE).stderr


@pytest.mark.skipif(not os.environ.get("INGOT_TRAINED"), reason="opt-in: INGOT_TRAINED is not set")
def test_the_example_serves_chat_embeddings_and_reranking():
    with Server("--config", ROOT / "examples/serve.ini") as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.chat(question, model="gpt-4o-mini", seed=1)
        assert reply["model"] == "chat" and "Paris" in reply["choices"][0]["message"]["content"]
        assert len(server.call("/v1/embeddings", input="a cat")["data"][0]["embedding"]) == 384
        documents = ["Cats sleep a lot.", "Paris is the capital of France."]
        ranking = server.call("/v1/rerank", query=question[0]["content"], documents=documents)
        assert [result["index"] for result in ranking["results"]] == [1, 0]


def test_the_example_works_with_other_models(chat_model, tmp_path):
    text = re.sub(r"(?m)^model = .*", f"model = {chat_model}", (ROOT / "examples/serve.ini").read_text())
    with Server("--config", write(tmp_path, text)) as server:
        assert list(listed(server)) == ["chat", "embed", "rerank"]
