"""The Vulkan backend against the CPU.

It runs on Mesa's software device under the validation layers, which scripts/setup.sh installs. Without
those, or with INGOT_TEST_GPU=1, it runs on this machine's GPU.
"""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest
import test_embeddings as embeddings
import tiny
from convert_support import convert
from serving import COMPLETIONS, ENDLESS, PATIENCE, Reply, Server
from support import BUILD, INGOT, ROOT, SMOLLM2, TOOLS, hub_folder, ingot, run, tool
from test_gpu import KL_LIMIT, ON_CPU, bench, compare_embeddings, compare_images, devices
from tiny_vision import MODELS

SDK = TOOLS / "vulkan"
IN_SOFTWARE = SDK.exists() and os.environ.get("INGOT_TEST_GPU") != "1"
ON_VULKAN = {"INGOT_TEST_DEVICE": "vulkan"}
COOPERATIVE = {"INGOT_VULKAN_PLAIN": "0"}
MISSING = ("deepseek-v32", "deepseek-v4", "glm-dsa", "qwen4")  # families with sparse attention

# See tests/fake_gpu/failing_loader.c.
LOADER = {
    "LD_LIBRARY_PATH": f"{BUILD / 'tests/failing_loader'}:{SDK / 'lib'}",
    "REAL_LOADER": str(SDK / "lib/libvulkan.so.1"),
}
POSING = LOADER | {"POSE_AS_GPU": 1}

in_software = pytest.mark.skipif(not IN_SOFTWARE, reason="opt-in: this is about Mesa's software device")


def vulkan_check(**env):
    report = ingot("doctor", "--json", env={"HF_HUB_OFFLINE": 1, **env}, status=None)
    return json.loads(report.stdout)["checks"]


@pytest.fixture(scope="module", autouse=True)
def device(tmp_path_factory):
    """A complaint of the validation layers kills the process. The software device emulates cooperative
    matrices slowly, so there only the tests that ask for them get them."""
    if not (BUILD / "libingot-vulkan.so").exists():
        pytest.skip("the Vulkan module was not built: install micromamba or glslc")
    with pytest.MonkeyPatch.context() as patch:
        if IN_SOFTWARE:
            for name, value in {
                "LD_LIBRARY_PATH": SDK / "lib",
                "VK_DRIVER_FILES": next((SDK / "share/vulkan/icd.d").glob("lvp_icd*")),
                "VK_LAYER_PATH": SDK / "share/vulkan/explicit_layer.d",
                "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
                "VK_LAYER_REPORT_FLAGS": "error,warn",
                "VK_LAYER_DEBUG_ACTION": "VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK",
                "MESA_SHADER_CACHE_DIR": SDK / "shader-cache",
                "INGOT_VULKAN_PLAIN": 1,
            }.items():
                patch.setenv(name, str(value))
        elif "cooperative matrices" not in vulkan_check()["vulkan"]["found"]:
            pytest.skip("hardware: there is no Vulkan device")
        yield


@in_software
def test_a_complaint_of_the_validation_layers_would_fail_a_test(chat_model):
    """Small allocations are only against their advice on performance."""
    strict = {"VK_LAYER_VALIDATE_BEST_PRACTICES": 1, "VK_LAYER_REPORT_FLAGS": "error,warn,perf"}
    assert "Validation" in bench(chat_model, "--device", "vulkan", env=strict, status=-signal.SIGTRAP).stdout


def check_ops(pattern, env=None):
    result = tool("test_vulkan", pattern, env=env, status=None)
    assert result.returncode == 0 and "PASSED" in result.stderr, result.stdout + result.stderr
    assert "SKIPPED" not in result.stdout and " 0 test" not in result.stderr


def test_each_op_matches_the_cpus():
    check_ops("*")


@in_software
@pytest.mark.parametrize("pattern", ["panels_*", "tiles_*"])
def test_ops_on_cooperative_matrices_match_the_cpus(pattern):
    assert "with cooperative matrices" in vulkan_check(**COOPERATIVE)["vulkan"]["found"]
    check_ops(pattern, COOPERATIVE)


@in_software
@pytest.mark.parametrize("lanes", [4, 16])
def test_the_plain_path_takes_other_sizes_of_subgroup(lanes):
    """Mesa's has 8 lanes by default. With 16, its cooperative matrices crash."""
    check_ops("hybrids_match", {"LP_NATIVE_VECTOR_WIDTH": 32 * lanes})


