"""Ollama's API, through its official client."""

import base64
import datetime
import json
import os
import shutil

import numpy as np
import pytest
from agents import closed
from pictures import encoded, picture
from scripted import call, scripted_model
from serving import CHAT, HELLO, VISION_MODEL, Server, wait_until
from support import hub_folder
from test_embeddings import MINILM, write_modules

ollama = pytest.importorskip("ollama")

SEEDED = {"seed": 1, "num_predict": 20}
SCRIPT = {
    "Hello": "<think>\nA greeting.\n</think>\n\nGood day.",
    "Paris and Rome": call("weather", city="Paris") + "\n" + call("time", city="Rome"),
    "snowing": "Take a coat.",
}


def weather(city: str) -> str:
    """The weather in a city.

    Args:
      city: its name
    """
    return f"It is snowing in {city}."


def time(city: str) -> str:
    """The time in a city."""
    return f"It is noon in {city}."


def connect(server, **options):
    return ollama.Client(server.url, trust_env=False, **options)


@pytest.fixture(scope="module")
def server(chat_folder, chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    scripted = scripted_model(folder / "scripted", "generic", SCRIPT)
    with (scripted / "chat_template.jinja").open("a") as template:
        template.write("{% if enable_thinking is false %}<think></think>{% endif %}")
    embedder = shutil.copytree(chat_folder, folder / "embedder")
    write_modules(embedder, {"pooling_mode_mean_tokens": True})
    sections = [
        f"[chat]\nmodel = {chat_model}\nc = 512\nalias = llama3.2:1b",
        f"[scripted]\nmodel = {scripted}\nc = 2048",
        f"[embedder]\nmodel = {embedder}\nc = 256",
        f"[vision]\nmodel = {VISION_MODEL}\nimage-max-tokens = 16",
    ]
    (folder / "serve.ini").write_text("\n".join(sections))
    with Server("--config", folder / "serve.ini") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return connect(server)


def chat(client, model, messages=HELLO, **request):
    """Also checks that a stream adds up to the same."""
    whole = client.chat(model, messages, **request)
    *parts, last = client.chat(model, messages, stream=True, **request)
    assert not any(part.done for part in parts) and last.done and whole.done
    for key in ("content", "thinking"):
        assert "".join(part.message[key] or "" for part in parts if key in part.message) == (
            whole.message.get(key) or ""
        )
    assert [call for part in parts for call in part.message.tool_calls or []] == list(
        whole.message.tool_calls or []
    )
    assert [entry for part in parts for entry in part.logprobs or []] == list(whole.logprobs or [])
    assert (last.done_reason, last.eval_count) == (whole.done_reason, whole.eval_count)
    return whole


def refusal(status, ask, *args, **request):
    with pytest.raises(ollama.ResponseError) as caught:
        ask(*args, **request)
    assert caught.value.status_code == status
    return caught.value.error


def test_a_chat_equals_that_of_openais_api(server, client):
    sampling = {"seed": 3, "temperature": 1.3, "top_k": 30, "repeat_penalty": 1.5, "repeat_last_n": 4}
    options = {**sampling, "num_predict": 20, "num_ctx": 2, "num_gpu": 99}
    ours = chat(client, "llama3.2:1b", options=options, logprobs=True, top_logprobs=2)
    theirs = server.chat(model="chat", max_tokens=20, logprobs=True, top_logprobs=2, **sampling)
    (choice,) = theirs["choices"]
    assert (ours.model, ours.message.content, ours.done_reason) == (
        "chat",
        choice["message"]["content"],
        "length",
    )
    assert [entry.logprob for entry in ours.logprobs] == [e["logprob"] for e in choice["logprobs"]["content"]]
    assert (ours.prompt_eval_count, ours.eval_count) == (theirs["usage"]["prompt_tokens"], 20)
    stages = (ours.load_duration, ours.prompt_eval_duration, ours.eval_duration)
    assert min(stages) > 0 and sum(stages) == pytest.approx(ours.total_duration, abs=10)
    generated = client.generate("chat:latest", HELLO[0]["content"], options=options)
    assert generated.response == ours.message.content


def test_generate_takes_a_raw_prompt_a_system_prompt_and_a_stop(server, client):
    raw = server.complete("Once", model="chat", seed=1, max_tokens=20)["choices"][0]["text"]
    assert client.generate("chat", "Once", raw=True, options=SEEDED).response == raw
    assert (
        "".join(p.response for p in client.generate("chat", "Once", raw=True, options=SEEDED, stream=True))
        == raw
    )
    letter = next(c for c in raw[3:] if c.isascii())
    cut = client.generate("chat", "Once", raw=True, options={**SEEDED, "stop": [letter]})
    assert (cut.response, cut.done_reason) == (raw[: raw.index(letter)], "stop")
    told = client.chat("chat", [{"role": "system", "content": "Be brief"}, *HELLO], options=SEEDED)
    assert (
        client.generate("chat", "Hello there", system="Be brief", options=SEEDED).response
        == told.message.content
    )


def test_a_stream_is_the_default_and_has_an_object_a_line(server):
    reply = server.post("/api/chat", {"model": "chat", "messages": HELLO, "options": SEEDED})
    assert reply.headers["Content-Type"] == "application/x-ndjson" and reply.data.endswith(b"\n")
    assert [json.loads(line)["done"] for line in reply.data.splitlines()][-2:] == [False, True]


def test_a_tool_loop(client):
    history = [{"role": "user", "content": "Tell me about Paris and Rome."}]
    asked = chat(client, "scripted", history, tools=[weather, time]).message
    calls = [(call.function.name, call.function.arguments) for call in asked.tool_calls]
    assert calls == [("weather", {"city": "Paris"}), ("time", {"city": "Rome"})]
    results = [
        {"role": "tool", "tool_name": name, "content": globals()[name](**given)} for name, given in calls
    ]
    assert (
        chat(client, "scripted", [*history, asked, *results], tools=[weather, time]).message.content
        == "Take a coat."
    )


def test_results_find_their_calls_by_name_or_in_order(server):
    def first_scores(path, calls, results, **more):
        messages = [
            *HELLO,
            {"role": "assistant", "tool_calls": calls},
            *({"role": "tool", **r} for r in results),
        ]
        reply = server.call(path, model="chat", messages=messages, logprobs=True, top_logprobs=3, **more)
        scores = reply["choices"][0]["logprobs"]["content"] if path == CHAT else reply["logprobs"]
        return scores[0]["top_logprobs"]

    calls = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    numbered = [{**call, "id": call["function"]["name"]} for call in calls]
    by_id = [{"tool_call_id": "b", "content": "2"}, {"tool_call_id": "a", "content": "1"}]
    expected = first_scores(CHAT, numbered, by_id, max_tokens=1, seed=1)
    for given, results, same in [
        (numbered, by_id, True),
        (calls, [{"tool_name": "b", "content": "2"}, {"tool_name": "a", "content": "1"}], True),
        (calls, [{"content": "1"}, {"content": "2"}], True),
        (calls, [{"content": "2"}, {"content": "1"}], False),
    ]:
        assert (first_scores("/api/chat", given, results, options=SEEDED, stream=False) == expected) == same


def test_thinking(client):
    for think in (None, True, "high"):
        message = chat(client, "scripted", think=think).message
        assert (message.thinking, message.content) == ("A greeting.", "Good day.")
    assert client.generate("scripted", "Hello", think=True).thinking == "A greeting."
    on, off = (client.chat("scripted", HELLO, think=think, options=SEEDED) for think in (True, False))
    assert off.prompt_eval_count > on.prompt_eval_count and not off.message.thinking


def test_format(client):
    schema = closed(size={"enum": ["small", "large"]})
    reply = chat(client, "chat", format=schema, options={"seed": 1})
    assert json.loads(reply.message.content)["size"] in ("small", "large") and reply.done_reason == "stop"
    assert client.generate("chat", "x", format="json", options=SEEDED).response.startswith("{")


def test_images(server, client):
    file = encoded(picture(40, 30))
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    theirs = server.chat([{"role": "user", "content": parts}], model="vision", seed=1, max_tokens=20)
    expected = (theirs["choices"][0]["message"]["content"], theirs["usage"]["prompt_tokens"])
    message = {"role": "user", "content": "What?", "images": [file]}
    ours = chat(client, "vision", [message], options=SEEDED)
    assert (ours.message.content, ours.prompt_eval_count) == expected
    assert client.generate("vision", "What?", images=[file], options=SEEDED).response == expected[0]
    assert "has an image, but" in refusal(400, client.chat, "chat", [message])


def test_embeddings(server, client):
    texts = ["a cat", "two dogs"]
    theirs = server.call("/v1/embeddings", input=texts)
    vectors = np.array([item["embedding"] for item in theirs["data"]])
    ours = client.embed("embedder", texts)
    assert ours.prompt_eval_count == theirs["usage"]["prompt_tokens"]
    np.testing.assert_allclose(
        ours.embeddings, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), atol=1e-6
    )
    for size in (1, 2, 3):
        (short,) = client.embed("embedder", texts[0], dimensions=size).embeddings
        np.testing.assert_allclose(short, vectors[0, :size] / np.linalg.norm(vectors[0, :size]), atol=1e-6)
    assert client.embeddings("embedder", texts[1]).embedding == list(vectors[1])
    assert client.embed("embedder", []).embeddings == []
    assert "the context holds" in refusal(400, client.embed, "embedder", "a " * 5000)


