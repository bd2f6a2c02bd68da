"""The model sees what happened, whichever API told it and whatever its template can take."""

import base64
import json
import random
import re

import pytest
from agents import MESSAGES, RESPONSES, chat_tool, closed, named_events
from serving import CHAT, HELLO, Server
from support import outside_data, tool

KEY = closed(key={"type": "string", "description": "It."})
TOOLS = [chat_tool("look", KEY, description="Looks.")]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ids, text=""):
    calls = [
        {"id": i, "type": "function", "function": {"name": "look", "arguments": json.dumps({"key": i})}}
        for i in ids
    ]
    return say("assistant", text, tool_calls=calls)


def result(call_id, content, **more):
    return say("tool", content, tool_call_id=call_id, **more)


@pytest.fixture(scope="module")
def render(chat_folder):
    def prompt(name, messages, tools=TOOLS):
        request = {"messages": messages, "tools": tools}
        template = outside_data("templates", f"{name}.jinja")
        return json.loads(tool("parse_reply", chat_folder, template, input=json.dumps(request)).stdout)

    return prompt


def random_history(rng):
    """Messages in any order that the APIs allow, and the same with each turn's results shuffled."""
    numbers = iter(range(100, 999))
    plain, shuffled = [], []
    for _ in range(rng.randint(1, 7)):
        role = rng.choice(["system", "user", "user", "assistant", "calls", "calls"])
        if role != "calls":
            turn = mixed = [say(role, f"said{next(numbers)}")]
        else:
            ids = [f"asked{next(numbers)}" for _ in range(rng.randint(1, 3))]
            asking = calling(*ids, text=rng.choice(["", f"before{next(numbers)}"]))
            results = [result(i, i.replace("asked", "found")) for i in ids if rng.random() < 0.9]
            turn, mixed = [asking, *results], [asking, *rng.sample(results, len(results))]
        plain, shuffled = plain + turn, shuffled + mixed
    return plain, shuffled


def test_every_template_shows_every_history(render):
    rng = random.Random(1)
    for name in sorted(path.stem for path in outside_data("templates").glob("*.jinja")):
        generic = render(name, HELLO)["generic"]
        for tools in [TOOLS] * 5 + [None] * ("tool_use" not in name):
            messages, shuffled = random_history(rng)
            rendered = render(name, messages, tools)
            prompt, case = rendered["prompt"], (name, messages, rendered["prompt"])
            assert rendered["generic"] == generic and render(name, shuffled, tools) == rendered, case
            text = json.dumps(messages)
            for kind in ("said", "found"):
                assert re.findall(rf"{kind}\d+", prompt) == re.findall(rf"{kind}\d+", text), case
            # The nth result is that of the nth call, which is how most templates pair them.
            asked = [*dict.fromkeys(re.findall(r"asked(\d+)", text))]
            assert [*dict.fromkeys(re.findall(r"asked(\d+)", prompt))] == asked, case
            answers = [n if f"found{n}" in text else "" for n in asked]
            assert re.findall(r"found(\d+)|has no result", prompt) == answers, case
            if "gpt-oss" not in name:  # it takes such text for reasoning, which it drops after an answer
                for word, first in re.findall(r'"(before\d+)", "tool_calls": \[\{"id": "(\w+)"', text):
                    assert 0 <= prompt.find(word) < prompt.find(first), case


def test_gemma_4_sees_its_text_before_its_call_and_stays_in_its_turn(render):
    messages = [
        *HELLO,
        calling("a", text="First."),
        result("a", "1"),
        calling("b", text="Next."),
        result("b", "2"),
    ]
    turn = render("google-gemma-4-31B-it", messages)["prompt"].split("Hello there<turn|>\n")[1]
    assert turn.replace('<|"|>', "") == (
        "<|turn>model\nFirst.<|tool_call>call:look{key:a}<tool_call|>"
        "<|tool_response>response:look{value:1}<tool_response|>"
        "Next.<|tool_call>call:look{key:b}<tool_call|>"
        "<|tool_response>response:look{value:2}<tool_response|>"
    )


def test_the_generic_form_lists_the_tools_before_the_system_text(render):
    for name in ("microsoft-Phi-3.5-mini-instruct", "google-gemma-2-2b-it"):
        assert re.search("Looks.*RULE.*Hello", render(name, [say("system", "RULE"), *HELLO])["prompt"], re.S)


