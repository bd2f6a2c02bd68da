"""A call that a publisher's template writes must pass our grammar, and come back from our parser."""

import json
import re

import pytest
from replies import NATIVE, make_vocabulary, play_all, reply_in
from support import ingot, outside_data

ROW = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
PROPERTIES = {
    "text": {"type": "string"},
    "digits": {"type": "string"},
    "count": {"type": "integer"},
    "force": {"type": "boolean"},
    "rows": {"type": "array", "items": ROW},
}
PARAMETERS = {
    "type": "object",
    "properties": {name: {**schema, "description": "It."} for name, schema in PROPERTIES.items()},
    "required": ["text"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": PARAMETERS}}
    for name in ("write", "write_all")
]
CALLS = [
    [
        "write_all",
        {"text": ' a "b" \\ }\n\té 🙂', "digits": "12", "count": -3, "force": True, "rows": [{"key": "v"}]},
    ],
    ["write", {"text": ""}],
]
QUESTION = [{"role": "user", "content": "Write it."}]

GENERIC = [
    "HuggingFaceTB-SmolLM3-3B",
    "google-gemma-2-2b-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "microsoft-Phi-3.5-mini-instruct",
]


@pytest.fixture(scope="module", params=[True, False], ids=["control", "text"])
def vocabulary(request, chat_folder, tmp_path_factory):
    return make_vocabulary(chat_folder, tmp_path_factory.mktemp("vocabulary"), control=request.param)


def play(vocabulary, name, **request):
    return play_all(vocabulary, outside_data("templates", f"{name}.jinja"), [request])[0]


def calling(calls, id_prefix="abcdefgh"):
    listed = [
        {"id": f"{id_prefix}{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "reasoning_content": "Let me see.", "tool_calls": listed}


@pytest.mark.parametrize("name", NATIVE)
def test_the_templates_own_calls_come_back(vocabulary, name):
    parallel, thinks = NATIVE[name]
    calls = CALLS if parallel else CALLS[:1]
    variables = {"enable_thinking": True, "bos_token": "", "eos_token": "</s>"}

    def render(messages, opened):
        request = {"messages": messages, "tools": TOOLS, "add_generation_prompt": opened, **variables}
        return ingot("template", outside_data("templates", f"{name}.jinja"), input=json.dumps(request)).stdout

    opening = render(QUESTION, True).split("Write it.")[1]
    turn = render([*QUESTION, calling(calls)], False).split("Write it.")[1]
    reply = reply_in(turn, opening)
    result = play(vocabulary, name, messages=QUESTION, tools=TOOLS, variables=variables, reply=reply)
    assert not result["generic"]
    assert result["parts"] == [["reasoning", "Let me see."]] * thinks + calls


@pytest.mark.parametrize("name", [*NATIVE, *GENERIC])
def test_an_agents_history_reaches_every_model(vocabulary, name):
    calls = CALLS if NATIVE.get(name, (True,))[0] else CALLS[:1]
    results = [
        {"role": "tool", "tool_call_id": f"call_long_id_{index}", "content": f"RESULT{index}"}
        for index in range(len(calls))
    ]
    messages = [
        {"role": "system", "content": "RULE1"},
        {"role": "system", "content": "RULE2"},
        *QUESTION,
        calling(calls, "call_long_id_"),
        *results,
        {"role": "assistant", "content": "Done."},
        {"role": "system", "content": "REMINDER"},
        {"role": "user", "content": "Thanks."},
    ]
    result = play(vocabulary, name, messages=messages, tools=TOOLS)
    assert result["generic"] == (name in GENERIC) and "Does it." in result["prompt"]
    in_order = [
        "RULE1",
        "RULE2",
        "Write it",
        "write_all",
        *(r["content"] for r in results),
        "REMINDER",
        "Thanks",
    ]
    if "Nemo" in name:  # it puts the system prompt before the last question
        in_order = in_order[2:]
    assert re.search(".*".join(in_order), result["prompt"], re.S), result["prompt"]


LOOK = [{"type": "function", "function": {"name": "look", "description": "Does it.", "parameters": ROW}}]
FOUND = ["look", {"key": "tin"}]
XML = "<function=look>\n<parameter=key>\ntin\n</parameter>\n</function>"
TAGGED = '<tool_call>\n{"name": "look", "arguments": {"key": "tin"}}\n</tool_call>'
BARE_KEYS = '<|tool_call>call:look{key:<|"|>tin<|"|>}<tool_call|>'
EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
GEMMA, LLAMA, QWEN3 = "google-gemma-4-31B-it", "meta-llama-Llama-3.1-8B-Instruct", "Qwen-Qwen3-0.6B"
HM = ["reasoning", "Hm."]
MUSE, DEEPSEEK4, NEXT_MESSAGE = "muse-glimmer", "deepseek-ai-DeepSeek-V4", "<|eom|><|start|>assistant"
ATEM = (
    ' to=look<|message|><atem:function_calls>\n<atem:invoke name="look">\n'
    '<atem:parameter name="key">tin</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
)
DSML = (
    '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="look">\n<｜DSML｜parameter name="key" string="true">tin'
    "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)


def text(words):
    return ["text", words]


@pytest.mark.parametrize(
    "name, reply, parts",
    [
        ("Qwen3.5-4B", f"Hm.\n\n<tool_call>\n{XML}\n</tool_call>", [HM, FOUND]),
        ("Qwen3.5-4B", f"Hm.\n{XML}", [HM, FOUND]),
        ("Qwen3.5-4B", f"Hm.\n<tool_call>\n{XML}\n</tool_call>\n</think>\n\n", [HM, FOUND]),
        (QWEN3, f"<think>\nHm.\n{TAGGED}\n</think>", [HM, FOUND]),
        (GEMMA, f"<|channel>thought\nHm.{BARE_KEYS}<channel|>", [HM, FOUND]),
        ("Qwen3.5-4B", "<function=x>\n</think>\n\nSo.", [["reasoning", "<function=x>"], text("So.")]),
        (QWEN3, f"<think>\nHm.\n{TAGGED}\n{TAGGED}", [HM, FOUND, FOUND]),
        (
            "GLM-4.7-Flash",
            "Hm.<tool_call>look<arg_key>key</arg_key><arg_value>tin</arg_value></tool_call>",
            [HM, FOUND],
        ),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            '[THINK]Hm.[TOOL_CALLS]look[ARGS]{"key": "tin"}',
            [HM, FOUND],
        ),
        (GEMMA, f"<|channel>thought\nHm.{BARE_KEYS}", [HM, FOUND]),
        ("Qwen3-Coder", f"So.\n\n{XML}\n</tool_call>\n{XML}", [text("So."), FOUND, FOUND]),
        ("Qwen3-Coder", "Write <function=NAME> to call.", [text("Write <function=NAME> to call.")]),
        (GEMMA, f"So.{EMPTY_THOUGHT}", [text("So.")]),
        (GEMMA, f"So {EMPTY_THOUGHT}far.", [text("So far.")]),
        (GEMMA, EMPTY_THOUGHT + EMPTY_THOUGHT.join(["", BARE_KEYS, BARE_KEYS, ""]), [FOUND, FOUND]),
        (GEMMA, f"So.<|channel>thought\nHm.<channel|>{BARE_KEYS}", [text("So."), HM, FOUND]),
        (LLAMA, '{"name": "Ann", "age": 3}', [text('{"name": "Ann", "age": 3}')]),
        (LLAMA, '{"name": "look", "use": 1}', [text('{"name": "look", "use": 1}')]),
        (LLAMA, '{"name": "look", "arguments": {"key": "tin"}}', [FOUND]),
        ("Qwen-Qwen2.5-7B-Instruct", "<think>Hm.</think>So.", [HM, text("So.")]),
        (MUSE, f" to=self<|message|>Hm.{NEXT_MESSAGE} to=user<|message|>So.", [HM, text("So.")]),
        (MUSE, "<|message|>Go to=look.", [text("Go to=look.")]),
        (MUSE, ATEM, [FOUND]),
        (MUSE, f" to=user<|message|>So.{NEXT_MESSAGE}{ATEM}", [text("So."), FOUND]),
        (DEEPSEEK4, f"Hm.</think>So.\n\n{DSML}", [HM, text("So."), FOUND]),
        (DEEPSEEK4, "Hm.</think>" + DSML.replace('true">tin', 'false">12'), [HM, ["look", {"key": "12"}]]),
    ],
)
def test_replies_that_depart_from_the_template(vocabulary, name, reply, parts):
    result = play(
        vocabulary, name, messages=QUESTION, tools=LOOK, variables={"enable_thinking": True}, reply=reply
    )
    assert result.get("parts") == parts, result.get("error")


@pytest.mark.parametrize(
    "name, reply",
    [
        (QWEN3, "<think>" + TAGGED.replace('"tin"', "1")),
        ("Qwen3-Coder", "<function=look>\n</function>"),
        (LLAMA, '{"name": "look", "parameters": {}}'),
        (LLAMA, '<think></think>\n{"name": "look", "parameters": {}}'),
        (LLAMA, '<think>{"name": "look", "parameters": {}}'),
        (GEMMA, BARE_KEYS.replace("{key", "{key:tin,key")),
        (MUSE, ATEM.replace('name="look"', 'name="other"')),
        (DEEPSEEK4, DSML.replace('"key"', '"other"').replace("tin", "")),
    ],
)
def test_a_call_fits_its_schema_wherever_it_begins(vocabulary, name, reply):
    assert "is masked" in play(vocabulary, name, messages=QUESTION, tools=LOOK, reply=reply)["error"]


def test_a_constraint_cannot_lead_a_plain_model_into_thinking(vocabulary):
    def constrained(reply):
        return play(
            vocabulary, "Qwen-Qwen2.5-7B-Instruct", messages=QUESTION, schema={"const": 9}, reply=reply
        )

    assert constrained("<think>Hm.</think>9")["parts"] == [HM, text("9")]
    assert all(constrained(start)["error"].startswith("token 0") for start in ("<", "\n"))


def test_dsml_says_which_values_are_strings(vocabulary):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    for written, value in [('true">12', "12"), ('false">12', 12), ('true">[1]', "[1]"), ('false">[1]', [1])]:
        result = play(
            vocabulary, DEEPSEEK4, messages=QUESTION, tools=tools, reply=DSML.replace('true">tin', written)
        )
        assert result["parts"] == [["look", {"key": value}]]


HISTORY = [
    *QUESTION,
    calling([FOUND, FOUND]) | {"reasoning_content": ""},
    *({"role": "tool", "tool_call_id": f"abcdefgh{index}", "content": "RESULT"} for index in range(2)),
]
COMPACT = '{"key":"tin"}'


def prompt_from(vocabulary, folder, listing, call):
    """HISTORY, in a template that lists the tools so and writes each call so."""
    (folder / "t.jinja").write_text(
        listing + "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{% endfor %}"
    )
    (result,) = play_all(vocabulary, folder / "t.jinja", [{"messages": HISTORY, "tools": LOOK}])
    assert not result["generic"] and result["prompt"].count("Does it.") == 1
    return result["prompt"]


def test_a_template_that_asks_for_calls_but_cannot_write_them(vocabulary, tmp_path):
    """As SmolLM3's does."""
    listing = '{{ tools | tojson }} Write <tool_call>{"name": ..., "arguments": ...}</tool_call>'
    prompt = prompt_from(vocabulary, tmp_path, listing, "")
    assert prompt.startswith('[{"type"') and prompt.count(f'"look", "arguments": {COMPACT}') == 2


def test_a_template_that_takes_arguments_as_text_and_lists_no_tools(vocabulary, tmp_path):
    """As the one that DeepSeek publishes with V3.1 does."""
    head, tail = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    call = head + "{{ c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}" + tail
    prompt = prompt_from(vocabulary, tmp_path, "", call)
    assert f"{head}tool_name<｜tool▁sep｜>" in prompt and prompt.count(f"look<｜tool▁sep｜>{COMPACT}") == 2


def test_a_template_that_names_a_call_by_its_id(vocabulary, tmp_path):
    """As the one that Moonshot publishes with Kimi K2 does."""
    call = (
        "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
        "{{ c.function.arguments | tojson }}<|tool_call_end|>"
    )
    prompt = prompt_from(vocabulary, tmp_path, "{{ tools | tojson }}", call)
    assert re.findall(r"functions\.look:\d", prompt) == ["functions.look:0", "functions.look:1"]


@pytest.mark.parametrize("name", ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-ai-DeepSeek-V3.1"])
def test_each_round_of_deepseeks_calls_is_whole_and_followed_by_its_results(vocabulary, name):
    prompt = play(vocabulary, name, messages=[*HISTORY, *HISTORY[1:]], tools=LOOK)["prompt"]
    rounds = r"<｜tool▁calls▁begin｜>.*?<｜tool▁calls▁end｜><｜end▁of▁sentence｜>\n?<｜tool▁output"
    assert len(re.findall(rounds, prompt.split("Write it.")[1], re.S)) == 2, prompt


def test_a_template_that_only_opens_the_thinking(vocabulary, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}<think>\n")
    (result,) = play_all(
        vocabulary, tmp_path / "t.jinja", [{"messages": QUESTION, "reply": "Hm.</think>So."}]
    )
    assert result["parts"] == [HM, text("So.")]


@pytest.fixture(scope="module")
def plain_vocabulary(chat_folder, tmp_path_factory):
    """A request's text never becomes a control token, so only here can a message hold markers."""
    return make_vocabulary(chat_folder, tmp_path_factory.mktemp("vocabulary"), control=False)


@pytest.mark.parametrize(
    "name, begun, reply, more, parts",
    [
        (QWEN3, "<think>\nadd", " them\n</think>\n\nNine.", {}, [["reasoning", " them"], text("Nine.")]),
        (QWEN3, "<think>\nHm.\n</think>\n\nIt is", " <think>", {}, [text(" <think>")]),
        (
            QWEN3,
            "<think>\nadd",
            '.</think>{"key": ""}',
            {"schema": ROW},
            [["reasoning", "."], text('{"key": ""}')],
        ),
        (QWEN3, '{"key":', ' "a"}', {"schema": ROW}, [text(' "a"}')]),
        (QWEN3, '{"key":', '{"key": "a"}', {"schema": ROW}, "is masked"),
        (QWEN3, "Here:", "", {"schema": ROW}, "is not the beginning of an answer"),
        (QWEN3, "a <tool", "s> b", {"tools": LOOK}, [text("s> b")]),
        (QWEN3, "So. " + TAGGED[:-20], TAGGED[-20:], {"tools": LOOK}, [FOUND]),
        (QWEN3, TAGGED, "\n" + TAGGED, {"tools": LOOK}, [FOUND]),
        (QWEN3, "I will look.", TAGGED, {"tools": LOOK, "required": True}, [FOUND]),
        ("Qwen3.5-4B", "<tool_call>\n" + XML[:-26], XML[-26:], {"tools": LOOK}, [FOUND]),
        ("openai-gpt-oss-120b", '{"key":', ' "a"}', {"schema": ROW}, [text(' "a"}')]),
    ],
)
def test_a_continued_message_goes_on_where_it_stops(plain_vocabulary, name, begun, reply, more, parts):
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    result = play(plain_vocabulary, name, messages=messages, continues=True, reply=reply, **more)
    assert parts in result["error"] if isinstance(parts, str) else result.get("parts") == parts, result
