"""Each GGUF key that changes llama.cpp's arithmetic is honoured, or refused by name."""

import shutil

import gguf
import numpy as np
import pytest
import tiny
from convert_support import convert, edit_json, finish_gguf, metadata, tensor_values
from support import ingot

TOKENS = tiny.random_tokens()
KINDS = gguf.GGUFValueType
KIND_OF = {bool: KINDS.BOOL, int: KINDS.UINT32, float: KINDS.FLOAT32, str: KINDS.STRING}


def with_keys(source, out, changes, tensors=None):
    """A key that starts with a dot is under the architecture's name. None removes it."""
    fields = gguf.GGUFReader(source).fields
    architecture = fields.pop("general.architecture").contents()
    changes = {(architecture if key[0] == "." else "") + key: value for key, value in changes.items()}
    writer = gguf.GGUFWriter(out, architecture)
    for key, field in fields.items():
        if key not in changes and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in changes.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, KIND_OF[type(value)])
    finish_gguf(writer, tensors or tensor_values(source))
    return out


def assert_logits_of(model, path, scratch):
    assert (
        np.abs(tiny.our_logits(path, TOKENS, scratch) - tiny.transformers_logits(model, TOKENS)).max() < 1e-3
    )


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3-moe", ".expert_group_count", 4),
        ("qwen3-moe", ".expert_used_count", [3, 2]),
        ("qwen3-vl", ".rope.section_order", "ztyx"),
        ("qwen3", ".classifier.activation", "gelu"),
        ("qwen3", ".classifier.pooling_type", 1),
        ("qwen3", ".classifier_free_guidance", True),
        ("qwen3", ".attention.causal", False),
        ("qwen3", ".attention.causal", "false"),
        ("qwen3", ".attention.value_length", 16),
        ("gemma3", ".attention.sliding_window_pattern", [True, False]),
        ("gemma3", ".attention.sliding_window_pattern", "six"),
        ("qwen3.5", ".attention.recurrent_layers", [0.5] * 4),
        ("granite", ".rope.scaling.finetuned", False),
        ("deepseek-v3", ".attention.temperature_scale", 0.1),
        ("granite-moe", ".logit_scale", None),
        ("muse-glimmer", ".attention.sliding_window", None),
    ],
)
def test_a_key_that_we_cannot_follow_is_refused_by_name(name, key, value, saved, tmp_path):
    changed = with_keys(saved(name)[1], tmp_path / "changed.gguf", {key: value})
    assert key.lstrip(".") in ingot("run", changed, "--raw", "-p", "a", "-n", 1, status=1).stderr


OUR_YARN_KEYS = dict.fromkeys([".rope.scaling.attn_factor", ".rope.scaling.yarn_exact_ramp"])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3-moe", {".expert_group_count": 1, ".expert_used_count": [3, 3]}),
        ("qwen3-vl", {".rope.section_order": "tyxz", ".classifier_free_guidance": False}),
        ("gemma4", {".attention.sliding_window_pattern": [1, 0, 1, 0]}),
        ("gemma4", {".attention.sliding_window_pattern": 2}),
        ("llama-yarn-exact", OUR_YARN_KEYS | {".rope.scaling.yarn_truncate": False}),
        ("ministral3", OUR_YARN_KEYS | {".rope.scaling.yarn_log_multiplier": 1.0}),
        ("muse-glimmer", {".rope.freq_base": 5.0, ".rope.freq_base_swa": 10000.0}),
    ],
)
def test_other_spellings_give_the_same_model(name, changes, saved, tmp_path):
    _, ours, model = saved(name)
    assert_logits_of(model, with_keys(ours, tmp_path / "changed.gguf", changes), tmp_path)


@pytest.mark.parametrize("dropped", [OUR_YARN_KEYS, {}])
def test_yarn_attn_factor_changes_nothing_as_in_llama_cpp(dropped, saved, tmp_path):
    """llama.cpp's converter fills it from a config's attn_factor, which transformers ignores."""
    _, ours, model = saved("llama-yarn")
    theirs = with_keys(ours, tmp_path / "theirs.gguf", dropped | {".rope.scaling.yarn_attn_factor": 0.878})
    assert_logits_of(model, theirs, tmp_path)
    tiny.assert_llama_cpp_agrees(theirs, tmp_path)


def test_a_configs_attn_factor_changes_nothing_as_in_transformers(saved, tmp_path):
    source, ours, _ = saved("llama-yarn")
    folder = shutil.copytree(source, tmp_path / "model")
    edit_json(folder / "config.json", rope_parameters=tiny.YARN | {"attn_factor": 0.878})
    key = "llama.rope.scaling.attn_factor"
    assert metadata(convert(folder, tmp_path / "a.gguf", "f32"))[key] == metadata(ours)[key] == 1


@pytest.mark.parametrize("name", ["llama", "llama-yarn", "phi3-longrope"])
def test_attn_factor_multiplies_the_usual_factor_as_in_llama_cpp(name, saved, tmp_path):
    changed = with_keys(saved(name)[1], tmp_path / "changed.gguf", {".rope.scaling.attn_factor": 0.7})
    tiny.assert_llama_cpp_agrees(changed, tmp_path)


def test_layers_may_have_sizes_of_their_own(saved, tmp_path):
    """Layer 1 gets each head and each FFN unit twice, at half the weight."""
    _, ours, model = saved("llama")
    tensors = tensor_values(ours)
    for name in ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"]:
        tensors[f"blk.1.{name}.weight"] = np.tile(tensors[f"blk.1.{name}.weight"], (2, 1))
    for name in ["attn_output", "ffn_down"]:
        tensors[f"blk.1.{name}.weight"] = np.tile(tensors[f"blk.1.{name}.weight"], (1, 2)) / 2
    sizes = {
        ".attention.head_count": [4, 8],
        ".attention.head_count_kv": [2, 4],
        ".feed_forward_length": [96, 192],
    }
    assert_logits_of(model, with_keys(ours, tmp_path / "uneven.gguf", sizes, tensors), tmp_path)


def test_long_rope_needs_both_lists_of_factors(saved, tmp_path):
    ours = saved("phi3-longrope")[1]
    tensors = {name: values for name, values in tensor_values(ours).items() if "factors_short" not in name}
    halved = with_keys(ours, tmp_path / "halved.gguf", {}, tensors)
    assert "rope_factors_short" in ingot("run", halved, "--raw", "-p", "a", status=1).stderr
