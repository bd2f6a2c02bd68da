"""`ingot run` and the C library."""

import re
import shutil
import signal
import struct
import time

import gguf
import pytest
from convert_support import bf16_folder, edit_json
from support import INGOT, SMOLLM2, hub_folder, ingot, tool
from terminal import CTRL_C, Terminal

SPEED = re.compile(r"prompt: (\d+) tokens(?: \((\d+) cached\))?, [\d.]+ tokens/s; reply: (\d+) tokens")
QUESTION = "What is the capital of France?"


def counts(stderr):
    """For each reply: the prompt's tokens, those that were cached, and the reply's."""
    return [tuple(int(number or 0) for number in match) for match in SPEED.findall(stderr)]


def converted(folder, path, quant):
    ingot("convert", folder, "-q", quant, "-o", path)
    return path


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return converted(bf16_folder(folder / "hf"), folder / "tiny.gguf", "q8_0")


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    return converted(hub_folder(SMOLLM2), tmp_path_factory.mktemp("smollm2") / "model.gguf", "bf16")


def test_greedy_replies_are_those_of_transformers(smollm2):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)  # its threads spin, which crawls on a busy machine
    tokenizer = AutoTokenizer.from_pretrained(hub_folder(SMOLLM2))
    model = AutoModelForCausalLM.from_pretrained(hub_folder(SMOLLM2), dtype=torch.float32)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    for text, penalty, options in [
        (chat, 1.0, ["--system", "Be brief.", "-p", QUESTION]),
        ("one two one two one two", 3.0, ["--raw", "-p", "one two one two one two"]),
    ]:
        prompt = tokenizer(text, return_tensors="pt")
        size = prompt.input_ids.shape[1]
        reply = model.generate(**prompt, max_new_tokens=10, do_sample=False, repetition_penalty=penalty)[
            0, size:
        ]
        result = ingot("run", smollm2, *options, "--temp", 0, "-n", 10, "--repeat-penalty", penalty)
        assert result.stdout.rstrip("\n") == tokenizer.decode(reply, skip_special_tokens=True).rstrip("\n")
        assert counts(result.stderr) == [(size, 0, len(reply))]


def test_the_library_chats_and_continues(smollm2):
    header, *lines = tool("library_client", smollm2, "The capital of France is").stdout.splitlines()
    chat, whole, stopped = (line.split("\t") for line in lines)
    assert header == "5 of 512"
    assert "Paris" in chat[0] and chat[0] != whole[0]
    assert whole[0].startswith(" Paris") and whole[2] == "0"
    assert stopped[1:4] == ["callback", "4", "2"] and whole[0].startswith(stopped[0])
    assert "missing.gguf" in tool("library_client", "./missing.gguf", "", status=1).stderr


def test_the_library_drafts_unless_told_not_to(smollm2, tiny):
    def replies(*options):
        lines = tool("library_client", smollm2, QUESTION, *options).stdout.splitlines()
        return [line.split("\t") for line in lines[1:3]]

    drafted, plain = replies(smollm2), replies(tiny, "plain")
    assert [reply[:4] for reply in drafted] == [reply[:4] for reply in plain]
    assert 0 < int(drafted[0][5]) <= int(drafted[0][4]) and plain[0][4:] == plain[1][4:] == ["0", "0"]
    assert "the same tokenizer" in tool("library_client", smollm2, QUESTION, tiny, status=1).stderr


def test_a_model_that_drafts_for_itself_is_always_right(tiny):
    flags = ["--draft", tiny, "--spec-type", "draft-simple", "--draft-min", 3, "--draft-max", 3]
    result = ingot("run", tiny, "-p", "Hi", "-n", 21, "--ignore-eos", "--temp", 1, *flags)
    assert "15 of 15 drafted tokens accepted" in result.stderr


def test_a_seed_fixes_the_reply_whatever_computes_it(tiny, tmp_path):
    def reply(*options, seed=5):
        result = ingot(
            "run", tiny, "-f", "-", "-n", 80, "--ignore-eos", "-s", seed, *options, input="Hi! " * 60
        )
        ((prompt, cached, _),) = counts(result.stderr)
        return result.stdout, prompt - cached

    text, computed = reply("-t", 1)
    assert reply(seed=6)[0] != text
    assert reply("-t", 2, "-b", 7, "--no-prefix-cache") == (text, computed)
    assert reply("--cache-dir", tmp_path) == (text, computed)
    assert reply("--cache-dir", tmp_path) == (text, 1)
    assert reply("--cache-dir", tmp_path, "--kv-type", "q8_0")[1] == computed
    stop = text[20:24]
    assert reply("--stop", stop)[0].rstrip("\n") == text[: text.index(stop)].rstrip("\n")


def test_piped_lines_are_turns_of_one_chat(tiny):
    result = ingot("run", tiny, "-n", 4, input="one\r\n\ntwo\\\nlines\n/clear\none\n/exit\nnever")
    first, second, again = counts(result.stderr)
    assert second[1] >= first[0] and second[0] > second[1]
    assert again[:2] == (first[0], first[0] - 1)