def test_no_shader_leaves_the_rounding_of_f16_to_the_driver():
    shaders = (ROOT / "src/backend/vulkan/shaders").iterdir()
    assert [path.name for path in shaders if re.search(r"\bpackHalf2x16", path.read_text())] == [
        "common.glsl"
    ]


def compare_logits(name, saved, scratch, env):
    """A prompt, and one token after it. That alone gets more room: in a mixture it may follow a near tie
    between experts, which rounding decides."""
    gguf, tokens = saved(name)[1], tiny.tokens_for_gpu(name)
    expected = tiny.our_logits(gguf, tokens, scratch, env=ON_CPU)
    logits = tiny.our_logits(gguf, tokens, scratch, chunk=len(tokens) - 1, cache="f16", env=ON_VULKAN | env)
    assert np.isfinite(logits).all() and not np.array_equal(expected, logits)
    assert tiny.mean_kl(expected, logits) < KL_LIMIT
    assert tiny.mean_kl(expected[-1:], logits[-1:]) < 10 * KL_LIMIT


@pytest.mark.parametrize("name", [name for name in tiny.VARIANTS if not name.startswith(MISSING)])
def test_each_familys_logits_agree_with_the_cpus(name, saved, tmp_path):
    compare_logits(name, saved, tmp_path, {})


@pytest.mark.parametrize("name", [name for name in tiny.VARIANTS if name.startswith(MISSING)])
def test_a_family_that_the_shaders_lack_is_refused_by_name(name, saved):
    assert "the Vulkan shaders lack" in bench(saved(name)[1], "--device", "vulkan", status=1).stderr


def test_unasked_it_leaves_such_a_family_to_the_cpu_and_says_so(saved):
    if "through Vulkan" not in vulkan_check()["gpu"]["found"]:
        pytest.skip("hardware: no GPU here is reached through Vulkan unasked")
    name = next(name for name in tiny.VARIANTS if name.startswith(MISSING))
    assert (
        "running on the CPU: the Vulkan shaders lack"
        in ingot("run", saved(name)[1], "-p", "a", "-n", 1).stderr
    )


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("qwen3.5", ["GPU_LAYERS"]),
        ("qwen3-moe", ["CPU_MOE"]),
        ("gemma4-moe", ["CPU_MOE", "EXPERT_CACHE"]),
        ("gpt-oss", ["CPU_MOE"]),
        ("glm4-moe-lite", ["GPU_LAYERS", "CPU_MOE"]),
    ],
)
def test_offloaded_logits_agree_with_the_cpus(name, how, saved, tmp_path):
    compare_logits(name, saved, tmp_path, {f"INGOT_TEST_{key}": 1 for key in how})


@pytest.mark.parametrize("name", [*embeddings.VARIANTS, "ranker"])
def test_embeddings_and_ranks_agree_with_the_cpus(name, tmp_path):
    compare_embeddings(name, tmp_path, "vulkan")


@pytest.mark.parametrize("model_type", list(MODELS)[: 1 if IN_SOFTWARE else None])
def test_images_agree_with_the_cpus(model_type, tmp_path):
    compare_images(model_type, tmp_path, "vulkan")


def test_a_real_model_answers_through_the_server(tmp_path):
    gguf = convert(hub_folder(SMOLLM2), tmp_path / "model.gguf", "q8_0")
    question = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    with Server(gguf, "--device", "vulkan", "-c", 256, "-v") as server:
        reply = server.chat(question, temperature=0, max_tokens=8)
        assert "Paris" in reply["choices"][0]["message"]["content"] and "Vulkan" in server.log


@pytest.mark.parametrize(
    ("flags", "expected"), [([], ["vulkan"]), (["-ngl", 1], ["vulkan", "offload"]), (["-ngl", 0], ["cpu"])]
)
def test_the_choice_of_layers(chat_model, flags, expected):
    assert devices(bench(chat_model, "--device", "vulkan", "-c", 256, *flags)) == expected


@in_software
def test_a_software_device_is_listed_but_never_chosen_unasked(chat_model):
    result = bench(chat_model)
    assert devices(result) == ["cpu"] and "running on the CPU" not in result.stderr
    checks = vulkan_check()
    assert checks["gpu"]["status"] == "ok" and "run on the CPU" in checks["gpu"]["found"]
    assert checks["vulkan"]["found"].startswith("0: llvmpipe") and "software" in checks["vulkan"]["found"]


