"""A model's files are overwritten or replaced while it is served, and errors name no path of the server's."""

import os
import shutil
from contextlib import contextmanager

import pytest
from agents import MESSAGES, RESPONSES
from gguf import GGUFReader
from pictures import data_url, encoded, picture
from serving import CHAT, COMPLETIONS, HELLO, PATIENCE, Server, answers, random_tokens
from support import FIXTURES, ingot

FLAGS = ["-c", 512, "--pool-tokens", 512]
REQUEST = {"prompt": random_tokens(1, 200), "temperature": 0, "max_tokens": 4, "logprobs": 1}
OTHER_REQUEST = {**REQUEST, "prompt": random_tokens(2, 200)}
LOOK = [{"role": "user", "content": [{"type": "image_url", "image_url": data_url(encoded(picture(40, 40)))}]}]


def fine_tuned(path):
    """The bytes of a valid file of the same size, whose last tensor has other values."""
    data, last = bytearray(path.read_bytes()), GGUFReader(path).tensors[-1]
    for at in range(last.data_offset, last.data_offset + last.n_bytes, 2):
        data[at] ^= 1
    return data


def copy_over(path):
    path.write_bytes(fine_tuned(path))


def copy_over_keeping_times(path):
    before = path.stat()
    copy_over(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


def assert_overwritten(reply, folder):
    assert reply.status == 500 and b"overwritten" in reply.data, reply.data[:300]
    assert folder.name.encode() not in reply.data and b".gguf" not in reply.data


@contextmanager
def failing_server(*arguments):
    """One whose backend may fail, so that it ends with status 1. It must not die of a signal."""
    with Server(*arguments) as server:
        yield server
        server.terminate()
        assert server.process.wait(PATIENCE) in (0, 1)
        server.kill()


@pytest.fixture
def model(chat_model, tmp_path):
    return shutil.copy(chat_model, tmp_path / "my: model.gguf")


@pytest.mark.parametrize("damage", [copy_over, copy_over_keeping_times, truncate])
def test_an_overwritten_model_gives_an_error_and_saves_nothing_wrong(chat_model, model, tmp_path, damage):
    cache = ["--cache-dir", tmp_path / "states"]
    with failing_server(model, *FLAGS, *cache) as server:
        first = answers(server.complete(**REQUEST))
        damage(model)
        for request in (OTHER_REQUEST, REQUEST):
            assert_overwritten(server.post(COMPLETIONS, request), tmp_path)
        assert server.get("/health").status == 503 and str(model) in server.log
    with Server(chat_model, *FLAGS, *cache) as server:
        assert server.complete(**OTHER_REQUEST)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert answers(server.complete(**REQUEST)) == first


def test_a_model_that_is_renamed_over_goes_on_as_it_was_loaded(model, tmp_path):
    with Server(model, *FLAGS) as server:
        first = answers(server.complete(**REQUEST))
        (tmp_path / "new").write_bytes(fine_tuned(model))
        for change in (
            lambda: model.chmod(0o400),
            lambda: os.link(model, tmp_path / "link"),
            lambda: (tmp_path / "new").rename(model),
        ):
            change()
            assert answers(server.complete(**REQUEST)) == first


@pytest.mark.parametrize("damage", [copy_over, truncate])
def test_later_parts_drafts_and_projectors_are_watched_too(chat_folder, chat_model, model, tmp_path, damage):
    ingot("convert", chat_folder, "-q", "q8_0", "--split-max-tensors", 8, "-o", tmp_path / "parts.gguf")
    first, *_, last = sorted(tmp_path.glob("parts-*"))
    tower = shutil.copy(FIXTURES / "mmproj-tiny-f16.gguf", tmp_path / "mmproj.gguf")
    for file, arguments, messages in [
        (last, [first], HELLO),
        (model, [chat_model, "--draft", model], HELLO),
        (tower, [FIXTURES / "tiny-q8_0.gguf", "--mmproj", tower], LOOK),
    ]:
        with failing_server(*arguments, "--pool-tokens", 512) as server:
            damage(file)
            assert_overwritten(server.post(CHAT, {"messages": messages, "max_tokens": 16}), tmp_path)


def generating_requests():
    for stream in (False, True):
        yield CHAT, {"messages": HELLO, "max_tokens": 1, "stream": stream}
        yield MESSAGES, {"messages": HELLO, "max_tokens": 1, "stream": stream}
        yield RESPONSES, {"input": "Hello", "max_output_tokens": 1, "stream": stream}


@pytest.mark.parametrize("fault", ["template", "load", "backend"])
def test_no_dialect_tells_a_path(chat_model, model, tmp_path, fault):
    (tmp_path / "t.jinja").write_text("{{ 1 + messages }}")
    arguments, words = {
        "template": ([model, "-a", "m", "--chat-template-file", tmp_path / "t.jinja"], b"t.jinja"),
        "load": ([chat_model, model, "-a", "first", "-a", "m"], b"could not be loaded"),
        "backend": ([model, "-a", "m"], b"overwritten"),
    }[fault]
    with failing_server(*arguments, *FLAGS) as server:
        if fault != "template":
            truncate(model)
        for path, body in generating_requests():
            data = server.post(path, {**body, "model": "m"}).data
            assert words in data and tmp_path.name.encode() not in data, path
        for path in ("/v1/models", "/metrics", "/health", "/tokenizer_info"):
            assert tmp_path.name.encode() not in server.get(path).data
