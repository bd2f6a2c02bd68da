"""The forms that a corpus comes in. A teacher stores its corpus's tokens, so it shows how one was read."""

import gzip
import json
from functools import partial

import pytest
from convert_support import bf16_folder, convert, stored_tensors
from measure_support import Teacher, measure, prose
from support import ingot
from tokenizers import Tokenizer

START, END = "<|begin_of_text|>", "<|eot_id|>"
UNWRITTEN = "<|end_header_id|>"  # a control token that no template here writes
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}={{ c.function.arguments.a }}{% endfor %}"
TURNS = "{% for m in messages %}TURN{% endfor %}"
TEMPLATES = {
    "chatml": TURNS.replace("TURN", START + "{{ m.role + '\n' + m.content }}" + CALLS + END + "\n"),
    "bos": START + TURNS.replace("TURN", "[{{ m.role }}] {{ m.content }}" + END),
    "words": TURNS.replace("TURN", "### {{ m.role }}:\n{{ m.content }}{{ eos_token }}\n"),
}
PAIRS = [(prose(4, seed), f"{prose(12, seed + 10)} {UNWRITTEN} é") for seed in range(4)]
TEXTS = [answer for _, answer in PAIRS]


def chat(*turns, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(roles, turns, strict=True)]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def parts(text):
    return [{"type": "image_url", "image_url": {"url": "x"}}, {"type": "text", "text": text}]


CHATS = [{"messages": chat(*pair)} for pair in PAIRS]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("corpus")
    model = convert(bf16_folder(home / "source", num_hidden_layers=1), home / "bf16.gguf", "bf16")
    ingot("patch", model, "--remove", "tokenizer.chat_template", "-o", home / "none.gguf")
    start = Tokenizer.from_file(str(home / "source" / "tokenizer.json")).token_to_id(START)
    for name, template in TEMPLATES.items():
        settings = f"tokenizer.chat_template={template}", f"tokenizer.ggml.bos_token_id={start}"
        settings += (f"tokenizer.ggml.add_bos_token=bool:{name != 'chatml'}",)
        ingot("patch", model, *(f"--set={setting}" for setting in settings), "-o", home / f"{name}.gguf")
    return home


def read(home, content, name="c.jsonl", template="chatml", status=0):
    (home / name).write_bytes(content)
    words = "teacher", home / f"{template}.gguf", "--corpus", home / name, "--force", "-o", home / "t"
    result = measure(*words, cache=home, status=status)
    return result.stderr if status else Teacher.read(home / "t").passages


def render(home, template, record):
    request = json.dumps(record | {"add_generation_prompt": False})
    return ingot("template", home / f"{template}.gguf", input=request).stdout


CHAT_FORMS = {
    "sharegpt": lambda q, a: {"conversations": chat(q, a, keys=("from", "value"), roles=("human", "gpt"))},
    "conversations": lambda q, a: {"conversations": chat(q, a), "messages": None, "tools": ""},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "completion of messages": lambda q, a: {"prompt": chat(q, a)[:1], "completion": chat(q, a)[1:]},
    "parts": lambda q, a: {"messages": chat(parts(q), parts(a))},
    "bare": chat,
}


@pytest.mark.parametrize("form", CHAT_FORMS)
def test_each_form_of_chat_equals_its_messages(home, form):
    expected, records = read(home, lines(CHATS)), [CHAT_FORMS[form](*pair) for pair in PAIRS]
    assert len(expected) == len(PAIRS)
    assert read(home, lines(records)) == expected
    assert read(home, json.dumps(records, indent=1).encode(), "c.json") == expected


def test_the_other_members_of_alpaca_and_sharegpt(home):
    roles = "system", "user", "assistant", "user", "assistant"
    expected = read(home, lines([{"messages": chat("s", "a", "b", "do\n\nthis", "done", roles=roles)}]))
    alpaca = {"system": "s", "history": [["a", "b"]], "instruction": "do", "input": "this", "output": "done"}
    assert read(home, lines([alpaca])) == expected
    turns = chat(
        "a", "b", "do\n\nthis", "done", keys=("from", "value"), roles=("Human", "gpt", "User", "ASSISTANT")
    )
    assert read(home, lines([{"system": "s", "conversations": turns}])) == expected