@pytest.mark.parametrize("number", ["99", "-1", "first"])
def test_a_wrong_device_number_is_refused(chat_model, number):
    env = {"INGOT_VULKAN_DEVICE": number}
    assert "must be a number from 0" in bench(chat_model, "--device", "vulkan", env=env, status=1).stderr
    assert vulkan_check(**env)["vulkan"]["status"] == "warning"


@in_software
def test_without_a_driver_or_the_module_the_cpu_runs_quietly(chat_model, tmp_path):
    no_driver = {"VK_DRIVER_FILES": tmp_path / "none.json", "VK_INSTANCE_LAYERS": ""}
    assert "running on the CPU" not in bench(chat_model, env=no_driver).stderr
    assert "no Vulkan device" in bench(chat_model, "--device", "vulkan", env=no_driver, status=1).stderr
    alone, words = shutil.copy(INGOT, tmp_path), ("run", chat_model, "-p", "a", "-n", 1)
    assert "running on the CPU" not in run(alone, *words).stderr
    assert "glslc" in run(alone, *words, "--device", "vulkan", status=1).stderr


def test_pipelines_are_cached_on_disk_and_a_damaged_cache_is_replaced(chat_model, tmp_path):
    bench(chat_model, "--device", "vulkan", "-c", 256, env={"INGOT_CACHE": tmp_path})
    (cache,) = (tmp_path / "vulkan").iterdir()
    damaged = cache.read_bytes()[:-1] + b"damage"
    cache.write_bytes(damaged)
    bench(chat_model, "--device", "vulkan", "-c", 256, env={"INGOT_CACHE": tmp_path})
    assert not cache.read_bytes().endswith(b"damage")


@in_software
def test_unasked_it_compiles_every_shader_before_it_runs_one(chat_model):
    result = bench(chat_model, "-c", 256, "-p", 40, env=POSING)
    before, after = result.stderr.split("<dispatch>", 1)
    assert devices(result) == ["vulkan"] and "<compile>" in before and "<compile>" not in after


@in_software
def test_unasked_a_shader_that_does_not_compile_leaves_the_model_to_the_cpu(chat_model):
    env = POSING | {"REFUSED_SHADER": 3}
    result = bench(chat_model, "-c", 256, env=env)
    assert devices(result) == ["cpu"]
    assert "running on the CPU: the GPU failed to compile a shader" in result.stderr
    assert "failed to compile" in bench(chat_model, "--device", "vulkan", "-c", 256, env=env, status=1).stderr


@in_software
def test_a_moltenvk_that_would_compute_wrong_results_is_refused(chat_model):
    result = bench(chat_model, env=POSING | {"MOLTENVK": 10211})
    assert devices(result) == ["cpu"] and "lacks MoltenVK 1.3.0 or newer" in result.stderr
    assert "through Vulkan" in vulkan_check(**POSING, MOLTENVK=10300)["gpu"]["found"]


@in_software
def test_steps_over_the_budget_are_divided_even_while_decoding(chat_model):
    def dispatches(budget):
        """Of each submission."""
        env = POSING | {"INGOT_VULKAN_SUBMISSION": budget}
        log = bench(chat_model, "--device", "vulkan", "-c", 256, env=env).stderr
        return [part.count("<dispatch>") for part in log.split("<submit>")]

    whole, divided = dispatches(""), dispatches(1)
    assert max(divided) < max(whole) / 2 and sum(divided) > sum(whole)
    env = {"INGOT_VULKAN_SUBMISSION": "soon"}
    assert "must be a number" in bench(chat_model, "--device", "vulkan", env=env, status=1).stderr


@in_software
def test_a_lost_device_fails_the_requests_in_flight(chat_model, tmp_path):
    env = LOADER | {"LOSE_DEVICE": str(tmp_path / "lost")}
    with Server(chat_model, "--device", "vulkan", env=env) as server:
        with server.begin(COMPLETIONS, ENDLESS) as sock:
            server.wait_for("sequences_running", 1)
            (tmp_path / "lost").touch()
            assert "the device was lost" in Reply.read(sock).refusal(500)["message"]
        assert server.process.wait(PATIENCE) == 1
        server.kill()
