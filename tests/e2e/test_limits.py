"""Input past the limits of docs/limits.md is refused by name, in little memory and processor time."""

import json
import resource
import shutil
import struct
import zlib

import pytest
from serving import CHAT, HELLO, Server
from support import FIXTURES, ingot

MODEL = FIXTURES / "tiny-q8_0.gguf"
CAP = 256 << 20
REQUEST = json.dumps({"messages": HELLO})


def refused(words, *args, **options):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    result = ingot(*args, status=None, preexec_fn=cap, **options)
    assert result.returncode in (1, 2) and words in result.stderr, result.stderr[-1000:]


def hollow(path, size, start=b""):
    """A large file that takes no disk."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def test_the_cap_holds(tmp_path):
    refused("out of memory", "tokenize", MODEL, "-f", hollow(tmp_path / "a.txt", 1 << 29))


@pytest.mark.parametrize(
    ("limit", "args"),
    [
        (1 << 30, ["tokenize", MODEL, "-f"]),
        (1 << 30, ["imatrix", MODEL, "-t", 1, "--corpus"]),
        (256 << 20, ["run", MODEL, "-t", 1, "-f"]),
        (256 << 20, ["grammar", "--schema"]),
        (16 << 20, ["grammar", "--grammar-file"]),
        (1 << 20, ["template"]),
    ],
)
def test_files(tmp_path, limit, args):
    refused(
        f"limit of {limit} bytes", *args, hollow(tmp_path / "a.jinja", limit + 1), input=REQUEST, cwd=tmp_path
    )


def test_a_json_file_of_countless_small_values(tmp_path):
    (tmp_path / "config.json").write_text('{"a": [' + "{}," * 8_000_000 + "{}]}")
    refused("more than the limit of 16000000 values", "info", tmp_path)


def gguf_header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest + bytes(64)


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("words", "header"),
    [
        ("past the end", gguf_header(1 << 60, 0)),
        ("past the end", gguf_header(0, 1 << 60)),
        ("past the end", gguf_header(0, 1, KEY + struct.pack("<IQ", 8, 1 << 40))),
        ("past the end", gguf_header(0, 1, KEY + struct.pack("<IIQ", 9, 8, 1 << 40))),
        ("GGUF allows 4", gguf_header(1, 0, KEY + struct.pack("<I", 5))),
        ("but the file has", gguf_header(1, 0, KEY + struct.pack("<IQIQ", 1, 1 << 40, 0, 0))),
    ],
    ids=["tensors", "keys", "string", "array", "dimensions", "size"],
)
def test_gguf_counts(tmp_path, words, header):
    (tmp_path / "a.gguf").write_bytes(header)
    refused(words, "info", tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("num_hidden_layers", 512),
        ("hidden_size", 1 << 18),
        ("head_dim", 512),
        ("vocab_size", 1 << 22),
        ("max_position_embeddings", 1 << 24),
    ],
)
def test_model_sizes(chat_folder, tmp_path, key, limit):
    config = json.loads((chat_folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {key: limit + 2}))
    refused(f"to {limit}", "convert", tmp_path, "-o", tmp_path / "a.gguf")


def test_safetensors_and_tokenizers(chat_folder, tmp_path):
    folder = shutil.copytree(chat_folder, tmp_path / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in [{"zz": 1 << 22}, {"z" * 4097: 300}]:
        model = tokenizer["model"] | {"vocab": tokenizer["model"]["vocab"] | token}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
        refused("0 to 4194303 and a text of at most 4096", "convert", folder, "-o", tmp_path / "a.gguf")
    hollow(folder / "model.safetensors", 1 << 30, struct.pack("<Q", 100_000_001) + b"{")
    refused("limit of 100000000 bytes", "convert", folder, "-o", tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("words", "source"),
    [
        ("nest", "{{ " + "(" * 1000 + " }}"),
        ("nest", "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"),
        ("steps", "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"),
        ("range", "{{ range(10 ** 12) }}"),
        ("MiB", "{{ 'a' * 10 ** 12 }}"),
        ("steps", "{{ [1] * 10 ** 12 }}"),
    ],
    ids=["brackets", "calls", "steps", "range", "string", "list"],
)
def test_templates(tmp_path, words, source):
    (tmp_path / "a.jinja").write_text(source)
    refused(words, "template", tmp_path / "a.jinja", input=REQUEST)


@pytest.mark.parametrize(
    ("words", "flag", "source"),
    [
        ("128 levels", "--schema", "[" * 1_000_000),
        ("too complex", "--schema", json.dumps({"type": "string", "pattern": "^(a|b)*a(a|b){40}$"})),
        ("nest", "--grammar-file", "root ::= " + "(" * 100_000),
    ],
    ids=["json", "pattern", "gbnf"],
)
def test_grammars(tmp_path, words, flag, source):
    (tmp_path / "a").write_text(source)
    refused(words, "grammar", flag, tmp_path / "a")


def test_pixels(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + bytes(8)))
    refused(
        "60000 x 60000", "run", MODEL, "-t", 1, "--pool-tokens", 256, "-p", "a", "--image", tmp_path / "a.png"
    )


def test_requests():
    chat, sizes = {"messages": HELLO}, ["--pool-tokens", 1024, "--parallel", 2]
    tools = [{"type": "function", "function": {"name": f"f{i}"}} for i in range(1025)]
    with Server(MODEL, *sizes, launcher=["prlimit", f"--data={CAP}"]) as server:
        assert server.request("POST", CHAT, headers={"Content-Length": 1 << 40}).status == 413
        for words, body in [
            ("128 levels", b"[" * 7_000_000),
            ("context", {"messages": [{"role": "user", "content": "a " * 1_000_000}]}),
            ("1024", chat | {"tools": tools}),
            ("64", chat | {"stop": ["a"] * 65}),
            ("128", chat | {"n": 1 << 30}),
            ("20", chat | {"logprobs": True, "top_logprobs": 21}),
        ]:
            reply = server.post(CHAT, body)
            assert reply.status == 400 and words in reply.json["error"]["message"], reply.data
        assert server.post(CHAT, chat | {"max_tokens": 1}).status == 200