def test_models_are_described_without_loading_them(server, client, chat_model):
    client.generate("vision", keep_alive=0)
    listed = {model.model: model for model in client.list().models}
    assert list(listed) == ["chat", "llama3.2:1b", "scripted", "embedder", "vision"]
    assert len({m.digest for m in listed.values()}) == 4
    assert listed["llama3.2:1b"].digest == listed["chat"].digest
    assert listed["chat"].size == chat_model.stat().st_size
    assert listed["chat"].modified_at.timestamp() == int(chat_model.stat().st_mtime)
    shown = client.show("chat")
    assert (shown.details.family, shown.details.quantization_level) == ("llama", "Q8_0")
    assert shown.modelinfo["llama.context_length"] == 512 and "<|eot_id|>" in shown.template
    assert shown.capabilities == ["completion", "tools"] and client.show("embedder").capabilities == [
        "embedding"
    ]
    assert (
        "thinking" in client.show("scripted").capabilities and "vision" in client.show("vision").capabilities
    )
    assert "vision" not in [model.model for model in client.ps().models]
    assert server.get("/api/version").json["version"].count(".") == 2


def test_keep_alive(server, client):
    def seconds_left():
        found = [model.expires_at for model in client.ps().models if model.model == "chat"]
        return (found[0] - datetime.datetime.now(datetime.UTC)).total_seconds() if found else None

    for given, seconds in [("1h30m", 5400), (600, 600), ("2.5m", 150), ("-1m", 3.15e9), (None, 3.15e9)]:
        assert client.chat("chat", keep_alive=given).done_reason == "load"
        assert seconds_left() == pytest.approx(seconds, abs=30)
    assert client.generate("chat", keep_alive="0s").done_reason == "unload" and seconds_left() is None
    assert client.generate("chat", "x", keep_alive=0, options=SEEDED).eval_count
    wait_until(lambda: seconds_left() is None, "the model to be unloaded")
    for bad in ("soon", "5 m", "nan", "-", "1e3s"):
        assert "'keep_alive'" in refusal(400, client.chat, "chat", keep_alive=bad)


