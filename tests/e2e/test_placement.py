"""Dividing a model between the CPU and a GPU, and a GPU's failure, with tests/fake_gpu for the GPU."""

import json
import re

import pytest
from convert_support import convert, make_model
from serving import COMPLETIONS, CONTEXT, PATIENCE, Server
from support import BUILD, ingot

LAYERS = 7
FAKE = {"LD_LIBRARY_PATH": str(BUILD / "tests" / "fake_gpu_libraries")}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("placement")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": LAYERS, "vocab_size": 320}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": CONTEXT}
    make_model.make_model(folder / "source", "smollm2-135m", **sizes, **heads)
    return convert(folder / "source", folder / "model.gguf", "q8_0")


def bench(model, free, *flags, **options):
    arguments = ["-p", 4, "-n", 0, "-r", 1, "-t", 1, "--no-ceilings", "--json", "--pool-tokens", 128, *flags]
    return ingot("bench", model, *arguments, env=FAKE | {"FAKE_GPU_BYTES": free}, **options)


def gpu_layers(result):
    found = re.search(r"fake layers=(\d+)", json.loads(result.stdout)["profile"])
    return int(found[1]) if found else 0


@pytest.mark.parametrize("room", range(LAYERS + 2))
def test_the_gpu_takes_as_many_layers_as_fit(model, room):
    assert gpu_layers(bench(model, 128 * room + 127)) == min(room, LAYERS)


@pytest.mark.parametrize(("flag", "expected"), [(3, 3), (99, LAYERS), (0, 0), (-1, LAYERS)])
def test_gpu_layers_sets_the_number(model, flag, expected):
    assert gpu_layers(bench(model, 10**6, "-ngl", flag)) == expected


def test_what_was_demanded_and_cannot_fit_is_refused(model):
    assert re.search(r"1 of the 7 .* 128 B.* 100 B", bench(model, 100, "--device", "cuda", status=1).stderr)
    assert re.search(r"5 of the 7 .* 640 B.* 600 B", bench(model, 600, "-ngl", 5, status=1).stderr)


def test_the_context_shrinks_before_layers_leave_and_the_text_stays_the_same(model):
    def generate(*flags, free=0):
        arguments = ["--raw", "-p", "hello", "-n", 20, "--temp", 0, "-t", 1, *flags]
        return ingot("run", model, *arguments, env=FAKE | {"FAKE_GPU_BYTES": free})

    shrunk, divided = generate(free=LAYERS * 40000), generate(free=3 * 8192)
    assert "context is 32768" in shrunk.stderr and "on the CPU" not in shrunk.stderr
    assert "context is 8192" in divided.stderr and "3 layers run on the GPU and 4" in divided.stderr
    assert shrunk.stdout == divided.stdout == generate("--device", "cpu").stdout


@pytest.mark.parametrize("drafts", [False, True])
def test_a_pool_planned_from_host_memory_does_not_push_layers_off_the_gpu(model, drafts):
    flags = ["--draft", model] if drafts else []
    with Server(
        model, "-c", 512, "--memory-budget", "1G", *flags, env=FAKE | {"FAKE_GPU_BYTES": "4000"}
    ) as server:
        assert server.complete("hello", max_tokens=2)["choices"]
        assert "on the CPU" not in server.log


def test_a_fault_fails_the_request_and_ends_the_server(model):
    with Server(model, "-c", 512, env=FAKE | {"FAKE_GPU_FAULT_AT": "10"}) as server:
        reply = server.post(COMPLETIONS, {"prompt": "hello", "max_tokens": 50, "ignore_eos": True})
        assert "the fake GPU failed" in reply.refusal(500)["message"]
        assert server.process.wait(PATIENCE) == 1
        server.kill()


@pytest.mark.parametrize(
    ("name", "asked", "note"),
    [("gemma4-small", 1, "4 layers run on the GPU and 2"), ("qwen3.5", 2, "2 layers run on the GPU and 2")],
)
def test_a_model_is_divided_only_where_the_stream_is_all_that_crosses(name, asked, note, saved):
    """Gemma 4's last two layers read the caches of the two before them."""
    arguments = ["run", saved(name)[1], "--raw", "-p", "hello " * 9, "-n", 20, "--temp", 0, "-t", 1]
    divided = ingot(*arguments, "-ngl", asked, env=FAKE)
    assert note in divided.stderr and divided.stdout == ingot(*arguments, "--device", "cpu").stdout
