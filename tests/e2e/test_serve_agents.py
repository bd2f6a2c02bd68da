"""Constraints, tool calls, reasoning and the agents' APIs, on a tiny random model."""

import contextlib
import json
import re
import socket

import pytest
from agents import MESSAGES, RESPONSES, chat_outcome, chat_tool, closed, named_events, streamed_outcome
from serving import CHAT, COMPLETIONS, ENDLESS, HELLO, Reply, Server, wait_until
from support import ingot, outside_data

jsonschema = pytest.importorskip("jsonschema")

PLACE = closed(
    city={"type": "string", "pattern": "^[A-Zé][a-z]{2,5}$"},
    days={"type": "integer", "minimum": 1, "maximum": 9},
)
NOTE = closed(text={"type": "string", "maxLength": 6})
SCHEMAS = {"weather": PLACE, "note": NOTE}
TOOLS = [chat_tool(name, schema) for name, schema in SCHEMAS.items()]
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
ODD = closed(tags={"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3, "uniqueItems": True})


@pytest.fixture(scope="module")
def server(chat_model):
    with Server(chat_model, "-c", 4096) as running:
        yield running


@pytest.fixture(scope="module")
def thinker(chat_model):
    """Its template opens the thinking, and writes calls as XML."""
    template = outside_data("templates", "Qwen3.5-4B.jinja")
    with Server(chat_model, "-c", 4096, "--chat-template-file", template) as running:
        yield running


def outcome(server, **request):
    """Also checks that a stream adds up to the same."""
    request = {"seed": 1, "max_tokens": 1000, **request}
    whole = chat_outcome(server.chat(**request))
    assert streamed_outcome(server.chat(**request, stream=True)) == whole
    return whole


def check_calls(calls):
    assert calls
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


def favour(server, text):
    return {str(token): 100 for token in server.call("/tokenize", content=text)["tokens"]}


def test_each_kind_of_constraint_holds(server):
    jsonschema.validate(json.loads(outcome(server, response_format=FORMAT, stop=[":"])[1]), PLACE)
    anything = outcome(server, response_format={"type": "json_object"}, logit_bias=favour(server, "}"))
    assert json.loads(anything[1]) == {} and anything[3] == "stop"
    assert outcome(server, grammar='root ::= ("yes" | "no") "!"')[1] in ("yes!", "no!")
    assert re.fullmatch(r" \d{3}é\n", outcome(server, regex=r" \d{3}é\n", ignore_eos=True)[1])
    for choice in server.complete("a", regex="[a-c]{5}", n=3)["choices"]:
        assert re.fullmatch("[a-c]{5}", choice["text"]) and choice["finish_reason"] == "stop"


def test_whitespace_cannot_run_on(server):
    _, text, _, finish = outcome(server, response_format=FORMAT, logit_bias=favour(server, " \n"))
    assert finish == "stop" and json.loads(text)


@pytest.mark.parametrize(
    "fields, param, words",
    [
        ({"json_schema": ODD}, "json_schema", "uniqueItems"),
        (
            {"json_schema": closed(a={"type": "integer", "minimum": 2, "maximum": 1})},
            "json_schema",
            "#/properties/a",
        ),
        ({"response_format": {"type": "json_object", "schema": {"$ref": "#"}}}, "response_format", "#"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a JSON Schema"),
        ({"grammar": "root ::= root"}, "grammar", "root"),
        ({"regex": "(a"}, "regex", "regex"),
        ({"regex": "a", "response_format": FORMAT}, "regex", "response_format"),
        ({"tools": [chat_tool("odd", ODD, strict=True)]}, "tools", "odd.*uniqueItems"),
        ({"tools": TOOLS * 2}, "tools[2].name", "earlier"),
        ({"tools": [chat_tool('a"b', NOTE)]}, "tools[0].name", "letters"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice",
            "'x'",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(server, fields, param, words):
    error = server.post(CHAT, {"messages": HELLO, "stream": True, **fields}).refusal(400)
    assert error["param"] == param and re.search(words, error["message"])


def test_a_grammar_that_cannot_be_followed_fails_only_its_request(server):
    ambiguous = {
        "prompt": "a",
        "max_tokens": 4000,
        "grammar": 'root ::= x{3000}\nx ::= "a" | "a" x x | x "a" x',
    }
    with server.begin(COMPLETIONS, ambiguous) as slow:
        assert server.complete("b", max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        assert slow.recv(100).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("which", ["server", "thinker"])
def test_tool_choice(request, which, validate):
    server = request.getfixturevalue(which)
    common = {"tools": TOOLS, "reasoning_effort": "none"}
    counts = []
    for seed in range(8):
        _, text, calls, finish = outcome(
            server, **common, tool_choice="required", seed=seed, stop=["e"], max_tokens=2000
        )
        check_calls(calls)
        assert (text, finish) == ("", "tool_calls")
        counts.append(len(calls))
        assert (
            len(outcome(server, **common, tool_choice="required", seed=seed, parallel_tool_calls=False)[2])
            == 1
        )
    assert max(counts) > 1
    named = {**common, "tool_choice": {"type": "function", "function": {"name": "note"}}}
    assert [name for name, _ in outcome(server, **named)[2]] == ["note"]
    assert outcome(server, **named, max_tokens=45)[3] == "length"
    assert outcome(server, **common, tool_choice="none", max_tokens=20)[2] == []
    validate("CreateChatCompletionResponse", server.chat(**named))
    for chunk in server.chat(**named, stream=True, logprobs=True):
        validate("CreateChatCompletionStreamResponse", chunk)


def test_allowed_tools_narrow_the_calls_but_not_the_prompt(server):
    def allowing(mode, *names):
        listed = [{"type": "function", "function": {"name": name}} for name in names]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}

    def called(choice, **more):
        replies = (outcome(server, tools=TOOLS, tool_choice=choice, seed=seed, **more) for seed in range(4))
        return {name for reply in replies for name, _ in reply[2]}

    eager = {"response_format": FORMAT, "logit_bias": favour(server, "<"), "parallel_tool_calls": False}
    assert called(allowing("required", *SCHEMAS)) == set(SCHEMAS)
    for name in SCHEMAS:
        assert called(allowing("required", name)) == called(allowing("auto", name), **eager) == {name}
    assert called(allowing("auto"), **eager) == set()
    usages = [
        server.chat(tools=TOOLS, tool_choice=c, max_tokens=1)["usage"]
        for c in ("auto", allowing("auto", "note"))
    ]
    assert usages[0]["prompt_tokens"] == usages[1]["prompt_tokens"]
    for choice in (allowing("required"), allowing("auto", "other"), allowing("none", "note")):
        error = server.post(CHAT, {"messages": HELLO, "tools": TOOLS, "tool_choice": choice}).refusal(400)
        assert error["param"] == "tool_choice"
    listed = [{"type": "web_search"}, {"type": "function", "name": "mcp__note"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": listed}
    assert {item["name"] for item in server.call(RESPONSES, **CODEX, tool_choice=choice)["output"]} == {
        "note"
    }


def test_a_requests_tools_share_one_budget_of_work(server):
    costly = closed(**{c: {"type": "string", "pattern": f"^[a-f]*{c}[a-f]{{20}}$"} for c in "abcd"})
    last = closed(word={"type": "string", "pattern": "^[ab]*b[ab]{11}$"})
    others = [chat_tool(f"t{index}", costly) for index in range(5)]

    def ask(tools, **more):
        request = {"messages": HELLO, "max_tokens": 1, "tools": [*tools, chat_tool("last", last, **more)]}
        return server.post(CHAT, request)

    assert ask([], strict=True).status == 200
    assert re.search("strict tool last.*too", ask(others, strict=True).refusal(400)["message"])
    assert ask(others).status == 200 and "not enforced in the tools' schemas: t" in server.log


def test_generic_calls_follow_the_lead_of_an_answer(chat_model, tmp_path):
    """This template writes its answers in a channel, and knows no tools."""
    lead = "<|channel|>final<|message|>"
    (tmp_path / "t.jinja").write_text(
        "{# <|channel|>analysis #}{% for m in messages %}{{ m.content }}{% endfor %}<|start|>assistant"
    )
    with Server(chat_model, "-c", 4096, "--chat-template-file", tmp_path / "t.jinja") as running:
        request = {"tools": TOOLS, "thinking_budget": 2, "parallel_tool_calls": False, "temperature": 1}
        for more in ({"tool_choice": "required"}, {"response_format": FORMAT}):
            replies = [outcome(running, **request, **more, seed=seed) for seed in range(12)]
            assert any(calls for _, _, calls, _ in replies)
            for _, text, calls, finish in replies:
                assert lead not in text and finish == ("tool_calls" if calls else "stop")
                check_calls(calls) if calls else jsonschema.validate(json.loads(text), PLACE)


def test_with_tools_and_a_format_the_reply_is_one_or_the_other(server):
    both = {"tools": TOOLS, "response_format": FORMAT, "parallel_tool_calls": False}
    check_calls(outcome(server, **both, logit_bias=favour(server, "<"))[2])
    jsonschema.validate(json.loads(outcome(server, **both, logit_bias=favour(server, "{"))[1]), PLACE)


@pytest.mark.parametrize("which", ["server", "thinker"])
def test_one_odd_schema_does_not_break_an_agent(request, which):
    server = request.getfixturevalue(which)
    tools = [chat_tool("odd", ODD), chat_tool("never", closed(a=False)), chat_tool("loop", {"$ref": "#"})]
    choice = {"type": "function", "function": {"name": "odd"}}
    server.chat(tools=tools, max_tokens=1)
    ((_, arguments),) = outcome(server, tools=tools, tool_choice=choice, reasoning_effort="none")[2]
    assert set(json.loads(arguments)["tags"]) <= {1, 2}
    assert re.search("not enforced.*odd.*uniqueItems", server.log)


def test_thinking(thinker):
    letters = {"logit_bias": favour(thinker, "x"), "temperature": 0}
    assert outcome(thinker, **letters, max_tokens=9, stop=["x"]) == ("x" * 9, "", [], "length")
    assert outcome(thinker, **letters, max_tokens=15, thinking_budget=4)[:2] == ("xxxx", "xxx")
    assert outcome(thinker, **letters, max_tokens=150, reasoning_effort="minimal")[0] == "x" * 128
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert outcome(thinker, **letters, **off, max_tokens=3)[:2] == ("", "xxx")
    reasoning, text, _, finish = outcome(thinker, thinking_budget=20, response_format=FORMAT)
    assert reasoning and finish == "stop"
    jsonschema.validate(json.loads(text), PLACE)
    usage = thinker.chat(**letters, max_tokens=9)["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 9


def test_run_takes_constraints_and_keeps_thinking_off_stdout(chat_model, tmp_path):
    def run(*flags, **options):
        return ingot("run", chat_model, "-c", 512, "-t", 1, "-p", "Hi", "-s", 1, *flags, **options)

    (tmp_path / "schema.json").write_text(json.dumps(PLACE))
    (tmp_path / "rules.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= x x\r\nx ::= "ab"\r\n')
    jsonschema.validate(json.loads(run("--schema", tmp_path / "schema.json").stdout), PLACE)
    assert run("--grammar-file", tmp_path / "rules.gbnf", "--raw").stdout == "abab\n"
    assert "uniqueItems" in run("-j", json.dumps(ODD), status=2).stderr
    assert "only one" in run("--regex", "a", "--grammar", "b", status=2).stderr
    template = outside_data("templates", "Qwen3.5-4B.jinja")
    result = run("--chat-template-file", template, "--reasoning-budget", 30, "--regex", r"\d\d")
    assert re.fullmatch(r"\d\d\n", result.stdout) and not result.stderr.startswith("prompt:")


CODEX = {
    "instructions": "You are a coding agent.",
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be safe."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [{"type": "summary_text", "text": "Hm."}],
            "encrypted_content": "x",
        },
        {
            "type": "function_call",
            "call_id": "c1",
            "name": "note",
            "namespace": "mcp",
            "arguments": '{"text": "cut',
        },
        {"type": "custom_tool_call", "call_id": "c2", "name": "patch", "input": "+a"},
        {
            "type": "function_call_output",
            "call_id": "c1",
            "output": [{"type": "input_image", "image_url": "data:"}],
        },
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "ok"},
    ],
    "tools": [
        {"type": "function", "name": "weather", "parameters": PLACE},
        {
            "type": "namespace",
            "name": "mcp",
            "description": "More.",
            "tools": [{"type": "function", "name": "note", "parameters": NOTE}],
        },
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "regex", "definition": r"\+[a-z]{3}"},
        },
        {"type": "web_search"},
    ],
    "reasoning": {"effort": "low", "summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "prompt_cache_key": "k",
    "thinking_budget": 12,
    "seed": 3,
}


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


@pytest.mark.parametrize(
    "extra, last",
    [
        (
            {"tool_choice": {"type": "function", "name": "weather"}},
            {"type": "function_call", "name": "weather"},
        ),
        ({"tool_choice": {"type": "function", "name": "mcp__note"}}, {"name": "note", "namespace": "mcp"}),
        ({"tool_choice": {"type": "custom", "name": "patch"}}, {"type": "custom_tool_call", "name": "patch"}),
        (
            {"tools": [], "text": {"format": {"type": "json_schema", "name": "n", "schema": NOTE}}},
            {"type": "message"},
        ),
        ({"max_output_tokens": 5}, {"type": "reasoning", "status": "incomplete"}),
    ],
)
def test_responses_takes_what_codex_sends(thinker, validate, extra, last):
    whole = thinker.call(RESPONSES, **{**CODEX, **extra})
    validate("Response", whole)
    assert whole["output"][0]["type"] == "reasoning" and last.items() <= whole["output"][-1].items()
    events = named_events(thinker.post(RESPONSES, {**CODEX, **extra, "stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{whole['status']}")
    for event in {event["type"]: event for event in events}.values():
        validate("ResponseStreamEvent", event)
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert without_ids(output) == without_ids(whole["output"])
    for item in output:
        text = item.get("arguments") or item.get("input") or item["content"][0]["text"]
        assert "".join(e["delta"] for e in events if "delta" in e and e["item_id"] == item["id"]) == text


def test_responses_stores_nothing(server):
    assert server.post(RESPONSES, {"input": "a", "previous_response_id": "r"}).refusal(400)["param"]
    error = server.post(RESPONSES, {"input": [{"type": "item_reference", "id": "r"}]}).refusal(400)
    assert error["param"] == "input[0].type"


def claude_code(nonce):
    cached = {"cache_control": {"type": "ephemeral"}}
    return {
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"},
            {"type": "text", "text": "You are a coding agent.", **cached},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Fix it.", **cached}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "tool_use", "id": "toolu_1", "name": "note", "input": {"text": "a"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "toolu_1",
                        "content": [{"type": "image", "source": {}}],
                    },
                    {"type": "text", "text": "Go on."},
                ],
            },
            {"role": "system", "content": "Tokens left: many."},
        ],
        "tools": [
            {"name": "note", "input_schema": NOTE, **cached},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "thinking": {"type": "enabled", "budget_tokens": 12},
        "metadata": {"user_id": "u"},
        "context_management": {"edits": []},
        "max_tokens": 32000,
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "seed": 3,
    }


def test_messages_takes_what_claude_code_sends(thinker):
    types = pytest.importorskip("anthropic.types")
    adapter = pytest.importorskip("pydantic").TypeAdapter(types.RawMessageStreamEvent)
    whole = types.Message.model_validate(thinker.call(f"{MESSAGES}?beta=true", **claude_code(1)))
    thought, call = whole.content
    assert (thought.type, call.name, whole.stop_reason) == ("thinking", "note", "tool_use")
    stream = thinker.post(MESSAGES, {**claude_code(2), "stream": True})
    events = [adapter.validate_python(event) for event in named_events(stream)]
    deltas = [event.delta for event in events if event.type == "content_block_delta"]
    assert "".join(getattr(delta, "thinking", "") for delta in deltas) == thought.thinking
    assert json.loads("".join(getattr(delta, "partial_json", "") for delta in deltas)) == call.input
    usage = events[0].message.usage
    count = thinker.call(f"{MESSAGES}/count_tokens", **claude_code(3))["input_tokens"]
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, count - 1)
    assert (events[-2].delta.stop_reason, events[-1].type) == ("tool_use", "message_stop")


def test_messages_stops_prefills_and_refuses_in_its_own_way(thinker):
    letters = {"logit_bias": favour(thinker, "x"), "max_tokens": 5}
    reply = thinker.call(MESSAGES, messages=HELLO, **letters, stop_sequences=["y", "xx"])
    assert (reply["stop_reason"], reply["stop_sequence"], reply["content"]) == ("stop_sequence", "xx", [])
    reply = thinker.call(MESSAGES, messages=[*HELLO, {"role": "assistant", "content": "So"}], **letters)
    assert (reply["stop_reason"], reply["content"]) == ("max_tokens", [{"type": "text", "text": "xxxxx"}])
    refusal = thinker.post(MESSAGES, {"messages": [{"role": "user", "content": "?" * 5000}]})
    assert (refusal.status, refusal.json["type"], refusal.json["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert refusal.json["error"]["message"].startswith("prompt is too long")


def test_messages_takes_constraints(thinker):
    def reply(**fields):
        return thinker.post(MESSAGES, {"messages": HELLO, "max_tokens": 500, "seed": 1, **fields})

    form = {"type": "json_schema", "schema": PLACE}
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 9}}
    for fields in ({"output_format": form}, {"output_config": {"format": form}, **thinking}):
        whole = reply(**fields).json
        kinds = [block["type"] for block in whole["content"]]
        assert (kinds, whole["stop_reason"]) == (["thinking"] * ("thinking" in fields) + ["text"], "end_turn")
        jsonschema.validate(json.loads(whole["content"][-1]["text"]), PLACE)
        deltas = [event.get("delta", {}) for event in named_events(reply(**fields, stream=True))]
        assert "".join(delta.get("text", "") for delta in deltas) == whole["content"][-1]["text"]
    assert re.fullmatch(r"\d{3}", reply(regex=r"\d{3}").json["content"][0]["text"])
    for fields, words in [
        ({"output_format": form | {"schema": ODD}}, "output_format.*uniqueItems"),
        ({"output_format": form, "regex": "a"}, "regex.*output_format"),
    ]:
        refusal = reply(**fields)
        assert refusal.status == 400 and re.search(words, refusal.json["error"]["message"])


def test_very_many_blocks_are_joined(thinker):
    blocks = [{"type": "text", "text": "a" * 2_000_000}, *[{"type": "text", "text": ""}] * 50_000]
    reminders = [{"role": role, "content": "b"} for role in ("system", "user")] * 20_000
    messages = [{"role": "user", "content": blocks}, *reminders]
    assert thinker.call(f"{MESSAGES}/count_tokens", messages=messages)["input_tokens"] > 1_000_000


def test_dozens_of_tools(server):
    tools = [chat_tool(f"t{index}", {"enum": [{"n": index}]}) for index in range(40)]
    for seed in range(3):
        request = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": seed}
        ((name, arguments),) = chat_outcome(server.chat(**request))[2]
        assert name == f"t{json.loads(arguments)['n']}"


def test_a_full_context_is_worded_as_clients_expect(server):
    long = [{"role": "user", "content": "?" * 5000}]
    count = server.call(f"{RESPONSES}/input_tokens", input=long)
    assert count["object"] == "response.input_tokens"
    words = f"prompt is too long: {count['input_tokens']} tokens > 4096 maximum; "
    words += "this model's maximum context length is 4096 tokens"
    for path, field in [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")]:
        refusal = server.post(path, {field: long})
        assert (refusal.status, refusal.json["error"]["message"]) == (400, words)
    nearly = [{"role": "user", "content": "?" * (5000 - count["input_tokens"] + 4090)}]
    for limit, reason in [(6, "max_tokens"), (7, "model_context_window_exceeded")]:
        request = {"messages": nearly, "max_tokens": limit, "ignore_eos": True}
        assert server.call(MESSAGES, **request)["stop_reason"] == reason
        assert (
            named_events(server.post(MESSAGES, {**request, "stream": True}))[-2]["delta"]["stop_reason"]
            == reason
        )


def test_hints_and_anthropics_list_of_models(server, validate):
    anthropic = pytest.importorskip("anthropic")
    server.chat(verbosity="low", max_tokens=1)
    server.call(RESPONSES, input="Hi", text={"verbosity": "low"}, max_output_tokens=1)
    listing = server.get("/v1/models").json
    validate("ListModelsResponse", listing)
    model = anthropic.types.ModelInfo.model_validate(listing["data"][0])
    assert model.max_input_tokens == 4096
    assert [m.id for m in anthropic.Anthropic(base_url=server.url, api_key="any").models.list()] == [model.id]


def test_a_silent_responses_stream_gets_events(chat_model):
    with (
        Server(chat_model, "--parallel", 1, "-t", 1) as running,
        contextlib.ExitStack() as busy,
    ):
        for _ in range(8):
            busy.enter_context(running.begin(COMPLETIONS, ENDLESS))
        running.wait_for("sequences_waiting", 7)
        with running.begin(RESPONSES, {"input": "Hi", "stream": True, "max_output_tokens": 1}) as waiting:
            wait_until(lambda: b"response.in_progress" in waiting.recv(1 << 16, socket.MSG_PEEK), "an event")
            assert running.metric("sequences_waiting") == 8
            busy.close()
            events = named_events(Reply.read(waiting))
    assert [event["type"] for event in events].count("response.created") == 1
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
