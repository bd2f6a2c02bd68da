"""What the tests of tools, constraints and reasoning share."""

import json

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def closed(**properties):
    """The schema of an object with exactly these members."""
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def chat_tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def named_events(reply):
    """The events of a stream in which each has a name."""
    assert reply.status == 200, reply.data[:500]
    events = []
    for block in reply.data.decode().split("\n\n")[:-1]:
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def chat_outcome(reply):
    """The reasoning, text, calls and finish reason of a chat completion."""
    (choice,) = reply["choices"]
    message = choice["message"]
    calls = [
        [call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", [])
    ]
    return message.get("reasoning_content", ""), message["content"] or "", calls, choice["finish_reason"]


def streamed_outcome(events):
    """The same, added up from a stream."""
    choices = [choice for event in events for choice in event["choices"]]
    deltas = [choice["delta"] for choice in choices]
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        if "id" in call:
            assert call["index"] == len(calls)
            calls.append([call["function"]["name"], ""])
        calls[call["index"]][1] += call["function"]["arguments"]
    reasoning, text = (
        "".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")
    )
    return reasoning, text, calls, choices[-1]["finish_reason"]
