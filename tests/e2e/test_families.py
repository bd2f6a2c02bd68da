"""Each family's logits against transformers and llama.cpp."""

import json
import shutil

import numpy as np
import pytest
import tiny
from convert_support import convert
from current_llama_cpp import current_llama_cpp
from support import GPT2, SMOLLM2, hub_folder, ingot, llama_cpp_says, outside_data

TOLERANCE = 1e-3
# No repeats: they drive GPT-2's logits past 300, where transformers' f32 is itself 2e-3 from its f64.
PROSE = (
    "Molten metal is poured into a mould and left to cool. The bar that comes out is easy to stack, weigh "
    "and carry, which is why traders across the Mediterranean shipped copper in that form 3,000 years ago. "
    "Today a single crystal of silicon, grown slowly from a seed, goes by the same name; it is sliced into "
    "wafers, polished, and sent on to become processors."
)


def token_ids(model, text, *flags):
    return json.loads(ingot("tokenize", model, *flags, input=text).stdout)


@pytest.mark.parametrize("name", tiny.VARIANTS)
def test_logits_match_transformers_and_only_with_the_feature_on(name, saved, tmp_path):
    folder, gguf, model = saved(name)
    tokens = tiny.random_tokens()
    expected = tiny.transformers_logits(model, tokens)
    assert np.abs(tiny.our_logits(gguf, tokens, tmp_path) - expected).max() < TOLERANCE

    without = tiny.copy_with_feature_off(tiny.VARIANTS[name], folder, tmp_path / "off")
    gguf = convert(without, tmp_path / "off.gguf", "f32")
    assert np.abs(tiny.our_logits(gguf, tokens, tmp_path) - expected).max() > 20 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("granite", key) for key in tiny.MULTIPLIERS),
        *(
            ("muse-glimmer", key)
            for key in ("qk_scale_factor", "output_multiplier", "final_logit_softcapping")
        ),
    ],
)
def test_each_multiplier_counts(name, key, saved, tmp_path):
    folder, _, model = saved(name)
    without = tiny.copy_with_feature_off(tiny.Variant(name, off={key: 1.0}), folder, tmp_path / "off")
    gguf, tokens = convert(without, tmp_path / "off.gguf", "f32"), tiny.random_tokens()
    difference = tiny.our_logits(gguf, tokens, tmp_path) - tiny.transformers_logits(model, tokens)
    assert np.abs(difference).max() > 20 * TOLERANCE


IN_LLAMA_CPP = [name for name, variant in tiny.VARIANTS.items() if variant.in_llama_cpp]


@pytest.mark.parametrize("name", [n for n in IN_LLAMA_CPP if not tiny.VARIANTS[n].needs_current_llama_cpp])
def test_llama_cpp_loads_our_file_and_agrees(name, saved, tmp_path):
    tiny.assert_llama_cpp_agrees(saved(name)[1], tmp_path)


@pytest.mark.parametrize("name", IN_LLAMA_CPP)
def test_current_llama_cpp_loads_our_file_and_agrees(name, saved, tmp_path):
    program = current_llama_cpp("bin", "llama-debug")
    tiny.assert_llama_cpp_agrees(saved(name)[1], tmp_path, program)


