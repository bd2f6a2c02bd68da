"""Filling in the middle, vLLM's fields for constraints and lengths, and the DRY and XTC samplers."""

import json
import math
import os
import re
import string

import pytest
from agents import closed
from serving import CHAT, COMPLETIONS, HELLO, MARKERS, Server, answers, make_coder_folder
from support import hub_folder

INFILL = "/infill"
SEEDED = {"seed": 1, "max_tokens": 12, "logprobs": 1}
GAP = {"input_prefix": "def f():\n", "input_suffix": "\nf()"}


@pytest.fixture(scope="module")
def server(chat_folder, tmp_path_factory):
    folder = make_coder_folder(chat_folder, tmp_path_factory.mktemp("editors") / "coder")
    with Server(folder, "-c", 1024) as running:
        yield running


def ids(server, text, **options):
    return server.call("/tokenize", content=text, **options)["tokens"]


def spelled_out(server, text):
    stops = ids(server, "".join(MARKERS))
    return server.complete(text, stop_token_ids=stops, **SEEDED)


def test_a_suffix_makes_the_prompt_that_the_model_was_trained_on(server):
    expected = spelled_out(server, "<|fim_prefix|>a = <|fim_suffix|>;<|fim_middle|>")
    assert answers(server.complete("a = ", suffix=";", **SEEDED)) == answers(expected)
    ollama = server.call(
        "/api/generate", prompt="a = ", suffix=";", stream=False, options={"seed": 1, "num_predict": 12}
    )
    assert ollama["response"] == expected["choices"][0]["text"]
    assert "insert" in server.call("/api/show", model="coder")["capabilities"]
    assert answers(server.complete("a = ", suffix="", **SEEDED)) == answers(server.complete("a = ", **SEEDED))


@pytest.mark.parametrize("path", [INFILL, "/api/generate"])
def test_a_repeat_penalty_counts_64_tokens_as_its_clients_expect(server, path):
    prompt = string.printable + "z!" * 50

    def reply(**window):
        options = {"temperature": 0, "repeat_penalty": 100, **window}
        if path == INFILL:
            return server.call(path, **GAP, prompt=prompt, n_predict=40, **options)["content"]
        options["num_predict"] = 40
        return server.call(path, prompt=prompt, stream=False, options=options)["response"]

    assert reply() == reply(repeat_last_n=64) != reply(repeat_last_n=-1)


def test_a_marker_in_the_code_stays_text(server):
    size = len(ids(server, MARKERS[2], parse_special=False))
    plain, marked = (
        server.complete(text, suffix=";", **SEEDED)["usage"]["prompt_tokens"] for text in ("", MARKERS[2])
    )
    assert marked - plain == size > 1


def test_infill_lays_out_other_files_and_streams(server):
    request = {
        **GAP,
        "prompt": "  ",
        "input_extra": [{"filename": "b.py", "text": "b = 1\n"}],
        "seed": 1,
        "n_predict": 12,
    }
    files = "<|repo_name|>project\n<|file_sep|>b.py\nb = 1\n<|file_sep|>file\n"
    expected = spelled_out(server, files + "<|fim_prefix|>def f():\n  <|fim_suffix|>\nf()<|fim_middle|>")
    whole = server.call(INFILL, **request)
    assert (whole["content"], whole["tokens_evaluated"]) == (
        expected["choices"][0]["text"],
        expected["usage"]["prompt_tokens"],
    )
    stream = server.post(INFILL, {**request, "stream": True}).data.decode()
    *parts, last = [json.loads(event.removeprefix("data: ")) for event in stream.split("\n\n")[:-1]]
    assert "".join(part["content"] for part in parts) == whole["content"] and not any(
        p["stop"] for p in parts
    )
    assert (last["stop"], last["content"], last["stop_type"]) == (True, "", whole["stop_type"])
    some = server.call(INFILL, **GAP, n_predict=0, response_fields=["content", "timings/predicted_n", "none"])
    assert some == {"content": "", "timings/predicted_n": 0}


def test_a_completion_ends_at_the_next_file_and_where_the_editor_asks(server):
    ended = server.call(INFILL, **GAP, logit_bias={ids(server, "<|file_sep|>")[0]: 100}, n_predict=9)
    assert (ended["tokens_predicted"], ended["stop_type"]) == (1, "eos")
    code = {"grammar": r'root ::= "a\n    b\n\n    c\n  d\n"', **GAP}
    for limit, text, reason in [
        ({}, "a\n    b\n\n    c\n  d\n", "eos"),
        ({"n_indent": 4}, "a\n    b\n\n    c\n  ", "limit"),
        ({"t_max_predict_ms": 1e-6}, "a\n", "limit"),
        ({"stop": ["c"]}, "a\n    b\n\n    ", "word"),
    ]:
        reply = server.call(INFILL, **code, **limit)
        assert (reply["content"], reply["stop_type"]) == (text, reason)
    server.wait_until_idle()


