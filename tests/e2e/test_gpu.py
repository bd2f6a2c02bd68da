"""Whole models on an NVIDIA GPU against the CPU, and the choice of device."""

import copy
import ctypes
import json
from contextlib import contextmanager

import numpy as np
import pytest
import test_embeddings as embeddings
import tiny
import tiny_towers
from convert_support import convert, make_model
from pictures import encoded, picture
from serving import Server
from support import SMOLLM2, hub_folder, ingot, tool
from tiny_vision import MODELS, Reference, user

KL_LIMIT = 1e-3
ON_CPU = {"INGOT_TEST_DEVICE": "cpu"}
ON_GPU = {"INGOT_TEST_DEVICE": "cuda"}


def load_driver():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


DRIVER = load_driver()
needs_gpu = pytest.mark.skipif(not DRIVER, reason="hardware: there is no NVIDIA GPU")


def free_gpu_memory():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert DRIVER.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value


@contextmanager
def gpu_memory_limited_to(size):
    context, address = ctypes.c_void_p(), ctypes.c_uint64()
    assert DRIVER.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert DRIVER.cuCtxSetCurrent(context) == 0
    assert DRIVER.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(free_gpu_memory() - size)) == 0
    try:
        yield
    finally:
        DRIVER.cuDevicePrimaryCtxRelease_v2(0)


def bench(model, *flags, **options):
    return ingot("bench", model, "-p", 4, "-n", 2, "-r", 1, "--no-ceilings", "--json", *flags, **options)


def devices(result):
    """The kinds of device in a run's profile, in the order of their layers."""
    words = json.loads(result.stdout)["profile"].split()
    return [word for word in words if word in ("cpu", "cuda", "vulkan", "offload")]


def test_without_a_gpu_the_cpu_runs_unless_cuda_is_demanded(chat_model):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert devices(bench(chat_model, "-ngl", 99, env=hidden)) == ["cpu"]
    assert "--device cpu" in bench(chat_model, "--device", "cuda", env=hidden, status=1).stderr


@needs_gpu
@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_each_familys_logits_agree_with_the_cpus(name, tmp_path):
    tiny.save_model(tiny.VARIANTS[name], tmp_path / "source")
    gguf, tokens = convert(tmp_path / "source", tmp_path / "f32.gguf", "f32"), tiny.tokens_for_gpu(name)
    expected = tiny.our_logits(gguf, tokens, tmp_path, env=ON_CPU)
    for chunk in (1, tiny.LENGTH):
        logits = tiny.our_logits(gguf, tokens, tmp_path, chunk=chunk, cache="f16", env=ON_GPU)
        assert tiny.mean_kl(expected, logits) < KL_LIMIT


@needs_gpu
def test_suppressed_tokens_sink_on_the_gpu_too(tmp_path):
    tiny.save_model(tiny.VARIANTS["gemma4"], tmp_path / "source")
    (tmp_path / "source" / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7, 300]}))
    gguf = convert(tmp_path / "source", tmp_path / "f32.gguf", "f32")
    for chunk in (1, tiny.LENGTH):
        logits = tiny.our_logits(gguf, tiny.random_tokens(), tmp_path, chunk=chunk, cache="f16", env=ON_GPU)
        assert abs(logits[:, [7, 300]] + tiny.GEMMA4["final_logit_softcapping"]).max() < 1e-3


@needs_gpu
def test_a_real_models_logits_agree_with_the_cpus(tmp_path):
    """Real models have the outliers that could overflow f16."""
    gguf = convert(hub_folder(SMOLLM2), tmp_path / "model.gguf", "bf16")
    tokens = json.loads(ingot("tokenize", gguf, input=tiny.__doc__ * 8).stdout)
    expected = tiny.our_logits(gguf, tokens, tmp_path, env=ON_CPU)
    for chunk in (1, 256):
        logits = tiny.our_logits(gguf, tokens, tmp_path, chunk=chunk, cache="f16", env=ON_GPU)
        assert tiny.mean_kl(expected, logits) < KL_LIMIT


def distance(expected, got):
    return np.linalg.norm(np.subtract(expected, got)) / np.linalg.norm(expected)


def on_each_device(model, ask, gpu):
    """A server's answer from the CPU, and from the GPU."""
    for device in ("cpu", gpu):
        with Server(model, "--device", device) as server:
            yield ask(server)


def compare_embeddings(name, tmp_path, device):
    embeddings.save_model(embeddings.VARIANTS.get(name, embeddings.RANKER), tmp_path / "source")

    def ask(server):
        if name == "ranker":
            request = {"query": embeddings.QUERY, "documents": embeddings.TEXTS, "raw_scores": True}
            results = server.post(embeddings.RERANK, request).json["results"]
            return [
                result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])
            ]
        return [
            item["embedding"]
            for item in server.post(embeddings.EMBEDDINGS, {"input": embeddings.TEXTS}).json["data"]
        ]

    cpu, gpu = on_each_device(convert(tmp_path / "source", tmp_path / "f32.gguf", "f32"), ask, device)
    assert 0 < distance(cpu, gpu) < 0.01


@needs_gpu
@pytest.mark.parametrize("name", [*embeddings.VARIANTS, "ranker"])
def test_embeddings_and_ranks_agree_with_the_cpus(name, tmp_path):
    compare_embeddings(name, tmp_path, "cuda")