def test_piped_turns_as_editors_save_them(tiny):
    def sizes(data):
        return counts(ingot("run", tiny, "-n", 2, "--temp", 0, input=data).stderr)

    assert sizes("one\r\ntwo\r\n".encode("utf-8-sig")) == sizes("one\ntwo\n") != []
    assert "is UTF-16" in ingot("run", tiny, input="one\n".encode("utf-16"), status=1).stderr


def test_bos_comes_once_and_spelled_control_tokens_stay_text(tiny):
    def size(*options):
        return counts(ingot("run", tiny, "-n", 0, *options).stderr)[0][0]

    assert size("-p", "<|eot_id|>") > size("-p", "") + 1
    rendered = "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nhi<|eot_id|>"
    rendered += "<|start_header_id|>assistant<|end_header_id|>\n\n"
    assert size("--raw", "-p", rendered) == size("-p", "hi")


def test_a_model_without_a_template_continues_text(tmp_path):
    folder = bf16_folder(tmp_path / "hf")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    model = converted(folder, tmp_path / "base.gguf", "q8_0")
    options = ["-p", "hi", "-n", 5, "-s", 1]
    assert ingot("run", model, *options).stdout == ingot("run", model, "--raw", *options).stdout
    assert "no chat template" in ingot("run", model, "--system", "x", *options, status=2).stderr
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}{{ messages[1].content }}")
    own = ingot(
        "run", model, "--chat-template-file", tmp_path / "own.jinja", "--system", "1", "-p", "23", "-n", 0
    )
    assert counts(own.stderr) == [(3, 0, 0)]


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--raw", "-p", "1" * 100, "-c", 64], 2, "maximum context length is 64"),
        (["-p", "a", "-f", "b"], 2, "not both"),
        (["-f", "missing.txt"], 1, "missing.txt"),
        (["-p", "a", "--stop", ""], 2, "stop string"),
        (["-p", "a", "-c", 64, "--ignore-eos"], 0, "context of 64 tokens is full"),
    ],
)
def test_limits_and_mistakes_are_explained(tiny, options, status, words):
    assert words in ingot("run", tiny, *options, status=status).stderr


@pytest.mark.parametrize("rows", [300, 340])
def test_a_tokenizer_that_does_not_fit_the_embedding_is_refused(rows, tiny, tmp_path):
    entry = b"token_embd.weight" + struct.pack("<IQ", 2, 256)
    changed = tiny.read_bytes().replace(entry + struct.pack("<Q", 320), entry + struct.pack("<Q", rows))
    (tmp_path / "odd.gguf").write_bytes(changed + bytes(1 << 16))
    refusal = ingot("run", tmp_path / "odd.gguf", "-p", "hi", "-n", 1, status=1).stderr
    assert f"odd.gguf: the tokenizer has 320 tokens but the embedding has {rows}" in refusal


@pytest.mark.parametrize("options", [[], ["--repeat-penalty", 1.1]])
def test_a_model_that_computes_nan_is_reported(options, tiny, tmp_path):
    damaged = shutil.copy(tiny, tmp_path)
    norm = next(t for t in gguf.GGUFReader(damaged, "r+").tensors if t.name == "output_norm.weight")
    norm.data[:] = float("nan")
    result = ingot("run", damaged, "--device", "cpu", "-p", "hi", "-n", 4, *options, status=1)
    assert "computes NaN" in result.stderr and not result.stdout.strip()


def test_ctrl_c_ends_a_reply_or_a_line_but_not_the_chat(tiny):
    with Terminal(INGOT, "run", tiny, "--ignore-eos", "-c", 8192, "-s", 1) as chat:

        def interrupted_reply(keys):
            chat.type(keys)
            chat.expect("héllo.{100}")
            chat.type(CTRL_C)
            return counts(chat.expect("prompt: .*> ").group().decode(errors="replace"))[0]

        chat.expect("leaves.*> ")
        prompt, _, reply = interrupted_reply("héllo\n")
        assert prompt + reply < 8192
        chat.type("never sent")
        chat.expect("sent")
        time.sleep(0.5)  # libedit misses a signal that comes between two reads
        chat.type(CTRL_C)
        chat.expect("> ")
        chat.type("/clear\n")
        chat.expect("/clear.*> ")
        up = "\x1b[A"
        assert interrupted_reply(up + up + "\n")[:2] == (prompt, prompt - 1)
        chat.type("\x04")
        assert chat.process.wait(60) == 0


def test_ctrl_c_while_the_terminal_takes_no_output(tiny):
    with Terminal(INGOT, "run", tiny, "--ignore-eos", "-c", 8192, "-s", 1) as chat:
        chat.expect("leaves.*> ")
        chat.type("héllo\n")
        chat.expect("héllo.{100}")
        chat.type("\x13")  # Ctrl-S
        time.sleep(0.3)
        chat.process.send_signal(signal.SIGINT)
        time.sleep(0.1)
        chat.type("\x11")  # Ctrl-Q
        chat.expect("prompt: .*> ")
        chat.type("/exit\n")
        assert chat.process.wait(60) == 0


def test_a_turn_that_is_too_long_is_dropped_at_a_terminal(tiny):
    with Terminal(INGOT, "run", tiny, "-c", 64, "-n", 1) as chat:
        chat.expect("leaves.*> ")
        chat.type("1" * 70 + "\n")
        chat.expect("context length is 64.*/clear.*> ")
        chat.type("hi\n")
        chat.expect("reply: 1 tokens")