def test_refusals_have_ollamas_shape(server, client):
    assert "there is no model" in refusal(404, client.chat, "org/repo", HELLO)
    assert "never starts a download" in refusal(404, client.pull, "org/repo")
    assert client.pull("chat").status == "success" == list(client.pull("chat:latest", stream=True))[-1].status
    assert "fixed when it starts" in refusal(404, client.copy, "chat", "other")
    assert "prompt is too long" in refusal(400, client.generate, "chat", "1 " * 600)
    for field, request in [
        ("mirostat", {"options": {"mirostat": 2}}),
        ("context", {"context": [1, 2]}),
        ("template", {"template": "{{ .System }}"}),
        ("suffix", {"suffix": "x"}),
        ("think", {"think": "much"}),
        ("system", {"system": "x", "raw": True}),
    ]:
        assert f"'{field}'" in refusal(400, client.generate, "chat", "x", **request)
    wrong = server.post("/api/chat", {"messages": [{"role": "user", "content": "x", "images": [1]}]})
    assert wrong.json == {"error": "'messages[0].images' must hold base64 strings"}


def test_the_key_is_needed(chat_model):
    with Server(chat_model, "-c", 256, "--api-key", "sesame") as server:
        assert "API key" in refusal(401, connect(server).list)
        assert connect(server, headers={"Authorization": "Bearer sesame"}).list().models


@pytest.mark.skipif(not os.environ.get("INGOT_TRAINED"), reason="opt-in: INGOT_TRAINED is not set")
def test_trained_models_chat_call_a_tool_and_embed():
    folders = [hub_folder("ibm-granite/granite-4.0-350m"), hub_folder(MINILM)]
    with Server(*folders, "-a", "granite", "-a", "minilm", "-c", 1024) as server:
        client, greedy = connect(server), {"temperature": 0, "num_predict": 60}
        history = [{"role": "user", "content": "What is the weather in Paris?"}]
        asked = chat(client, "granite", history, tools=[weather], options=greedy).message
        assert [(c.function.name, c.function.arguments) for c in asked.tool_calls] == [
            ("weather", {"city": "Paris"})
        ]
        history += [asked, {"role": "tool", "tool_name": "weather", "content": weather("Paris")}]
        assert "snow" in chat(client, "granite", history, tools=[weather], options=greedy).message.content
        cat, kitten, tax = np.array(client.embed("minilm", ["a cat", "a kitten", "tax law"]).embeddings)
        assert cat @ kitten > cat @ tax + 0.3
