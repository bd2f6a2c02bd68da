"""The other forms in which checkpoints, configs and GGUFs hold the models of test_families.py."""

import json
import shutil

import gguf
import numpy as np
import pytest
import tiny
from cluster_support import split
from convert_support import (
    assert_same_tensors,
    convert,
    edit_json,
    finish_gguf,
    make_model,
    metadata,
    random_importance,
    save_imatrix,
    save_weights,
    stored_tensors,
    tensor_values,
)
from safetensors.numpy import load_file
from support import ingot, llama_cpp, tool

TOKENS = tiny.random_tokens()


def rewrite(source, out, tensors, dropped_keys=(), **changed_keys):
    """Keys are named without the architecture. New ones are whole numbers."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(out, architecture)
    for key, field in reader.fields.items():
        name = key.removeprefix(architecture + ".")
        if name != key and name not in dropped_keys:
            writer.add_key_value(
                key, changed_keys.pop(name, field.contents()), field.types[0], field.types[-1]
            )
    for name, value in changed_keys.items():
        writer.add_uint32(f"{architecture}.{name}", value)
    finish_gguf(writer, tensors)
    return out


def assert_same_logits(ours, theirs, scratch):
    assert (
        tiny.our_logits(ours, TOKENS, scratch).tobytes() == tiny.our_logits(theirs, TOKENS, scratch).tobytes()
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "qwen3-vl-moe"])
def test_experts_may_be_stacked_either_way(name, transposed, saved, tmp_path):
    source, expected, model = saved(name)
    folder = shutil.copytree(source, tmp_path / "model")
    weights = {key: value.numpy() for key, value in model.state_dict().items()}
    stacked = [key for key in weights if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    assert stacked
    save_weights(folder, weights | {key: weights[key].swapaxes(1, 2).copy() for key in stacked if transposed})
    assert_same_tensors(
        stored_tensors(convert(folder, tmp_path / "ours.gguf", "f32")), stored_tensors(expected)
    )

    save_weights(folder, weights | {stacked[0]: weights[stacked[0]][1:]})
    assert "is not 12 by" in ingot("convert", folder, "-o", tmp_path / "bad.gguf", status=1).stderr


def test_stacked_experts_may_be_fp8(saved, tmp_path):
    import torch
    from safetensors.torch import save_file

    source, _, model = saved("qwen3-vl-moe")
    folder = shutil.copytree(source, tmp_path / "model")
    exact, stored = dict(model.state_dict()), dict(model.state_dict())
    for key in [key for key in exact if ".experts." in key]:
        stored[key] = exact[key].to(torch.float8_e4m3fn)
        scales = stored[f"{key}_scale_inv"] = torch.rand(12, *(size // 32 for size in exact[key].shape[1:]))
        exact[key] = stored[key].float() * scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
    save_file(exact, folder / "model.safetensors")
    expected = stored_tensors(convert(folder, tmp_path / "expected.gguf", "f32"))
    save_file(stored, folder / "model.safetensors")
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]}
    )
    assert_same_tensors(stored_tensors(convert(folder, tmp_path / "ours.gguf", "f32")), expected)


FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
OPTIONAL_KEYS = {
    "qwen3.5-moe": ["attention.recurrent_layers", "feed_forward_length", "expert_weights_norm"],
    "gemma4-moe": ["attention.scale", "expert_weights_norm"],
    "gemma3": [
        "attention.scale",
        "attention.sliding_window_pattern",
        "attention.key_length_swa",
        "attention.value_length_swa",
        "rope.dimension_count_swa",
        "rope.freq_base_swa",
    ],
    "phi3-window": ["attention.sliding_window_pattern", "attention.key_length", "attention.value_length"],
}


def fused(tensors):
    for both, (first, second) in FUSIONS.items():
        for key in [key for key in tensors if key.endswith(f".{second}.weight")]:
            halves = [tensors.pop(key.replace(second, first)), tensors.pop(key)]
            tensors[key.replace(second, both)] = np.concatenate(halves, axis=-2)
    return tensors


@pytest.mark.parametrize("name", OPTIONAL_KEYS)
def test_a_gguf_may_fuse_matrices_and_leave_out_keys_as_llama_cpps_do(name, saved, tmp_path):
    ours = saved(name)[1]
    theirs = rewrite(ours, tmp_path / "theirs.gguf", fused(tensor_values(ours)), OPTIONAL_KEYS[name])
    assert_same_logits(theirs, ours, tmp_path)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3.5", "gemma3", "gemma4"])
def test_a_gguf_may_fuse_queries_keys_and_values(name, saved, tmp_path):
    ours = saved(name)[1]
    tensors = tensor_values(ours)
    for key in [key for key in tensors if ".attn_q." in key]:
        parts = [tensors.pop(key.replace("attn_q", part)) for part in ("attn_q", "attn_k", "attn_v")]
        tensors[key.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    assert_same_logits(rewrite(ours, tmp_path / "theirs.gguf", tensors), ours, tmp_path)


def test_a_bias_that_is_not_fused_with_its_matrix_is_refused(saved, tmp_path):
    ours = saved("llama-attention-bias")[1]
    tensors = tensor_values(ours)
    parts = [tensors.pop(f"blk.0.attn_{part}.weight") for part in "qkv"]
    mixed = rewrite(ours, tmp_path / "mixed.gguf", tensors | {"blk.0.attn_qkv.weight": np.concatenate(parts)})
    assert ".bias has no place" in ingot("run", mixed, "--raw", "-p", "a", status=1).stderr


def test_an_imatrix_serves_whether_it_or_the_model_has_fused_matrices(saved, tmp_path):
    apart = saved("qwen3.5-moe")[1]
    together = rewrite(apart, tmp_path / "together.gguf", fused(tensor_values(apart)))
    entries, split = random_importance(together), {}
    for name, entry in entries.items():
        module = name.split(".")[2]
        split |= {name.replace(module, part): entry for part in FUSIONS.get(module, [module])}
    matrices = [save_imatrix(tmp_path / f"{i}.imatrix", each) for i, each in enumerate([entries, split])]
    for model in (apart, together):
        results = [
            stored_tensors(convert(model, tmp_path / f"{i}.gguf", "q4_0", "--imatrix", matrix))
            for i, matrix in enumerate(matrices)
        ]
        assert_same_tensors(*results)


@pytest.mark.parametrize(("name", "added"), [("gemma4", 1), ("qwen3", 0)])
def test_gemma4_gets_bos_even_if_its_tokenizer_adds_none(name, added, saved, tmp_path):
    folder = shutil.copytree(saved(name)[0], tmp_path / "model")
    edit_json(folder / "tokenizer.json", post_processor=None)
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    ours = convert(folder, tmp_path / "ours.gguf", "f32")
    bos = metadata(ours)["tokenizer.ggml.bos_token_id"]
    assert json.loads(ingot("tokenize", ours, input="").stdout) == [bos] * added


def test_suppressed_tokens_sink_and_the_others_keep_their_logits(saved, tmp_path):
    source, plain, _ = saved("gemma4-unified")
    folder, banned = shutil.copytree(source, tmp_path / "model"), [7, 300]
    edit_json(folder / "generation_config.json", suppress_tokens=[*banned, 10**6])
    ours = convert(folder, tmp_path / "ours.gguf", "f32")
    assert metadata(ours)["tokenizer.ggml.suppress_tokens"][:2] == banned
    expected = tiny.our_logits(plain, TOKENS, tmp_path)
    expected[:, banned] = -tiny.GEMMA4["final_logit_softcapping"]
    assert np.array_equal(tiny.our_logits(ours, TOKENS, tmp_path), expected)
    assert "tokenizer.ggml.suppress_tokens" in metadata(split(ours, tmp_path / "stages", 2)[-1]["path"])
    edit_json(folder / "generation_config.json", suppress_tokens=["7"])
    assert "suppress_tokens" in ingot("convert", folder, "-o", tmp_path / "bad.gguf", status=1).stderr


def test_gemma3_27bs_scale_is_known_by_its_depth(tmp_path):
    sizes = {"num_hidden_layers": 62, "query_pre_attn_scalar": 16}  # the width over the heads
    tiny.save_model(tiny.Variant("gemma3_text", sizes, base=tiny.GEMMA), tmp_path / "model")
    ours = convert(tmp_path / "model", tmp_path / "ours.gguf", "f32")
    theirs = rewrite(ours, tmp_path / "theirs.gguf", tensor_values(ours), ["attention.scale"])
    assert_same_logits(theirs, ours, tmp_path)


LONG_CONTEXT = {"max_position_embeddings": 1024, "num_attention_heads": 2, "num_key_value_heads": 1}
RELEASED_HEADS = {
    "gemma4-small": {"head_dim": 256, "global_head_dim": 512, "sliding_window": 512},
    "qwen3.5": {
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
    "phi3-window": {"hidden_size": 192, "sliding_window": 511, "initializer_range": 0.1},
}


@pytest.mark.parametrize("name", RELEASED_HEADS)
def test_heads_of_released_sizes_over_several_spans_and_a_turn_of_the_ring(name, tmp_path):
    variant = tiny.VARIANTS[name]
    config = variant.config | LONG_CONTEXT | RELEASED_HEADS[name]
    model = tiny.save_model(tiny.Variant(variant.model_type, config, base=variant.base), tmp_path / "model")
    ours, tokens = convert(tmp_path / "model", tmp_path / "ours.gguf", "f32"), tiny.random_tokens(900)
    logits = tiny.our_logits(ours, tokens, tmp_path)
    assert np.abs(logits - tiny.transformers_logits(model, tokens)).max() < 1e-3
    assert logits.tobytes() == tiny.our_logits(ours, tokens, tmp_path, threads=3, chunk=7).tobytes()


def test_layers_that_share_a_cache_may_hold_keys_of_their_own_to_no_purpose(saved, tmp_path):
    source, ours, _ = saved("gemma4-small")
    folder = shutil.copytree(source, tmp_path / "model")
    weights, tensors = load_file(folder / "model.safetensors"), tensor_values(ours)
    for theirs, name in [("k_proj", "attn_k"), ("v_proj", "attn_v"), ("k_norm", "attn_k_norm")]:
        weights[f"model.layers.5.self_attn.{theirs}.weight"] = tensors[f"blk.1.{name}.weight"]
        tensors[f"blk.5.{name}.weight"] = tensors[f"blk.1.{name}.weight"]
    save_weights(folder, weights)
    assert_same_tensors(stored_tensors(convert(folder, tmp_path / "a.gguf", "f32")), stored_tensors(ours))
    assert_same_logits(rewrite(ours, tmp_path / "b.gguf", tensors), ours, tmp_path)


SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 64,
    "num_hidden_layers": 30,
    "vocab_size": 320,
    "num_attention_heads": 64,
}
LONG = {"type": "su", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
SPARSE_CONFIGS = [
    ("mistral", {}),
    ("mixtral", {}),
    ("qwen2", {"use_sliding_window": True}),
    ("qwen3", {}),
    ("qwen3_moe", {}),
    ("qwen3_vl_text", {}),
    ("qwen3_5_text", {}),
    ("qwen3_5_moe_text", {}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}),
    ("gemma4_text", {}),
    ("gemma4_unified_text", {}),
    ("granite", {}),
    ("granitemoe", {}),
    ("smollm3", {}),
    ("ministral3", {"rope_parameters": tiny.GROWING}),
    ("muse_glimmer_text", {}),
    ("llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 512}),
    ("llama", {"rope_scaling": {}, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 128}),
    ("phi3", {"max_position_embeddings": 8192, "rope_scaling": LONG, "pad_token_id": 0}),
]


@pytest.mark.parametrize(("model_type", "keys"), SPARSE_CONFIGS)
def test_absent_keys_mean_what_they_do_to_transformers(model_type, keys, tmp_path):
    from transformers import AutoConfig

    def described():
        return json.loads(ingot("info", tmp_path, "--metadata", "--json", "-c", 8192).stdout)

    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **SIZES, **keys}))
    sparse = described()
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert "rms_norm_eps" in (tmp_path / "config.json").read_text()
    assert sparse["metadata"] and sparse == described()


@pytest.mark.parametrize(
    ("model_type", "key", "usual", "other"),
    [
        ("bert", "position_embedding_type", "absolute", "relative_key"),
        ("nomic_bert", "rotary_emb_fraction", 1.0, 0.5),
        ("nomic_bert", "rotary_emb_scale_base", None, 512),
        ("nomic_bert", "parallel_block", False, True),
    ],
)
def test_an_encoders_setting_is_taken_only_at_its_usual_value(model_type, key, usual, other, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, key: usual}))
    assert json.loads(ingot("info", tmp_path, "--json").stdout)["layers"] == 12
    edit_json(tmp_path / "config.json", **{key: other})
    assert f"{key} is only supported" in ingot("info", tmp_path, status=1).stderr


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_follows_the_reordered_value_heads(saved, tmp_path):
    import copy

    from peft import LoraConfig, get_peft_model

    source, plain, model = saved("qwen3.5")
    settings = LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(model), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = tiny.transformers_logits(adapted, TOKENS)
    assert np.abs(tiny.our_logits(plain, TOKENS, tmp_path) - expected).max() > 0.02
    for index, base in enumerate([source, plain]):
        merged = convert(base, tmp_path / f"{index}.gguf", "f32", "--lora", tmp_path / "adapter")
        assert np.abs(tiny.our_logits(merged, TOKENS, tmp_path) - expected).max() < 1e-3


def test_an_adapter_changes_both_halves_of_a_fused_gate_and_up(saved, tmp_path):
    import copy

    from peft import LoraConfig, get_peft_model

    source, plain, model = saved("granite4")
    settings = LoraConfig(r=2, lora_alpha=1, target_modules=["input_linear"], init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(model), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = tiny.transformers_logits(adapted, TOKENS)
    assert np.abs(tiny.our_logits(plain, TOKENS, tmp_path) - expected).max() > 0.02
    merged = convert(source, tmp_path / "merged.gguf", "f32", "--lora", tmp_path / "adapter")
    assert np.abs(tiny.our_logits(merged, TOKENS, tmp_path) - expected).max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_the_mtp_head_is_one_more_layer_over_the_next_token_and_the_hidden_row(name, saved, tmp_path):
    """transformers' own layer and norms are the reference, joined as the checkpoint's names say."""
    import torch

    source, _, model = saved(name)
    text, width = model.model, model.config.hidden_size
    torch.manual_seed(1)
    norms = {key: type(text.norm)(width) for key in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]}
    head = torch.nn.ModuleDict(norms | {"fc": torch.nn.Linear(2 * width, width, bias=False)})
    head["layers"] = torch.nn.ModuleList([type(text.layers[3])(model.config, 3)])
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.normal_(0, 0.15)
        tokens, rows = torch.tensor([TOKENS]), len(TOKENS) - 1
        embedded = head.pre_fc_norm_embedding(text.embed_tokens(tokens[:, 1:]))
        stream = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(text(tokens[:, :-1])[0])], -1))
        turns, mask = (
            text.rotary_emb(stream, torch.arange(rows)[None]),
            torch.full((rows, rows), -1e9).triu(1),
        )
        stream = head.layers[0](stream, position_embeddings=turns, attention_mask=mask[None, None])
        expected = model.lm_head(head.norm(stream))[0].numpy()

    folder = shutil.copytree(source, tmp_path / "model")
    root = "model.mtp" if "moe" in name else "mtp"
    added = {f"{root}.{key}": value.numpy() for key, value in head.state_dict().items()}
    save_weights(folder, load_file(folder / "model.safetensors") | added)

    def predicted(quant):
        tool("mtp", convert(folder, tmp_path / f"{quant}.gguf", quant), tmp_path / "out", *TOKENS)
        return np.fromfile(tmp_path / "out", np.float32).reshape(rows, -1)

    assert np.abs(predicted("f32") - expected).max() < 1e-3
    assert tiny.mean_kl(expected, predicted("q8_0")) < 0.02
    tiny.assert_llama_cpp_agrees(tmp_path / "f32.gguf", tmp_path)


def test_a_config_may_name_an_mtp_head_that_the_weights_lack(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3.5")[0], tmp_path / "model")
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    assert metadata(convert(folder, tmp_path / "ours.gguf", "f32"))["qwen35.block_count"] == 4


def test_a_gguf_may_count_an_mtp_head_that_it_lacks(saved, tmp_path):
    ours = saved("qwen3.5")[1]
    theirs = rewrite(
        ours, tmp_path / "theirs.gguf", tensor_values(ours), block_count=5, nextn_predict_layers=1
    )
    assert metadata(theirs)["qwen35.nextn_predict_layers"] == 1
    assert_same_logits(theirs, ours, tmp_path)
    assert json.loads(ingot("info", theirs, "--json").stdout)["layers"] == 4


WIDE = {"hidden_size": 256, "intermediate_size": 256}


@pytest.mark.parametrize("name", ["qwen3.5-2b", "qwen3.5-moe", "gemma4-small", "gemma4-moe", "phi3"])
def test_quantized_bytes_are_llama_cpps(name, tmp_path):
    folder = tmp_path / "model"
    if name in make_model.MODELS:
        heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_attention_heads": 2}
        make_model.make_model(folder, name, **WIDE, **heads, num_hidden_layers=8, vocab_size=320)
    else:
        variant = tiny.VARIANTS[name]
        sides = {"hidden_size_per_layer_input": 128} if name == "gemma4-small" else {}
        tiny.save_model(
            tiny.Variant(variant.model_type, variant.config | WIDE | sides, base=variant.base), folder
        )
    convert(folder, tmp_path / "ours-{quant}.gguf", "f32,q4_k_m,q3_k_m")
    for quant in ["q4_k_m", "q3_k_m"]:
        llama_cpp("llama-quantize", tmp_path / "ours-f32.gguf", tmp_path / "theirs.gguf", quant, 1)
        assert_same_tensors(
            stored_tensors(tmp_path / f"ours-{quant}.gguf"), stored_tensors(tmp_path / "theirs.gguf")
        )