def test_tool_calls_with_null_content(home):
    tokenizer = Tokenizer.from_file(str(home / "source" / "tokenizer.json"))
    turns = zip(["user", "assistant", "tool"], ["q", "f=7", "r"], strict=True)
    expected = tokenizer.encode("".join(f"{START}{role}\n{text}{END}\n" for role, text in turns)).ids
    call = {"name": "f", "arguments": '{"a": 7}'}
    openai = chat("q", None, "r", roles=("user", "assistant", "tool"))
    openai[1]["tool_calls"] = [{"type": "function", "function": call}]
    roles = "human", "function_call", "observation"
    sharegpt = chat("q", json.dumps(call), "r", keys=("from", "value"), roles=roles)
    for record in {"messages": openai}, {"conversations": sharegpt}:
        [(tokens, _)] = read(home, lines([record]))
        assert tokens == expected


def test_each_form_of_text_and_gzip(home):
    records = [{"text": text} for text in TEXTS]
    expected = read(home, lines(records))
    assert read(home, lines([{"text": None}, *records, {"text": ""}, None])) == expected
    assert read(home, json.dumps(TEXTS, indent=1).encode(), "c.json") == expected
    assert read(home, gzip.compress(lines(TEXTS)), "c.jsonl.gz") == expected
    assert read(home, gzip.compress(lines(records[:1])) + gzip.compress(lines(records[1:])), "c") == expected
    assert read(home, gzip.compress(TEXTS[0].encode("utf-16")), "c.txt.gz") == read(home, lines(records[:1]))


def test_without_a_template_a_pair_is_plain_text(home):
    plain = partial(read, home, template="none")
    assert plain(lines([{"prompt": "One, ", "completion": "two."}])) == plain(b"One, two.", "c.txt")
    assert "template" in plain(lines(CHATS), status=1)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_rendered_chat_equals_its_messages(home, template):
    chats = [{"messages": chat(prose(3, q), q, a, roles=("system", "user", "assistant"))} for q, a in PAIRS]
    rendered = [render(home, template, record) for record in chats]
    here = partial(read, home, template=template)
    expected = here(lines(chats))
    assert here(lines({"text": text} for text in rendered)) == expected
    assert here(lines({"prompt": text[:-40], "completion": text[-40:]} for text in rendered)) == expected
    assert here("\n".join(rendered).encode(), "c.txt") == expected
    other_bos = [text.removeprefix(START) if template == "bos" else START + text for text in rendered]
    assert here(lines({"text": text.strip()} for text in other_bos)) == expected


def test_a_text_that_only_mentions_a_control_token_stays_text(home):
    end = Tokenizer.from_file(str(home / "source" / "tokenizer.json")).token_to_id(END)
    for template in TEMPLATES:
        [(tokens, _)] = read(home, f"users write {START}user and {END}".encode(), "c.txt", template)
        assert end not in tokens


def test_a_rendered_chat_calibrates_as_its_messages_do(home, tmp_path):
    model, rendered = home / "chatml.gguf", [{"text": render(home, "chatml", record)} for record in CHATS]
    made = []
    for records in CHATS, rendered:
        (tmp_path / "c.jsonl").write_bytes(lines(records))
        text = "--corpus", tmp_path / "c.jsonl"
        measure("imatrix", model, *text, "-c", 64, "-o", tmp_path / "i.gguf", cache=home)
        measure("convert", model, *text, "-q", "q4_0", "--calibrate", "-o", tmp_path / "m.gguf", cache=home)
        made.append([stored_tensors(tmp_path / name) for name in ("i.gguf", "m.gguf")])
    assert made[0] == made[1]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("train", b"PAR1\x15\x04\x15\xe0PAR1", "is a Parquet file"),
        ("c.jsonl.zst", b"\x28\xb5\x2f\xfd\x00", "zstd"),
        ("c.jsonl.gz", gzip.compress(lines(CHATS))[:-20], "cut short"),
        ("c.json", b'[\n{"text": "a"},\n{"text": }\n]', "line 3"),
        ("c.jsonl", b'{"messages": [{"content": "a"}]}', 'message 1 has no "role"'),
        ("c.jsonl", b'{"text": null}', "holds no text"),
    ],
    ids=["parquet", "zstd", "gzip", "array", "role", "null"],
)
def test_what_cannot_be_read_is_named(home, name, content, words):
    message = read(home, content, name, status=1)
    assert f"{name}: " in message and words in message