@pytest.mark.parametrize(
    "path, body, param",
    [
        (INFILL, {"input_prefix": "a"}, "input_suffix"),
        (INFILL, {**GAP, "input_extra": [{"filename": "a"}]}, "input_extra"),
        (INFILL, {**GAP, "input_suffix": "1 " * 2000}, "prompt"),
        (INFILL, {**GAP, "n": 2}, "n"),
        (COMPLETIONS, {"prompt": [1], "suffix": "a"}, "suffix"),
        (CHAT, {"guided_choice": []}, "guided_choice"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
        (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        (CHAT, {"structured_outputs": {"shema": {}}}, "structured_outputs"),
        (CHAT, {"stop_token_ids": [320]}, "stop_token_ids"),
        (CHAT, {"dry_multiplier": 1, "dry_sequence_breakers": "\n"}, "dry_sequence_breakers"),
        (CHAT, {"xtc_probability": 2}, "xtc_probability"),
    ],
)
def test_a_bad_field_is_named(server, path, body, param):
    assert server.post(path, {"messages": HELLO, **body}).refusal(400)["param"] == param


def test_vllms_constraints(server):
    def texts(**fields):
        return {choice["message"]["content"] for choice in server.chat(seed=1, n=40, **fields)["choices"]}

    choices = ["yes", 'a "b" \\ |', "é\tè\n1", "yes, but"]
    favoured = {"logit_bias": {ids(server, ",")[0]: 0.5}}
    assert (
        texts(guided_choice=choices, **favoured)
        == texts(structured_outputs={"choice": choices}, **favoured)
        == set(choices)
    )
    schema = closed(n={"enum": [1, 2]})
    for form in (schema, json.dumps(schema)):
        assert {json.loads(text)["n"] for text in texts(structured_outputs={"json": form})} == {1, 2}
    assert all(
        re.fullmatch(r"\d\d", text) for text in texts(structured_outputs={"regex": r"\d\d", "json": None})
    )
    assert texts(structured_outputs={"grammar": 'root ::= "a" | "b"'}) == {"a", "b"}
    assert {text[0] for text in texts(structured_outputs={"json_object": True}, max_tokens=1)} == {"{"}


def test_min_tokens_holds_back_every_kind_of_stop(server):
    (end,), (letter,) = ids(server, "<|eot_id|>"), ids(server, "q")

    def length(token, **fields):
        reply = server.complete("a", seed=1, max_tokens=30, logit_bias={token: 100}, **fields)
        assert reply["choices"][0]["finish_reason"] == "stop"
        return reply["usage"]["completion_tokens"]

    for token, fields in [(end, {}), (letter, {"stop_token_ids": [letter]}), (letter, {"stop": "q"})]:
        assert (length(token, **fields), length(token, min_tokens=7, **fields)) == (1, 8)
    assert server.complete("a", regex="ab?", min_tokens=7)["choices"][0]["text"] == "ab"


def test_dry_breaks_a_loop_unless_a_breaker_is_in_it(server):
    request = {"temperature": 0, "max_tokens": 30, "logit_bias": {ids(server, "7")[0]: 30}}

    def run_length(**fields):
        text = server.complete("a", **request, **fields)["choices"][0]["text"]
        return len(text) - len(text.lstrip("7"))

    # After n sevens the next costs 0.5 * 5 ** (n - 3), which passes the bias at 6.
    dry = {"dry_multiplier": 0.5, "dry_base": 5}
    assert run_length(**dry) == 6 and run_length(**dry, dry_allowed_length=5) == 9
    assert (
        run_length()
        == run_length(**dry, dry_sequence_breakers=["7"])
        == run_length(**dry, dry_penalty_last_n=4)
        == 30
    )


def test_xtc_takes_the_least_likely_top_choice_and_repeats_with_its_seed(server):
    bias = {token: 20 for token in ids(server, "123")}
    request = {"logit_bias": bias, "max_tokens": 20, "seed": 1, "logprobs": 0, "xtc_threshold": 0.01}
    scores = {
        digit: server.complete(ids(server, "a" + digit), max_tokens=0, echo=True, logprobs=0)
        for digit in "123"
    }
    scores = {digit: reply["choices"][0]["logprobs"]["token_logprobs"][-1] for digit, reply in scores.items()}
    assert math.exp(min(scores.values()) - max(scores.values())) > 0.05
    always = server.complete(ids(server, "a"), **request, xtc_probability=1, n=8)["choices"]
    assert {choice["text"][0] for choice in always} == {min(scores, key=scores.get)}
    sometimes = answers(server.complete("a", **request, xtc_probability=0.5))
    assert sometimes == answers(server.complete("a", **request, xtc_probability=0.5, n=3))[:1]
    assert sometimes != answers(server.complete("a", **request))


def test_drafts_change_nothing_and_flags_equal_fields(chat_model):
    fields = {"dry_multiplier": 0.3, "dry_base": 1.2, "xtc_probability": 0.3, "xtc_threshold": 0.2}
    flags = [word for key, value in fields.items() for word in ("--" + key.replace("_", "-"), value)]
    request = {"seed": 1, "max_tokens": 80, "min_tokens": 40, "n": 4, "logprobs": 0}
    with Server(chat_model, "-c", 256, "--no-speculation") as plain:
        request["logit_bias"] = {token: 8 for token in ids(plain, "12<|eot_id|>")}
        expected = answers(plain.complete("1212", **request, **fields))
    with Server(chat_model, "-c", 256, "--draft", chat_model, "--draft-min", 4, *flags) as drafting:
        assert answers(drafting.complete("1212", **request)) == expected
        assert 0 < drafting.metric("accepted_tokens_total") < drafting.metric("drafted_tokens_total")


@pytest.mark.skipif(not os.environ.get("INGOT_TRAINED"), reason="opt-in: INGOT_TRAINED is not set")
def test_granite_completes_the_middle_of_a_function():
    prefix = (
        'def total(numbers):\n    """Adds up the numbers."""\n    result = 0\n    for number in numbers:\n'
    )
    suffix = "    return result\n"
    with Server(hub_folder("ibm-granite/granite-4.0-350m"), "-c", 1024) as server:
        (choice,) = server.complete(prefix, suffix=suffix, temperature=0, max_tokens=60)["choices"]
        filled = server.call(INFILL, input_prefix=prefix, input_suffix=suffix, temperature=0, n_predict=60)
        assert choice["finish_reason"] == "stop" and filled["content"] == choice["text"]
        assert choice["text"] == "        result += number\n"