@pytest.mark.parametrize("name", ["llama", "llama-linear", "llama-llama3", "llama-yarn", "qwen2-window"])
def test_the_older_config_spelling_gives_the_same_logits(name, saved, tmp_path):
    folder, gguf, _ = saved(name)
    old = shutil.copytree(folder, tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    scaling["type"] = scaling.pop("rope_type")
    config["rope_scaling"] = None if scaling["type"] == "default" else scaling
    for newer in ["head_dim", "layer_types", "dtype"]:
        config.pop(newer, None)
    (old / "config.json").write_text(json.dumps(config))
    tokens = tiny.random_tokens()
    ours = tiny.our_logits(convert(old, tmp_path / "old.gguf", "f32"), tokens, tmp_path)
    assert ours.tobytes() == tiny.our_logits(gguf, tokens, tmp_path).tobytes()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' is not supported"),
        ("llama", {"hidden_act": "relu"}, "'relu' is not supported"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"hidden_size": "64"}, "hidden_size must be a whole number"),
        ("llama", {"num_hidden_layers": 10**6}, "number of layers"),
        ("llama", {"num_key_value_heads": 3}, "cannot share"),
        ("llama", {"rope_scaling": {"type": "wavy"}}, "'wavy' is not supported"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "rope settings"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu", "hidden_activation": "silu"}, "'relu' is not supported"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("qwen3-moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"partial_rotary_factor": 0.5}}}, "whole heads"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 64, "rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("gpt2", {"activation_function": "relu", "hidden_act": "gelu_new"}, "'relu' is not supported"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "cannot share 4 key heads"),
        ("qwen3.5", {"linear_value_head_dim": 16}, "linear_value_head_dim"),
        ("qwen3.5", {"layer_types": ["linear_attention"]}, "for layer 1"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no earlier layer of its kind"),
        ("phi3-longrope", {"rope_parameters": tiny.LONG_ROPE | {"long_factor": [1]}}, "must list 6"),
        ("granite", {"attention_multiplier": 0}, "attention_multiplier"),
        ("granite", {"residual_multiplier": 1e-20}, "the residual's scale"),
        ("granite4", {"layer_types": ["attention", "mamba"], "position_embedding_type": "nope"}, "Mamba"),
        ("granite4-moe", {"layer_types": ["linear_attention", "full_attention"]}, "Mamba"),
        ("granite4", {"layer_types": None}, "Mamba"),
        ("granite4", {"position_embedding_type": None}, "position_embedding_type"),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 1, 0]}, "no_rope_layers"),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}, "no_rope_layer_interval"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
        ("smollm3", {"layer_types": ["sliding_attention"] * 5}, "layer_types"),
        ("ministral3", {"rope_parameters": tiny.YARN}, "llama_4_scaling_beta is missing"),
        (
            "ministral3",
            {"rope_parameters": tiny.GROWING | {"llama_4_scaling_beta": 1e9}},
            "temperature scale",
        ),
        ("mistral3", {"model_type": "mistral4"}, "model_type is only supported as mistral"),
        ("muse-glimmer", {"layer_rope_theta": [10000] * 5}, "layer_rope_theta"),
        ("muse-glimmer", {"layer_rope_theta": [0, 10000, 500, 10000, 0]}, "layer 2 differs"),
        ("muse-glimmer", {"post_norm_eps": 1e-5}, "post_norm_eps"),
        ("muse-glimmer", {"output_multiplier": 0}, "output_multiplier"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(name, changes, words, saved, tmp_path):
    folder = tiny.copy_with_feature_off(tiny.Variant(name, off=changes), saved(name)[0], tmp_path / "model")
    message = ingot("convert", folder, "-q", "f32", "-o", tmp_path / "out.gguf", status=1).stderr
    assert words in message and "config.json" in message
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    "name",
    [
        "qwen3.5-moe",
        "gemma3",
        "gemma4-small",
        "gemma4-moe",
        "phi3-window",
        "qwen3-vl",
        "ministral3",
        "muse-glimmer",
    ],
)
def test_each_kind_of_layer_has_the_same_bits_for_any_threads_and_chunks(name, saved, tmp_path):
    gguf, tokens = convert(saved(name)[0], tmp_path / "q8_0.gguf", "q8_0"), tiny.random_tokens(256)
    ways = [(1, 256), (1, 1), (3, 17)]
    assert len({tiny.our_logits(gguf, tokens, tmp_path, *way, "f16").tobytes() for way in ways}) == 1


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_a_rounded_cache_stays_near_the_exact_one(cache, saved, tmp_path):
    gguf, tokens = saved("qwen3")[1], tiny.random_tokens()
    exact = tiny.our_logits(gguf, tokens, tmp_path)
    assert 0 < tiny.mean_kl(exact, tiny.our_logits(gguf, tokens, tmp_path, cache=cache)) < 2e-3


@pytest.mark.parametrize("repo", [SMOLLM2, GPT2])
def test_real_models_match_transformers(repo, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    folder = hub_folder(repo)
    tokens = token_ids(folder, PROSE)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    ours = tiny.our_logits(convert(folder, tmp_path / "f32.gguf", "f32"), tokens, tmp_path, threads=2)
    (tmp_path / "f32.gguf").unlink()
    assert np.abs(ours - tiny.transformers_logits(model, tokens)).max() < TOLERANCE


@pytest.fixture(scope="module", params=["q8_0", "q4_k_m"])
def quantized(request, tmp_path_factory):
    return convert(hub_folder(SMOLLM2), tmp_path_factory.mktemp("real") / "model.gguf", request.param)


def test_logits_have_the_same_bits_for_any_threads_and_chunks(quantized, tmp_path):
    tokens = token_ids(quantized, "Nothing about a row may depend on how the work was cut up. " * 5)
    results = {
        tiny.our_logits(quantized, tokens, tmp_path, threads, chunk, "f16").tobytes()
        for threads, chunk in [(1, 256), (2, 1), (3, 17)]
    }
    assert len(results) == 1


def test_llama_cpp_measures_our_perplexity(quantized, tmp_path):
    size, chunks = 256, 3
    text = tmp_path / "text.txt"
    text.write_text(outside_data("text", "wikitext-2-valid.txt").read_text()[:8000])
    flags = ["-m", quantized, "-f", text, "-c", size, "-b", size, "--chunks", chunks]
    theirs = float(llama_cpp_says(r"Final estimate: PPL = ([\d.]+) ", "llama-perplexity", *flags))

    tokens, losses = token_ids(quantized, text.read_text(), "--plain"), []
    for chunk in np.array(tokens[: size * chunks]).reshape(chunks, size):
        logits = tiny.our_logits(quantized, chunk.tolist(), tmp_path, threads=2, cache="f16")
        scored = np.arange(size // 2, size - 1)  # llama-perplexity scores each chunk's second half
        losses += (-tiny.log_softmax(logits[scored])[np.arange(len(scored)), chunk[scored + 1]]).tolist()
    ours = np.exp(np.mean(losses))
    print(f"perplexity: ours {ours:.4f}, llama.cpp {theirs:.4f}")
    assert abs(ours / theirs - 1) < 0.01