def test_a_template_that_insists_on_reasoning_gets_an_empty_one(chat_folder, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text(
        "{% for m in messages if m.role == 'assistant' and m.reasoning_content is not string %}"
        "{{ raise_exception('no reasoning') }}{% endfor %}"
        + TELLING.replace("{{ m.content }}", "({{ m.reasoning_content }}){{ m.content }}")
    )
    messages = [*HELLO, calling("a"), result("a", "1"), say("assistant", "So.", reasoning="Hm."), *HELLO]
    for tools in (TOOLS, None):
        request = json.dumps({"messages": [*messages, say("assistant", "Hi."), *HELLO], "tools": tools})
        rendered = json.loads(tool("parse_reply", chat_folder, template, input=request).stdout)
        assert not rendered["generic"]
        assert re.search(r"<tool_call>.*tool: \(\)1.*\(Hm.\)So.*\(\)Hi", rendered["prompt"], re.S)


# With `show`, it refuses the request, and its message tells what it was given.
TELLING = """{% if show %}{{ raise_exception(
    {'messages': messages, 'tools': (tools or []) | map(attribute='function.name') | list,
     'effort': reasoning_effort | default(none),
     'thinks': enable_thinking | default(none)} | tojson) }}{% endif %}
{% if reasoning_effort is defined and reasoning_effort not in ('xhigh', 'medium', 'low') %}
{{ raise_exception('no such effort') }}{% endif %}
{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}
{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}{% endfor %}"""


@pytest.fixture(scope="module")
def server(chat_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("history") / "telling.jinja"
    template.write_text(TELLING)
    with Server(chat_model, "-c", 2048, "--chat-template-file", template) as running:
        yield running


def seen(server, path, **body):
    message = server.post(path, {**body, "chat_template_kwargs": {"show": True}}).json["error"]["message"]
    assert '{"messages"' in message, message
    return json.loads(message[message.index("{") :])


def texts(server, path, **body):
    return [(m["role"], m["content"]) for m in seen(server, path, **body)["messages"]]


def test_the_three_apis_give_the_template_the_same_history(server):
    big = {"key": 2**70 + 1}
    asking = calling("a", "b")
    asking["tool_calls"][0]["function"]["arguments"] = json.dumps(big)
    chat = [*HELLO, asking, result("b", "2"), result("a", "1")]
    inputs = {"a": big, "b": {"key": "b"}}
    items = [
        {"type": "function_call", "call_id": i, "name": "look", "arguments": json.dumps(v)}
        for i, v in inputs.items()
    ]
    items += [{"type": "function_call_output", "call_id": i, "output": text} for i, text in ("b2", "a1")]
    uses = [{"type": "tool_use", "id": i, "name": "look", "input": v} for i, v in inputs.items()]
    results = [{"type": "tool_result", "tool_use_id": i, "content": text} for i, text in ("b2", "a1")]
    given = seen(server, CHAT, messages=chat)["messages"]
    assert [m["content"] for m in given[2:]] == ["1", "2"]
    assert given[1]["tool_calls"][0]["function"]["arguments"] == big
    assert seen(server, RESPONSES, input=[*HELLO, *items])["messages"] == given
    assert (
        seen(server, MESSAGES, messages=[*HELLO, say("assistant", uses), say("user", results)])["messages"]
        == given
    )


@pytest.mark.parametrize(
    "history, wanted",
    [
        ([calling("a"), say("user", "Hurry"), result("a", "1")], ["", "^1", "Hurry"]),
        ([calling("a"), calling("b"), result("b", "2"), result("a", "1")], ["", "^1", "^2"]),
        ([calling("a"), result("a", "1"), calling("a"), result("a", "2")], ["", "^1", "", "^2"]),
        ([calling("a", "a"), result("a", "1"), result("a", "2")], ["", "^1", "^2"]),
        ([calling("a", "b"), result("b", "2")], ["", "no result", "^2"]),
        ([calling("a"), result("z", "1")], ["", "no result", "not in this conversation.*\n1"]),
        ([calling("a"), result("a", "1"), result("a", "2")], ["", "^1", "later result.*look.*\n2"]),
        (
            [calling("a"), *HELLO, say("assistant", "No"), result("a", "1")],
            ["", "no result", "Hello", "No", "later result"],
        ),
        ([calling("a"), result("a", "1", is_error=True)], ["", "^Error: 1"]),
    ],
)
def test_results_find_their_calls(server, history, wanted):
    got = texts(server, CHAT, messages=[*HELLO, *history])[1:]
    assert all(re.search(pattern, text) for pattern, (_, text) in zip(wanted, got, strict=True)), got


def used(name, **block):
    use = {"type": "tool_use", "id": "a", "name": name, "input": {}}
    return [
        *HELLO,
        say("assistant", [use]),
        say("user", [{"type": "tool_result", "tool_use_id": "a", **block}]),
    ]


def test_a_failed_call_says_so(server):
    for failure in ({"is_error": True}, {"status": "failed"}):
        assert texts(server, MESSAGES, messages=used("look", content="1", **failure))[-1] == (
            "tool",
            "Error: 1",
        )
    assert texts(server, MESSAGES, messages=used("look", content="1", is_error=False))[-1] == ("tool", "1")


DATA = base64.b64encode(b"pixels").decode()


@pytest.mark.parametrize(
    "path, field, part",
    [
        (CHAT, "messages", {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}}),
        (CHAT, "messages", {"type": "input_audio", "input_audio": {"data": DATA}}),
        (RESPONSES, "input", {"type": "input_image", "image_url": f"data:image/png;base64,{DATA}"}),
        (MESSAGES, "messages", {"type": "image", "source": {"type": "base64", "data": DATA}}),
        (MESSAGES, "messages", {"type": "document", "source": {"type": "base64", "data": DATA}}),
    ],
)
def test_what_the_model_cannot_read_is_refused_once_and_then_a_note(server, path, field, part):
    shown = say("user", [part])
    for now in ([shown], [shown, say("system", "Be brief.")], [shown, say("assistant", "It is")]):
        assert server.post(path, {field: now}).status == 400
    for later in (HELLO, [say("assistant", "What?"), *HELLO]):
        assert "could not be read" in texts(server, path, **{field: [shown, *later]})[0][1]


def test_documents_of_text(server):
    text = {"type": "text", "text": "Lead melts at 327."}
    blocks = [
        {
            "type": "document",
            "title": "Tin",
            "source": {"type": "text", "media_type": "text/plain", "data": "232"},
        },
        {"type": "document", "context": "Old", "source": {"type": "content", "content": [text]}},
        {"type": "search_result", "title": "Lead", "source": "wiki", "content": [text]},
    ]
    ((_, got),) = texts(server, MESSAGES, messages=[say("user", blocks)])
    assert re.search("Tin.*232.*Old.*327.*Lead.*wiki.*327", got, re.S)


def test_the_effort_is_the_nearest_that_the_template_takes(server):
    nearest = {"none": "low", "minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    thinking = {"thinking": {"type": "adaptive"}}
    for asked, given in nearest.items():
        for path, body in [
            (CHAT, {"messages": HELLO, "reasoning_effort": asked}),
            (CHAT, {"messages": HELLO, "reasoning": {"effort": asked}}),
            (RESPONSES, {"input": HELLO, "reasoning": {"effort": asked}}),
            (MESSAGES, {"messages": HELLO, "output_config": {"effort": asked}, **thinking}),
        ]:
            assert {"effort": given, "thinks": asked != "none"}.items() <= seen(server, path, **body).items()
    for path, more, thinks in [(CHAT, {}, None), (MESSAGES, {}, False), (MESSAGES, thinking, True)]:
        assert {"effort": None, "thinks": thinks}.items() <= seen(
            server, path, messages=HELLO, **more
        ).items()


@pytest.mark.parametrize(
    "name, same, other",
    [
        ("openai-gpt-oss-120b", ("max", "high"), "medium"),
        ("openai-gpt-oss-120b", ("minimal", "low"), "medium"),
        ("deepseek-ai-DeepSeek-V4", ("low", "high"), "max"),
        ("muse-glimmer", ("minimal", "low"), "medium"),
    ],
)
def test_efforts_with_templates_that_refuse_none(chat_model, name, same, other):
    with Server(
        chat_model, "-c", 2048, "--chat-template-file", outside_data("templates", f"{name}.jinja")
    ) as running:
        first, second, third = (
            running.call(f"{RESPONSES}/input_tokens", input="Hi", reasoning={"effort": effort})
            for effort in (*same, other)
        )
    assert first == second != third


LATE = {
    "name": "late",
    "description": "Came late.",
    "input_schema": closed(n={"const": 2**64}),
    "defer_loading": True,
}


def test_a_deferred_tool_is_shown_where_it_is_loaded(server):
    search = {"name": "search", "input_schema": KEY}
    first = server.call(MESSAGES, messages=HELLO, tools=[search], max_tokens=1, cache_salt="deferred")[
        "usage"
    ]
    messages = used(
        "search", content=[{"type": "tool_reference", "tool_name": name} for name in ("late", "lost")]
    )
    request = {"messages": messages, "tools": [LATE, search]}
    given = seen(server, MESSAGES, **request)
    assert given["tools"] == ["search"] and re.search(
        "late.*Came late.*\n.*lost is not available", given["messages"][-1]["content"]
    )
    reply = server.call(
        MESSAGES, **request, tool_choice={"type": "tool", "name": "late"}, cache_salt="deferred"
    )
    assert reply["usage"]["cache_read_input_tokens"] >= first["input_tokens"] - 1
    assert reply["content"][0]["input"] == {"n": 2**64}
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert seen(server, MESSAGES, messages=HELLO, tools=[LATE, search, hosted])["tools"] == ["late", "search"]
    for added, tools in [
        ({"type": "tool_reference", "name": "late"}, [LATE, search]),
        ({"type": "tool_definition", "definition": LATE}, [search]),
    ]:
        given = seen(
            server,
            MESSAGES,
            messages=[*HELLO, say("system", [{"type": "tool_addition", "tool": added}])],
            tools=tools,
        )
        assert given["tools"] == ["search"] and "Came late" in given["messages"][-1]["content"]


def test_a_removed_tool_cannot_be_called(server):
    def reply(changes, **choice):
        blocks = [{"type": kind, "tool": {"type": "tool_reference", "name": name}} for kind, name in changes]
        request = {"messages": [*HELLO, say("system", blocks)], "tool_choice": choice, "max_tokens": 200}
        tools = [{"name": name, "input_schema": closed()} for name in "ab"]
        return server.post(MESSAGES, {**request, "tools": tools, "temperature": 0})

    def called(changes):
        return reply(changes, type="any", disable_parallel_tool_use=True).json["content"][0]["name"]

    a_gone, b_gone = ("tool_removal", "a"), ("tool_removal", "b")
    assert (called([a_gone]), called([b_gone])) == ("b", "a")
    assert called([a_gone, b_gone, ("tool_addition", "a")]) == "a"
    assert "remove" in reply([a_gone], type="tool", name="a").json["error"]["message"]
    assert reply([a_gone, b_gone], type="any").status == 400
    assert reply([a_gone, b_gone], type="auto").json["stop_reason"] != "tool_use"


def test_responses_loads_tools_too(server, validate):
    late = {"type": "function", "name": "late", "description": "Came late.", "parameters": closed()}
    search = {
        "type": "tool_search",
        "execution": "client",
        "description": "Finds.",
        "parameters": closed(q={"const": "x"}),
    }
    more = {"type": "additional_tools", "role": "developer", "tools": [late]}
    assert seen(server, RESPONSES, input=[more, *HELLO])["tools"] == ["late"]
    request = {"input": HELLO, "tools": [search], "tool_choice": "required", "parallel_tool_calls": False}
    events = named_events(server.post(RESPONSES, {**request, "stream": True}))
    for event in events:
        validate("ResponseStreamEvent", event)
    (item,) = events[-1]["response"]["output"]
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"q": "x"})
    found = {"type": "tool_search_output", "call_id": item["call_id"], "tools": [late]}
    for loading, role in [([item, found], "tool"), ([more], "system")]:
        request |= {"input": [*HELLO, *loading], "tool_choice": {"type": "function", "name": "late"}}
        given = seen(server, RESPONSES, **request)
        assert given["tools"] == ["tool_search"] and given["messages"][-1]["role"] == role
        assert "Came late" in given["messages"][-1]["content"]
        assert server.call(RESPONSES, **request)["output"][0]["name"] == "late"
