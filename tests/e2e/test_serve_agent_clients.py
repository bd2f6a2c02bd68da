"""The official clients run tool loops against a real model, and its constrained outputs validate."""

import json

import pytest
from agents import chat_tool, closed
from serving import Server
from support import SMOLLM2, hub_folder

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")
jsonschema = pytest.importorskip("jsonschema")

PLACE = closed(city={"enum": ["Paris", "Rome"]})
ABOUT = "The weather in a city."
WEATHER = {"Paris": "It is snowing in Paris.", "Rome": "It is sunny in Rome."}


@pytest.fixture(scope="module")
def server():
    with Server(hub_folder(SMOLLM2), "-c", 1024, "--api-key", "sesame") as running:
        yield running


class Chat:
    def __init__(self, server, stream):
        self.api = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key="sesame", max_retries=0
        ).chat.completions
        self.stream, self.history = stream, []

    def reply(self, must_call):
        request = {"model": "any", "messages": self.history, "temperature": 0, "max_tokens": 40}
        request |= {"tools": [chat_tool("weather", PLACE, description=ABOUT, strict=True)]}
        request |= {"tool_choice": "required" if must_call else "none", "parallel_tool_calls": False}
        if self.stream:
            with self.api.stream(**request) as stream:
                message = stream.until_done().current_completion_snapshot.choices[0].message
        else:
            message = self.api.create(**request).choices[0].message
        self.history.append(message)
        return message.content, [
            (call.id, json.loads(call.function.arguments)) for call in message.tool_calls or []
        ]

    def give(self, call_id, result):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})


class Responses:
    def __init__(self, server, stream):
        self.api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0).responses
        self.stream, self.history = stream, []

    def reply(self, must_call):
        request = {"model": "any", "input": self.history, "temperature": 0, "max_output_tokens": 40}
        request |= {
            "tools": [
                {
                    "type": "function",
                    "name": "weather",
                    "description": ABOUT,
                    "parameters": PLACE,
                    "strict": True,
                }
            ]
        }
        request |= {"tool_choice": "required" if must_call else "none", "parallel_tool_calls": False}
        if self.stream:
            with self.api.stream(**request) as stream:
                response = list(stream)[-1].response
        else:
            response = self.api.create(**request)
        self.history += response.output
        calls = [item for item in response.output if item.type == "function_call"]
        return response.output_text, [(call.call_id, json.loads(call.arguments)) for call in calls]

    def give(self, call_id, result):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": result})


class Messages:
    def __init__(self, server, stream):
        self.api = anthropic.Anthropic(base_url=server.url, api_key="sesame", max_retries=0).messages
        self.stream, self.history = stream, []

    def reply(self, must_call):
        request = {"model": "any", "messages": self.history}
        request |= {
            "tools": [{"name": "weather", "description": ABOUT, "input_schema": PLACE, "strict": True}]
        }
        request |= {"tool_choice": {"type": "tool", "name": "weather"} if must_call else {"type": "none"}}
        count = self.api.count_tokens(**request).input_tokens
        request |= {"max_tokens": 40, "extra_body": {"temperature": 0}}
        if self.stream:
            with self.api.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = self.api.create(**request)
        assert count == message.usage.input_tokens + message.usage.cache_read_input_tokens
        self.history.append({"role": "assistant", "content": message.content})
        text = "".join(block.text for block in message.content if block.type == "text")
        return text, [(block.id, block.input) for block in message.content if block.type == "tool_use"]

    def give(self, call_id, result):
        self.history.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]}
        )


def tool_loop(client):
    """Two questions, each answered after a call. A model this small calls only if it has to."""
    answers = []
    for city in WEATHER:
        client.history.append({"role": "user", "content": f"What is the weather in {city}?"})
        _, [(call_id, arguments)] = client.reply(must_call=True)
        assert arguments == {"city": city}
        client.give(call_id, WEATHER[city])
        text, calls = client.reply(must_call=False)
        assert not calls
        answers.append(text)
    return answers


def test_every_client_finishes_the_same_tool_loop(server):
    loops = [
        tool_loop(kind(server, stream)) for kind in (Chat, Responses, Messages) for stream in (False, True)
    ]
    assert "snow" in loops[0][0] and "sunny" in loops[0][1]
    assert loops == [loops[0]] * 6


def test_anthropics_client_understands_a_refusal(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="wrong", max_retries=0)
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.messages.count_tokens(model="any", messages=[{"role": "user", "content": "Hi"}])
    assert refusal.value.body["error"]["type"] == "authentication_error"


SCHEMAS = [
    closed(
        name={"type": "string", "minLength": 1, "maxLength": 10},
        age={"type": "integer", "minimum": 18, "maximum": 99},
    ),
    closed(on={"type": "string", "format": "date"}),
    closed(a={"type": "array", "items": {"enum": ["a", 2, None]}, "minItems": 1, "maxItems": 2}),
    {"oneOf": [closed(id={"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}), closed(n={"const": 1.5})]},
    {
        **closed(n={"$ref": "#/$defs/even"}),
        "$defs": {"even": {"type": "integer", "multipleOf": 2, "minimum": 0, "maximum": 999}},
    },
]


def test_200_sampled_outputs_validate(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0)
    outputs = []
    for seed, schema in enumerate(SCHEMAS):
        reply = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Make up some short JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "sample", "schema": schema}},
            n=40,
            max_tokens=200,
            temperature=1,
            seed=seed,
        )
        for choice in reply.choices:
            assert choice.finish_reason == "stop"
            jsonschema.validate(
                json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker()
            )
            outputs.append(choice.message.content)
    assert len(outputs) == 200 and len(set(outputs)) > 100
