"""Chat templates against transformers, which renders them with Jinja itself."""

import datetime
import json

import gguf
import pytest
import template_cases as cases
from support import SMOLLM2, hub_folder, ingot, outside_data

EPOCH = 1_720_000_000
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


class FixedClock(datetime.datetime):
    @classmethod
    def now(cls):
        return cls.fromtimestamp(EPOCH, datetime.UTC)


@pytest.fixture(scope="module")
def reference():
    """transformers' prompt for a template and a request, or None if it raises."""
    from transformers import PreTrainedTokenizerBase
    from transformers.utils import chat_template_utils

    tokenizer = PreTrainedTokenizerBase()

    def render(source, request):
        arguments = {key: value for key, value in request.items() if key != "messages"}
        try:
            return tokenizer.apply_chat_template(
                request["messages"], chat_template=source, tokenize=False, **arguments
            )
        except Exception:
            return None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat_template_utils, "datetime", FixedClock)
        yield render


def render(template, request, *options, status=0):
    return ingot(
        "template",
        template,
        *options,
        input=json.dumps(request),
        env={"SOURCE_DATE_EPOCH": EPOCH},
        status=status,
    )


def prompt_or_none(template, request):
    result = render(template, request, status=None)
    assert result.returncode in (0, 1, 2), result.stderr
    assert result.returncode == 0 or (result.stderr and not result.stdout)
    return result.stdout if result.returncode == 0 else None


def test_published_templates(reference):
    paths = sorted(outside_data("templates").glob("*.jinja"))
    assert paths
    for path in paths:
        rendered = 0
        for name, request in cases.requests():
            request = {**request, **SPECIAL_TOKENS}
            expected = reference(path.read_text(), request)
            assert prompt_or_none(path, request) == expected, f"{path.name}: {name}"
            rendered += expected is not None
        assert rendered >= 10, f"{path.name} refuses nearly everything, so little was compared"


def sources(expressions, templates):
    return ["{{ [" + line + "] }}" for line in expressions] + templates


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("source", sources(cases.EXPRESSIONS, cases.TEMPLATES))
def test_language(source, reference, tmp_path):
    path = tmp_path / "case.jinja"
    path.write_bytes(source.encode())
    request = {**HELLO, **cases.VARIABLES}
    assert render(path, request).stdout == reference(source, request)


@pytest.mark.parametrize("source", sources(cases.REFUSED_EXPRESSIONS, cases.REFUSED_TEMPLATES))
def test_what_jinja_refuses(source, reference, tmp_path):
    path = tmp_path / "case.jinja"
    path.write_text(source)
    request = {**HELLO, **cases.VARIABLES}
    assert reference(source, request) is None
    result = render(path, request, status=None)
    assert result.returncode in (1, 2) and "case.jinja: line 1: " in result.stderr


def test_integers_past_64_bits(reference, tmp_path):
    source = (
        "{{ [n, n[0]|string, n|tojson, n|sort, n|max, n[0]|int, n[0]|float, '%d' % n[2],"
        " '{:>45}'.format(n[1]), n[0] == n[1], n[0] in n, n[0] > 1, n[0] is integer, n[0] is float,"
        " n[0] is number, not n[0], n[0] / 2] }}"
    )
    request = {**HELLO, "n": [12345678901234567891, 12345678901234567890, -(2**130), 3]}
    path = tmp_path / "case.jinja"
    path.write_text(source)
    assert render(path, request).stdout == reference(source, request)
    path.write_text("{{ n[0] + 1 }}")
    assert "64 bits" in render(path, request, status=2).stderr


def test_published_templates_mask_control_tokens_in_requests():
    token = "<|smuggled|>"
    tool = json.loads(json.dumps(cases.TOOLS[0]).replace("Where", token).replace("The weather", token))
    calling = cases.call(("get_weather", {"city": token, token: [token]}), reasoning_content=token)
    user, answer = ({"role": role, "content": f" a{token}\n"} for role in ("user", "assistant"))
    for path in sorted(outside_data("templates").glob("*.jinja")):
        found = 0
        for messages in [user, answer, user], [user, calling, cases.result(0, token)]:
            result = render(
                path, {"messages": messages, "tools": [tool], **SPECIAL_TOKENS}, "--json", status=None
            )
            if result.returncode:
                continue
            report = json.loads(result.stdout)
            prompt = bytearray(report["prompt"].encode())
            found += prompt.count(token.encode())
            for start, end in report["from_request"]:
                prompt[start:end] = bytes(end - start)
            assert b"smuggled" not in prompt.lower(), path.name
        assert found >= 3, path.name


def test_long_conversation_with_many_tools(reference):
    turn = [cases.USER, cases.call(cases.WEATHER), cases.result(0, "warm " * 400), cases.ANSWER]
    request = {
        "messages": turn * 100 + [cases.AGAIN],
        "tools": cases.TOOLS * 50,
        "add_generation_prompt": True,
    }
    for name in "google-gemma-4-31B-it", "openai-gpt-oss-120b", "Qwen3.5-4B":
        path = outside_data("templates", f"{name}.jinja")
        assert render(path, request).stdout == reference(path.read_text(), request)


def test_the_step_limit_grows_with_the_request(tmp_path):
    path = tmp_path / "slow.jinja"
    path.write_text("{% set t = 'x' * 100000 %}{% for i in range(2000) if 'y' in t %}{% endfor %}done")
    assert "steps" in render(path, HELLO, status=2).stderr
    assert render(path, {"messages": HELLO["messages"] * 500}).stdout == "done"


def test_real_model_folder(reference):
    folder = hub_folder(SMOLLM2)
    source = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    assert render(folder, HELLO).stdout == reference(source, {**HELLO, "add_generation_prompt": True})
    assert ingot("template", folder, "--source").stdout == source


def write_vocabulary(path, templates):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>"])
    writer.add_token_scores([0.0] * 3)
    writer.add_token_types([2, 3, 3])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    if templates:
        writer.add_chat_template(templates)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def test_gguf_with_named_templates(tmp_path):
    named = {"default": "{{ bos_token }}{{ mood }}{{ eos_token }}", "tool_use": "{{ tools | length }} tools"}
    model = write_vocabulary(tmp_path / "m.gguf", [{"name": k, "template": v} for k, v in named.items()])
    assert render(model, {**HELLO, "mood": "calm"}).stdout == "<s>calm</s>"
    assert render(model, {**HELLO, "chat_template_kwargs": {"mood": "glad"}}).stdout == "<s>glad</s>"
    assert render(model, {**HELLO, "tools": cases.TOOLS}).stdout == "2 tools"


def test_model_without_a_template(tmp_path):
    assert (
        "has no chat template" in render(write_vocabulary(tmp_path / "m.gguf", None), HELLO, status=1).stderr
    )


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({}, "messages must be an array"),
        ({"messages": ["Hi"]}, "messages[0] must be an object"),
        ({**HELLO, "tools": {}}, "tools must be an array"),
        ({**HELLO, "add_generation_prompt": "yes"}, "true or false"),
        ({**HELLO, "chat_template_kwargs": 1}, "must be an object"),
        ({**HELLO, "add_generation_prompt": True, "continue_final_message": True}, "choose one"),
        (HELLO, "line 2: Roles must alternate"),
    ],
)
def test_refused_requests(request_, words, tmp_path):
    path = tmp_path / "strict.jinja"
    path.write_text("a\n{{ raise_exception('Roles must alternate') }}")
    assert words in render(path, request_, status=2).stderr
