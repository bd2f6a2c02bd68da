"""Models with Hadamard rotations folded into their weights give the logits of the original models."""

import json
import re
import shutil

import numpy as np
import pytest
import tiny
from cluster_support import split
from convert_support import convert, f32_folder, hand_made_adapter, metadata, tensor_values
from current_llama_cpp import current_llama_cpp
from safetensors.numpy import load_file, save_file
from support import ROOT, ingot
from test_gguf_keys import with_keys
from test_gpu import KL_LIMIT, ON_CPU, ON_GPU, needs_gpu

TOKENS = tiny.random_tokens(70)
MATRICES = r"(_proj|_proj_qkv|_proj_z|lm_head)(\.weight)?$"
EVERYTHING = MATRICES + "|embed_tokens"


def sylvester(size):
    return np.ones((1, 1)) if size == 1 else np.kron([[1, 1], [1, -1]], sylvester(size // 2)) / np.sqrt(2)


def fold(source, folder, names=EVERYTHING, block=32, signed=True):
    """A copy of a checkpoint with its hadamard_packing.json."""
    shutil.copytree(source, folder)
    weights, signs, records = load_file(folder / "model.safetensors"), {}, []
    for name in [name for name in weights if re.search(names, name)]:
        width = weights[name].shape[-1]
        signs[width] = np.random.default_rng(width).choice([-1, 1] if signed else [1], width)
        rotation = np.kron(np.eye(width // block), sylvester(block))
        weights[name] = (weights[name] * signs[width] @ rotation).astype(np.float32)
        role = "inverse-after-lookup" if "embed" in name else "fold-before-matmul"
        records.append({"name": name, "axis": -1, "role": role})
    save_file(weights, folder / "model.safetensors")
    tied = "lm_head.weight" not in weights and "embed" in names
    manifest = {
        "schema_version": 3 if tied else 2,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "tied_output": tied,
        "transform": {
            "name": "normalized-signed-sylvester-walsh-hadamard",
            "block_size": block,
            "sign_mode": "explicit" if signed else "identity",
        },
        "signs": {width: values.tolist() for width, values in signs.items()},
        "tensors": records,
    }
    (folder / "hadamard_packing.json").write_text(json.dumps(manifest))
    return folder


@pytest.fixture(scope="module")
def rotated(saved, tmp_path_factory):
    folder = fold(saved("llama")[0], tmp_path_factory.mktemp("rotated") / "model")
    return convert(folder, folder.with_suffix(".gguf"), "f32")


CASES = {
    "llama": {},
    "llama-attention-bias": {"names": r"(q_proj|v_proj|o_proj)\.weight", "block": 64, "signed": False},
    "qwen3": {},
    "qwen3-moe": {},
    "qwen3.5": {},
    "qwen3.5-moe": {},
}


@pytest.mark.parametrize("name", CASES)
def test_rotated_weights_give_the_original_logits(name, saved, tmp_path):
    source, _, model = saved(name)
    ours = convert(fold(source, tmp_path / "folded", **CASES[name]), tmp_path / "ours.gguf", "f32")
    expected, logits = tiny.transformers_logits(model, TOKENS), tiny.our_logits(ours, TOKENS, tmp_path)
    assert np.abs(logits - expected).max() < 1e-3
    assert tiny.our_logits(ours, TOKENS, tmp_path, threads=2, chunk=7).tobytes() == logits.tobytes()
    keys = dict.fromkeys(key for key in metadata(ours) if key.startswith("prism."))
    ignored = with_keys(ours, tmp_path / "ignored.gguf", keys)
    assert np.abs(tiny.our_logits(ignored, TOKENS, tmp_path) - expected).max() > 0.1


@pytest.mark.parametrize("name", CASES)
def test_current_llama_cpp_rotates_alike(name, saved, tmp_path):
    program = current_llama_cpp("bin", "llama-debug")
    ours = convert(fold(saved(name)[0], tmp_path / "folded", **CASES[name]), tmp_path / "ours.gguf", "f32")
    tiny.assert_llama_cpp_agrees(ours, tmp_path, program)


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_rotates_as_the_cpu_does(name, saved, tmp_path):
    ours = convert(fold(saved(name)[0], tmp_path / "folded", **CASES[name]), tmp_path / "ours.gguf", "f32")
    if "moe" in name:  # in f16 a token could choose other experts, unless it uses all
        ours = with_keys(ours, tmp_path / "all.gguf", {".expert_used_count": tiny.EXPERTS["num_experts"]})
    expected = tiny.our_logits(ours, TOKENS, tmp_path, env=ON_CPU)
    for chunk in (1, tiny.LENGTH):
        logits = tiny.our_logits(ours, TOKENS, tmp_path, chunk=chunk, cache="f16", env=ON_GPU)
        assert tiny.mean_kl(expected, logits) < KL_LIMIT


def test_large_blocks_and_quantized_weights(tmp_path):
    f32_folder(tmp_path / "plain", hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    expected = tiny.our_logits(convert(tmp_path / "plain", tmp_path / "plain.gguf", "f32"), TOKENS, tmp_path)
    exact = convert(fold(tmp_path / "plain", tmp_path / "folded", block=256), tmp_path / "f32.gguf", "f32")
    assert np.abs(tiny.our_logits(exact, TOKENS, tmp_path) - expected).max() < 1e-5
    rounded = tiny.our_logits(convert(exact, tmp_path / "q8_0.gguf", "q8_0"), TOKENS, tmp_path)
    assert np.abs(rounded - expected).max() < 0.03 * np.abs(expected).max()


def test_each_stage_of_a_split_keeps_the_rotations(rotated, tmp_path):
    for stage in split(rotated, tmp_path, 2):
        assert "blk.1.ffn_down.weight" in metadata(stage["path"])["prism.hadamard.weight_names"]
    ingot("split", "--verify", tmp_path)


def test_what_needs_the_original_basis_is_refused(rotated, tmp_path):
    adapter = hand_made_adapter(tmp_path / "lora", "model.layers.0.mlp.down_proj", 64, 96, r=2)
    out, text = tmp_path / "out.gguf", ROOT / "README.md"
    for command in [
        ("convert", rotated, "-o", out, "--lora", adapter),
        ("convert", rotated.with_suffix(""), "-o", out, "--lora", adapter),
        ("convert", rotated, "-o", out, "--calibrate", "--corpus", text),
        ("imatrix", rotated, "-o", out, "--corpus", text, "-c", 64),
    ]:
        result = ingot(*command, status=None)
        assert result.returncode in (1, 2) and "rotat" in result.stderr and not out.exists(), result.stderr


@pytest.mark.parametrize(
    "key, value, words",
    [
        ("version", 3, "version must be"),
        ("version", None, "version must be"),
        ("block_size", 48, "power of two"),
        ("block_size", 64, "of 96 values, are not a multiple"),
        ("transform", "paley", "transform must be"),
        ("axis", "output", "axis must be"),
        ("sign_mode", "random", "identity or explicit"),
        ("sign_widths", [64], "add up"),
        ("sign_widths", [32, 128], "must list 64 once"),
        ("sign_values", [2] * 160, "1 and -1"),
        ("weight_names", ["blk.2.attn_q.weight"], "names blk.2.attn_q.weight"),
        ("weight_names", ["blk.0.attn_norm.weight"], "names blk.0.attn_norm.weight"),
        ("weight_names", ["blk.0.ffn_up.weight"], "both or neither"),
        ("inverse_weight_names", ["output.weight"], "names output.weight"),
        ("seed", 1, "prism.hadamard.seed is not supported"),
    ],
)
def test_a_key_that_we_cannot_follow_is_refused(key, value, words, rotated, tmp_path):
    changed = with_keys(rotated, tmp_path / "changed.gguf", {"prism.hadamard." + key: value})
    assert words in ingot("run", changed, "--raw", "-p", "a", "-n", 1, status=1).stderr


def test_a_rotated_embedding_serves_as_the_output_only_if_the_file_says_so(rotated, tmp_path):
    tensors = {name: values for name, values in tensor_values(rotated).items() if name != "output.weight"}
    names = [name for name in metadata(rotated)["prism.hadamard.weight_names"] if name in tensors]
    changed = with_keys(rotated, tmp_path / "tied.gguf", {"prism.hadamard.weight_names": names}, tensors)
    assert "tied_output must be" in ingot("run", changed, "--raw", "-p", "a", status=1).stderr


def test_a_manifest_that_does_not_fit_is_refused(saved, tmp_path):
    folder = fold(saved("qwen3-moe")[0], tmp_path / "model")
    manifest = json.loads((folder / "hadamard_packing.json").read_text())
    for changes, words in [
        ({"schema_version": 4}, "schema_version"),
        ({"tensors": [{"name": "absent.weight", "axis": -1}]}, "absent.weight, which the weights lack"),
        ({"tensors": [{"name": "lm_head.weight", "axis": 0}]}, "axis or role"),
        ({"tensors": [t for t in manifest["tensors"] if ".experts.1." not in t["name"]]}, "only some"),
        ({"signs": {"64": [1] * 64}}, "must list 128 once"),
    ]:
        (folder / "hadamard_packing.json").write_text(json.dumps(manifest | changes))
        message = ingot("convert", folder, "-o", tmp_path / "out.gguf", status=1).stderr
        assert "hadamard_packing.json" in message and words in message
