"""Whatever a publisher's template writes for a valid call passes the grammar and parses back the same.

INGOT_TEST_ROUNDS multiplies the number of schemas, and INGOT_TEST_SEED draws others.
"""

import json
import os
import random
import re

import jsonschema
import pytest
from call_samples import colliding_calls, pydantic_calls, real_calls
from convert_support import supplied_template
from current_llama_cpp import current_llama_cpp
from replies import NATIVE, make_vocabulary, play_all, reply_in
from support import outside_data, tool

ROUNDS, SEED = int(os.environ.get("INGOT_TEST_ROUNDS", 1)), int(os.environ.get("INGOT_TEST_SEED", 0))
QUESTION = [{"role": "user", "content": "Call it."}]
TAGGED = ("GLM", "NVIDIA", "Qwen3-Coder", "Qwen3.5", "MiniMax", "muse")
FROM_LLAMA_CPP = ["moonshotai-Kimi-K2", "deepseek-ai-DeepSeek-V3.2"]
SUPPLIED = ["deepseek-v32", "deepseek-v4"]
PYTHON_CONSTANTS = ("NVIDIA", "Qwen")


def tools_with(schema):
    return [{"type": "function", "function": {"name": "f", "description": "Does it.", "parameters": schema}}]


# Templates trip over many schemas, and none looks at the schema to write a call.
SHOWN = tools_with({"type": "object", "properties": {}})


@pytest.fixture(scope="module")
def calls():
    rng = random.Random(SEED)
    return [
        *pydantic_calls(rng, 60 * ROUNDS),
        *real_calls(rng, 15 * ROUNDS),
        *colliding_calls(rng, 30 * ROUNDS),
    ]


@pytest.fixture(scope="module")
def vocabularies(chat_folder, tmp_path_factory):
    return [
        make_vocabulary(chat_folder, tmp_path_factory.mktemp("words"), control) for control in (True, False)
    ]


def written_by(template, all_arguments):
    """The replies that transformers renders for these calls."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(talks, opened):
        variables = {"enable_thinking": True, "bos_token": "", "eos_token": "</s>"}
        options = {"chat_template": template.read_text(), "add_generation_prompt": opened, **variables}
        return [text.split("Call it.")[1] for text in render_jinja_template(talks, tools=SHOWN, **options)[0]]

    def calling(arguments):
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return [
            *QUESTION,
            {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        ]

    (opening,) = render([QUESTION], True)
    turns = render([calling(arguments) for arguments in all_arguments], False)
    return [reply_in(turn, opening) for turn in turns]


def same(a, b):
    """Unlike ==, this tells True from 1 and 1 from 1.0."""
    return json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)


def has_unenforced_keyword(schema):
    case = json.dumps({"schema": schema, "lenient": True})
    return bool(json.loads(tool("grammar_driver", input=case).stdout)["dropped"])


def is_ambiguous(template, schema, meant, got):
    """Whether the schema allows both, and the template writes the same text for both."""
    if meant.keys() != got.keys():
        return False
    first, second = written_by(template, [meant, {key: got[key] for key in meant}])
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema)
    return first == second and (validator.is_valid(got) or has_unenforced_keyword(schema))


def has_unwritable_bare_key(value):
    if isinstance(value, dict):
        return any(
            re.match(r'[ \n"}]|[^:]*:.*[][,{}]', key, re.S) for key in value
        ) or has_unwritable_bare_key(list(value.values()))
    return isinstance(value, list) and any(map(has_unwritable_bare_key, value))


def is_listed_exception(template, schema, meant, got):
    """See "What a syntax can't express" in docs/tools.md."""
    if template.name.startswith(TAGGED):
        return len(got) == 1 and is_ambiguous(template, schema, meant, got[0])
    return "gemma" in template.name and has_unwritable_bare_key(meant)


@pytest.mark.parametrize("name", [*NATIVE, *FROM_LLAMA_CPP, *SUPPLIED])
def test_any_valid_call_comes_back(name, calls, vocabularies, saved, tmp_path):
    if name in SUPPLIED:
        template = supplied_template(saved(name)[0], tmp_path)
    else:
        template = (outside_data if name in NATIVE else current_llama_cpp)("templates", f"{name}.jinja")
    replies = written_by(template, [arguments for _, arguments in calls])
    cases = [
        {
            "messages": QUESTION,
            "variables": {"enable_thinking": True},
            "shown": SHOWN,
            "tools": tools_with(schema),
            "required": index % 3 == 0,
            "reply": reply,
        }
        for index, ((schema, _), reply) in enumerate(zip(calls, replies, strict=True))
    ]
    wrong = []
    for half, vocabulary in enumerate(vocabularies):
        results = play_all(vocabulary, template, cases[half::2])
        for (schema, meant), reply, result in zip(calls[half::2], replies[half::2], results, strict=True):
            got = [value for label, value in result.get("parts", []) if label != "reasoning"]
            if not same(got, [meant]) and not is_listed_exception(template, schema, meant, got):
                wrong.append((result.get("error", got), reply, schema))
    assert not wrong, f"{len(wrong)} of {len(calls)}: " + "\n".join(str(case)[:1000] for case in wrong[:3])


@pytest.mark.parametrize("name", [name for name in NATIVE if name.startswith(TAGGED)])
def test_text_is_a_string_unless_the_template_writes_it_for_a_value(name, vocabularies):
    template = outside_data("templates", f"{name}.jinja")
    constants = ["null", "true", "false"] if name.startswith(PYTHON_CONSTANTS) else ["None", "True", "False"]
    values = [None, True, False, {"a": 1, "b": "c,d:"}, [1, 2], ["é"], 1.1, 0]
    texts = [*constants, '{"a":1,"b":"c,d:"}', "[1,2]", '["\\u00e9"]', "1.10", "-0"]
    no_string = {"type": ["null", "boolean", "object", "array", "number"]}
    samples = [({"a": {}}, {"a": sent}, {"a": sent}) for sent in values + texts]
    samples += [({"a": no_string}, {"a": t}, {"a": v}) for t, v in zip(texts, values, strict=True)]
    schemas = [{"properties": properties} for properties, _, _ in samples]
    # Only the second argument shows that the first is a string.
    kinds = [("integer", "null"), ("string", "string")]
    schemas.append({"anyOf": [{"properties": {"a": {"type": a}, "b": {"type": b}}} for a, b in kinds]})
    samples.append((None, *[{"a": "12", "b": constants[0]}] * 2))
    request = {"messages": QUESTION, "variables": {"enable_thinking": True}, "shown": SHOWN}
    replies = written_by(template, [sent for _, sent, _ in samples])
    cases = [{**request, "tools": tools_with(s), "reply": r} for s, r in zip(schemas, replies, strict=True)]
    got = [result["parts"][-1][1] for result in play_all(vocabularies[0], template, cases)]
    assert json.dumps(got) == json.dumps([wanted for _, _, wanted in samples])


def test_every_template_with_a_known_syntax_is_tested(vocabularies):
    request = {"messages": QUESTION, "tools": SHOWN}
    paths = outside_data("templates").glob("*.jinja")
    assert {
        path.stem for path in paths if not play_all(vocabularies[0], path, [request])[0]["generic"]
    } == set(NATIVE)
