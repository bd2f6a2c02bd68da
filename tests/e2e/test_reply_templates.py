"""A call that a publisher's template writes must pass our grammar, and come back from our parser."""

import json
import re
import shutil

import pytest
from support import ingot, outside_data, tool

MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|channel>",
    "<channel|>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|start|>",
    "<|return|>",
]
END_OF_TURN = r"<\|im_end\|>|<\|eot_id\|>|<\|observation\|>|<\|call\|>|<\|tool_response>|</s>"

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

# Whether each writes parallel calls, and the thinking before them.
NATIVE = {
    "GLM-4.6": (True, True),
    "Mistral-Small-3.2-24B-Instruct-2506": (True, False),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": (True, False),
    "Qwen-Qwen2.5-7B-Instruct": (True, False),
    "Qwen-Qwen3-0.6B": (True, True),
    "Qwen3-Coder": (True, False),
    "Qwen3.5-4B": (True, True),
    "google-gemma-4-31B-it": (True, True),
    "meta-llama-Llama-3.1-8B-Instruct": (False, False),
    "meta-llama-Llama-3.2-3B-Instruct": (False, False),
    "mistralai-Mistral-Nemo-Instruct-2407": (True, False),
    "openai-gpt-oss-120b": (False, True),
}
GENERIC = [
    "HuggingFaceTB-SmolLM3-3B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "google-gemma-2-2b-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "microsoft-Phi-3.5-mini-instruct",
]


@pytest.fixture(scope="module", params=[True, False], ids=["control", "text"])
def vocabulary(request, chat_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    shutil.copy(chat_folder / "tokenizer_config.json", folder)
    tokenizer = json.loads((chat_folder / "tokenizer.json").read_text())
    last = tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"] += [
        {**last, "id": index, "content": text, "special": request.param}
        for index, text in enumerate(MARKERS, last["id"] + 1)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def play(vocabulary, name, **request):
    template = outside_data("templates", f"{name}.jinja")
    return json.loads(tool("parse_reply", vocabulary, template, input=json.dumps(request)).stdout)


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
    assert turn.startswith(opening)
    reply = re.split(END_OF_TURN, turn.removeprefix(opening))[0]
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