def logprobs_about(image, server):
    reply = server.chat(
        [user("Is ", image, " red?")], temperature=0, max_tokens=1, logprobs=True, top_logprobs=20
    )
    return [other["logprob"] for other in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def compare_images(model_type, tmp_path, gpu):
    image, gguf = encoded(picture(400, 300, 1)), tmp_path / "m.gguf"
    ingot("convert", Reference(model_type, tmp_path / "source").folder, "-q", "f32", "-o", gguf)
    (tmp_path / "image").write_bytes(image)
    vectors = []
    for device in ([], [gpu]):
        tool(
            "image_driver",
            "tower",
            tmp_path / "image",
            tmp_path / "out",
            gguf,
            tmp_path / "mmproj-m-f32.gguf",
            *device,
        )
        vectors.append(np.fromfile(tmp_path / "out", np.float32))
    assert 0 < distance(*vectors) < 0.01
    assert 0 < distance(*on_each_device(gguf, lambda server: logprobs_about(image, server), gpu)) < 0.01


@needs_gpu
@pytest.mark.parametrize("model_type", MODELS)
def test_images_agree_with_the_cpus(model_type, tmp_path):
    compare_images(model_type, tmp_path, "cuda")


@needs_gpu
@pytest.mark.parametrize("name", ["gemma3", "gemma4-large"])
def test_images_whose_tokens_attend_to_each_other_agree_with_the_cpus(name, tmp_path):
    image, gguf = encoded(picture(400, 300, 1)), tmp_path / "m.gguf"
    copy.copy(tiny_towers.MODELS[name]).save(tmp_path / "source")
    ingot("convert", tmp_path / "source", "-q", "f32", "-o", gguf)
    assert 0 < distance(*on_each_device(gguf, lambda server: logprobs_about(image, server), "cuda")) < 0.01


SPLITS = [(name, ["GPU_LAYERS"]) for name in ("qwen3", "qwen3.5", "gemma3", "gemma4", "gpt2", "qwen3.5-moe")]
SPLITS += [(name, ["GPU_LAYERS"]) for name in ("deepseek-v32", "deepseek-v4", "qwen4-exp")]
SPLITS += [
    (name, how)
    for name in ("qwen3-moe", "qwen3.5-moe", "gemma4-moe")
    for how in (["CPU_MOE"], ["CPU_MOE", "EXPERT_CACHE"])
]


@needs_gpu
@pytest.mark.parametrize(("name", "how"), SPLITS)
def test_offloaded_logits_agree_with_the_cpus_and_under_exact_with_the_gpus_bits(name, how, saved, tmp_path):
    gguf, tokens = saved(name)[1], tiny.random_tokens()
    expected = tiny.our_logits(gguf, tokens, tmp_path, env=ON_CPU)
    offloaded, exact = ON_GPU | {f"INGOT_TEST_{key}": 1 for key in how}, {"INGOT_TEST_EXACT": 1}

    def logits(chunk, env):
        return tiny.our_logits(gguf, tokens, tmp_path, chunk=chunk, cache="f16", env=env)

    for chunk in (1, 24, tiny.LENGTH):
        assert tiny.mean_kl(expected, logits(chunk, offloaded)) < KL_LIMIT
    assert np.array_equal(logits(7, offloaded | exact), logits(40, ON_GPU | exact))


@needs_gpu
def test_the_process_stays_within_gpu_memory(tmp_path):
    sizes = {"num_hidden_layers": 8, "num_experts": 32, "vocab_size": 320, "hidden_size": 1024}
    make_model.make_model(tmp_path / "source", "qwen3-30b-a3b", **sizes)
    gguf, limit = convert(tmp_path / "source", tmp_path / "model.gguf", "bf16"), 2_500_000_000
    with gpu_memory_limited_to(8 << 30):
        before = free_gpu_memory()
        with Server(gguf, "--gpu-memory", limit, "-c", 4096) as server:
            assert server.complete([5, 6, 7] * 1300, max_tokens=50, ignore_eos=True)["choices"]
            assert "the GPU caches" in server.log
            assert 0.7 * limit < before - free_gpu_memory() <= limit


@needs_gpu
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["cuda"]),
        (["-ngl", -1], ["cuda"]),
        (["-ngl", 1], ["cuda", "offload"]),
        (["-ngl", 0], ["cpu"]),
        (["--kv-type", "f32"], ["cpu"]),
    ],
)
def test_the_choice_of_device(chat_model, flags, expected):
    assert devices(bench(chat_model, *flags)) == expected


@needs_gpu
def test_what_cannot_fit_is_refused_with_the_bytes_needed_and_free(chat_model):
    message = bench(chat_model, "--device", "cuda", "--pool-tokens", 1 << 30, status=1).stderr
    assert "need 275." in message and "is free" in message


@needs_gpu
def test_layers_that_do_not_fit_stay_on_the_cpu_in_little_memory(chat_model):
    """Each of the two layers gets 2 GiB of cache."""
    with gpu_memory_limited_to(4 << 30):
        assert devices(bench(chat_model, "--pool-tokens", 1 << 23)) == ["cpu", "cuda"]
        assert "is free" in bench(chat_model, "--pool-tokens", 1 << 23, "-ngl", 2, status=1).stderr
