"""Dividing a model between the CPU and a GPU, and a GPU's failure, with tests/fake_gpu for the GPU."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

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


def bench(model, free, *flags, extra=None, **options):
    arguments = ["-p", 4, "-n", 0, "-r", 1, "-t", 1, "--no-ceilings", "--json", "--pool-tokens", 128, *flags]
    return ingot("bench", model, *arguments, env=FAKE | {"FAKE_GPU_BYTES": free} | (extra or {}), **options)


def gpu_layers(result):
    found = re.search(r"fake layers=(\d+)", json.loads(result.stdout)["profile"])
    return int(found[1]) if found else 0


def offloaded(result):
    return {
        kind: int(count) for kind, count in re.findall(r"the (\w+) of (\d+) of \d+ layers", result.stderr)
    }


@pytest.mark.parametrize("room", range(LAYERS + 2))
def test_the_gpu_takes_as_many_layers_as_fit(model, room):
    assert gpu_layers(bench(model, 128 * room + 127)) == min(room, LAYERS)


@pytest.mark.parametrize(("flag", "held"), [(3, 3), (99, LAYERS), (-1, LAYERS)])
def test_gpu_layers_sets_the_layers_whose_weights_the_gpu_holds(model, flag, held):
    result = bench(model, 10**6, "-ngl", flag)
    assert gpu_layers(result) == LAYERS
    assert offloaded(result) == dict.fromkeys(["FFNs", "projections"] if held < LAYERS else [], LAYERS - held)


def test_gpu_layers_takes_the_others_cache_only_if_it_fits(model):
    assert gpu_layers(bench(model, 128 * LAYERS - 1, "-ngl", 3)) == 3
    assert gpu_layers(bench(model, 10**6, "-ngl", 0)) == 0


CACHE, WEIGHT = 128 * LAYERS, 1000
WEIGHTS = {"FAKE_GPU_WEIGHTS": str(WEIGHT)}


@pytest.mark.parametrize(
    ("matrices", "expected"),
    [(22, {}), (21, {"FFNs": 1}), (15, {"FFNs": 7}), (14, {"FFNs": 7, "projections": 1})]
    + [(1, {"FFNs": 7, "projections": 7})],
)
def test_ffns_leave_first_and_then_projections(model, matrices, expected):
    """A layer has three ops that multiply, and the head one."""
    result = bench(model, CACHE + matrices * WEIGHT, extra=WEIGHTS)
    assert (gpu_layers(result), offloaded(result)) == (LAYERS, expected)


def test_gpu_memory_caps_what_is_taken(model):
    result = bench(model, 10**6, "--gpu-memory", CACHE + 20 * WEIGHT, extra=WEIGHTS)
    assert offloaded(result) == {"FFNs": 2}
    refusal = bench(model, 10**6, "--gpu-memory", 100, "--device", "cuda", status=1).stderr
    assert "100 B is free within --gpu-memory" in refusal


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 8, "vocab_size": 320}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_experts": 10}
    make_model.make_model(folder / "source", "qwen3-30b-a3b", **sizes, **heads)
    return convert(folder / "source", folder / "model.gguf", "q8_0")


MIXTURE_BASE = 8 * 128 + 17 * WEIGHT  # the cache, two projections a layer and the head


@pytest.mark.parametrize(
    ("experts_room", "flags", "layers", "slots"),
    [
        (80, [], 0, 0),
        (79, [], 2, 9),
        (70, [], 4, 7),
        (40, [], 8, 5),
        (40, ["-ngl", 99], 8, 5),
        (7, [], 8, 0),
        (14, [], 8, 1),
        (18, [], 8, 2),
        (80, ["--cpu-moe"], 8, 0),
        (80, ["-ncmoe", 3], 3, 0),
        (40, ["-ncmoe", 3], 8, 5),
        (80, ["--cpu-moe", "--gpu-memory", MIXTURE_BASE + 16 * WEIGHT], 8, 2),
    ],
)
def test_a_mixture_offloads_experts_and_caches_them(mixture, experts_room, flags, layers, slots):
    result = bench(mixture, MIXTURE_BASE + experts_room * WEIGHT, *flags, extra=WEIGHTS)
    cached = re.search(r"caches (\d+) of each such layer's 10", result.stderr)
    assert offloaded(result) == ({"experts": layers} if layers else {})
    assert (int(cached[1]) if cached else 0) == slots


@pytest.mark.parametrize(("free", "context"), [(2_000_000, 40960), (1_000_000, 32768), (500_000, 16384)])
def test_info_gives_the_plan_in_which_a_mixture_keeps_a_long_context(mixture, free, context):
    env = FAKE | {"FAKE_GPU_BYTES": free, "FAKE_GPU_WEIGHTS": free // 70}
    plan = json.loads(ingot("info", mixture, "--json", env=env).stdout)["placement"]
    assert (plan["gpu"], plan["context"], plan["gpu_layers"], plan["fits"]) == ("fake GPU", context, 8, True)
    assert plan["cached_experts"] > 0 and plan["host_bytes"] > 0 and 0.8 * free < plan["gpu_bytes"] <= free
    assert "the experts of 8 of 8 layers" in ingot("info", mixture, env=env).stdout


def test_models_that_can_share_the_gpu_divide_it_among_their_contexts(model, tmp_path):
    (tmp_path / "other.gguf").write_bytes(model.read_bytes())
    with Server(model, tmp_path / "other.gguf", env=FAKE | {"FAKE_GPU_BYTES": "400000"}) as server:
        assert server.complete("hello", model="other", max_tokens=1)["choices"]
        assert "unloaded" not in server.log and server.log.count("a context of 16384") == 2


def test_a_memory_budget_that_was_given_covers_a_model_on_the_gpu(model):
    assert "memory budget" in ingot("serve", model, "--memory-budget", "1K", env=FAKE, status=1).stderr


@pytest.mark.parametrize(("free", "swaps"), [(2 * 512 * LAYERS, False), (2 * 512 * LAYERS - 1, True)])
def test_models_swap_when_the_gpu_cannot_hold_both(model, tmp_path, free, swaps):
    (tmp_path / "other.gguf").write_bytes(model.read_bytes())
    with Server(
        model, tmp_path / "other.gguf", "-c", 512, env=FAKE | {"FAKE_GPU_BYTES": str(free)}
    ) as server:
        assert server.complete("hello", model="other", max_tokens=1)["choices"]
        assert ("unloaded" in server.log) == swaps and "on the CPU" not in server.log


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


def test_masks_made_side_by_side_give_each_request_its_own_reply(model):
    def ask(server, index):
        fields = {"regex": f"[a-{chr(ord('c') + index)}]{{30}}", "presence_penalty": index / 4, "logprobs": 2}
        return server.complete("hello", seed=index, temperature=1, max_tokens=30, **fields)["choices"][0]

    with Server(model, "-c", 512, "--pool-tokens", 4096, env=FAKE) as server, ThreadPoolExecutor(8) as users:
        together = list(users.map(lambda index: ask(server, index), range(8)))
        assert together == [ask(server, index) for index in range(8)]
    for index, choice in enumerate(together):
        assert re.fullmatch(f"[a-{chr(ord('c') + index)}]{{30}}", choice["text"])


def test_a_fault_fails_the_request_and_ends_the_server(model):
    with Server(model, "-c", 512, env=FAKE | {"FAKE_GPU_FAULT_AT": "10"}) as server:
        reply = server.post(COMPLETIONS, {"prompt": "hello", "max_tokens": 50, "ignore_eos": True})
        assert "the fake GPU failed" in reply.refusal(500)["message"]
        assert server.process.wait(PATIENCE) == 1
        server.kill()


@pytest.mark.parametrize(
    ("name", "caches", "note"),
    [("gemma4-small", 4, "4 layers run on the GPU and 2"), ("qwen3.5", 2, "2 layers run on the GPU and 2")],
)
def test_a_model_is_divided_only_where_the_residual_is_all_that_crosses(name, caches, note, saved):
    """Gemma 4's last two layers read the caches of the two before them."""
    arguments = ["run", saved(name)[1], "--raw", "-p", "hello " * 9, "-n", 20, "--temp", 0, "-t", 1]
    divided = ingot(
        *arguments, "-ngl", 2, "--pool-tokens", 128, env=FAKE | {"FAKE_GPU_BYTES": 128 * caches + 127}
    )
    assert note in divided.stderr and divided.stdout == ingot(*arguments, "--device", "cpu").stdout
