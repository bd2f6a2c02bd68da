"""Granite and SmolLM3 with their published weights, against transformers. They download 10 GB."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import serving
import tiny
from convert_support import convert
from serving import Server
from support import hub_folder
from test_families import PROSE, token_ids
from trained_reference import EPOCH, reference

pytestmark = pytest.mark.skipif(os.environ.get("INGOT_TRAINED") != "1", reason="opt-in: set INGOT_TRAINED=1")

GRANITE4 = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
MOST_TOKENS = 48


def function(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    function("get_weather", "Gives the current weather in a city.", city="string"),
    function("set_timer", "Starts a timer.", minutes="integer"),
    function("switch_light", "Turns a room's light on or off.", room="string", on="boolean"),
    function("search", "Searches the web.", query="string"),
]
QUESTIONS = [
    "What is the weather in Lima?",
    "Is it raining in São Paulo right now?",
    "Do I need a coat in Oslo today?",
    "Wie ist das Wetter in München?",
    "How hot is it in New York?",
    "Weather in Paris and in Rome, please.",
    "Set a timer for 12 minutes.",
    "Start a timer for half an hour.",
    "I need a two hour timer.",
    "Time my eggs: seven minutes.",
    "Turn on the kitchen light.",
    "Switch off the light in the bedroom.",
    "The garage is too dark. Light it.",
    "Turn the living room light off.",
    "Search the web for bronze casting.",
    'Look up "tin ingot" online.',
    "Find today's price of copper.",
    "Search for C11 atomics tutorials.",
    "Say hello in one word.",
    "Thanks, that is all.",
]


def reference_for(repo):
    calling = () if repo == GRANITE_MOE else (QUESTIONS, TOOLS, MOST_TOKENS)
    return reference(hub_folder(repo), PROSE, *calling)


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory):
    """A bf16 GGUF, which holds the checkpoint's weights exactly, and what transformers gives."""
    expected = reference_for(request.param)
    gguf = convert(hub_folder(request.param), tmp_path_factory.mktemp("trained") / "model.gguf", "bf16")
    yield gguf, expected
    gguf.unlink()


@pytest.fixture
def server(trained, monkeypatch):
    monkeypatch.setattr(serving, "PATIENCE", 1800)
    flags = "-c", 1024, "--pool-tokens", 4096, "--kv-type", "f32"
    with Server(trained[0], *flags, env={"SOURCE_DATE_EPOCH": str(EPOCH)}) as running:
        yield running


@pytest.mark.parametrize("trained", [GRANITE4, GRANITE_MOE, SMOLLM3], indirect=True)
def test_tokens_and_log_probabilities_match(trained, tmp_path):
    gguf, expected = trained
    tokens = token_ids(gguf, PROSE)
    assert tokens == expected["tokens"].tolist()
    ours = tiny.log_softmax(tiny.our_logits(gguf, tokens, tmp_path, threads=2, timeout=1800))
    worst = np.abs(ours - tiny.log_softmax(expected["logits"])).max()
    print(f"largest difference of a log probability: {worst:.1e}")
    assert worst < 5e-3


def calls_in(reply):
    return [json.loads(call) for call in re.findall(r"<tool_call>(.*?)</tool_call>", reply, re.S)]


@pytest.mark.parametrize("trained", [GRANITE4, SMOLLM3], indirect=True)
def test_the_calls_are_those_of_transformers(trained, server):
    def ask(question):
        options = {"tool_choice": "auto", "chat_template_kwargs": {"enable_thinking": False}}
        messages = [{"role": "user", "content": question}]
        return server.chat(messages, tools=TOOLS, temperature=0, max_tokens=MOST_TOKENS, **options)

    expected = trained[1]
    replies = [ask(QUESTIONS[0])]  # the others then find the tools in the prefix cache
    with ThreadPoolExecutor(len(QUESTIONS)) as clients:
        replies += clients.map(ask, QUESTIONS[1:])
    assert [reply["usage"]["prompt_tokens"] for reply in replies] == expected["prompt_tokens"].tolist()
    called = invented = 0
    offered = {tool["function"]["name"] for tool in TOOLS}
    for reply, theirs in zip(replies, expected["replies"].tolist(), strict=True):
        message = reply["choices"][0]["message"]
        functions = [call["function"] for call in message.get("tool_calls") or []]
        calls = [{"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions]
        # The grammar rules out a tool that was not offered, so there the replies must differ.
        if any(call["name"] not in offered for call in calls_in(theirs)):
            print(f"transformers: {theirs!r}, ours: {message}")
            assert {call["name"] for call in calls} <= offered
            invented += 1
            continue
        assert calls == calls_in(theirs)
        assert (message["content"] or "").strip() == theirs.split("<tool_call>")[0].strip()
        called += bool(calls)
    print(
        f"{called} of {len(replies)} replies have the same calls; transformers invents a tool in {invented}"
    )
    assert called >= 12 and invented <= 1


@pytest.mark.parametrize("trained", [SMOLLM3], indirect=True)
def test_thinking_goes_to_reasoning_content(server):
    messages = [
        {"role": "system", "content": "Think briefly."},
        {"role": "user", "content": "What is 6 * 7?"},
    ]
    reply = server.chat(messages, temperature=0, max_tokens=400)
    message = reply["choices"][0]["message"]
    print(message, reply["usage"])
    assert "42" in message["reasoning_content"] and "42" in message["content"]
    assert "think>" not in message["reasoning_content"] + message["content"]
