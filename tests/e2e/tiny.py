"""Tiny random models of every family, saved by transformers, and their logits from each implementation."""

import json
import shutil
from dataclasses import dataclass, field

import numpy as np
from convert_support import make_model
from support import ingot, llama_cpp_program, run, tool

VOCABULARY = 320
LENGTH = 150  # past two cache pages, every window and every original context

DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}

EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "head_dim": 32}

PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
LLAMA3_ROPE = PLAIN_ROPE | {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = PLAIN_ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = PLAIN_ROPE | {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.2, 1.5, 2.0, 3.0, 4.0, 5.0],
    "partial_rotary_factor": 0.75,
}
AXES = PLAIN_ROPE | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}

HYBRID = DECODER | {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": AXES | {"partial_rotary_factor": 0.5},
    "initializer_range": 0.1,
}
HYBRID_EXPERTS = EXPERTS | {
    "head_dim": 64,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 32,
}
GEMMA = DECODER | {"num_hidden_layers": 6, "head_dim": 32, "sliding_window": 20, "initializer_range": 0.1}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 32}
GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50000.0},
    "sliding_attention": PLAIN_ROPE | {"rope_theta": 300.0},
}
GEMMA4 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 3.0,
}
GEMMA4_SMALL = {
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_hidden_layers": 6,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
PHI3 = DECODER | {"pad_token_id": None, "original_max_position_embeddings": 256}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.5,
}
GRANITE = DECODER | MULTIPLIERS | {"rms_norm_eps": 0.01}  # large, so that a wrongly scaled epsilon shows
GRANITE4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 32,
    "tie_word_embeddings": True,
}
MINISTRAL3 = DECODER | {"head_dim": 32, "tie_word_embeddings": True}
GROWING = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
MUSE_GLIMMER = DECODER | {
    "num_hidden_layers": 5,  # so that counting every fourth from the first layer would show
    "head_dim": 32,
    "sliding_window": 20,
    "final_logit_softcapping": 3.0,
    "qk_scale_factor": 1.5,
    "output_multiplier": 0.7,
    "rms_norm_eps": 0.01,  # large, so that its use after a sublayer would show
    "initializer_range": 0.1,
}
GPT_OSS = DECODER | {
    "intermediate_size": 64,  # as in the released models, where a square matrix hides its orientation
    "head_dim": 32,
    "sliding_window": 20,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "rope_parameters": YARN,
}
DEEPSEEK_MOE = DECODER | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "n_group": 4,
    "topk_group": 2,
    "initializer_range": 0.1,
}
LATENT = DEEPSEEK_MOE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
}
LATENT_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
# Past a page of selected positions, with enough heads that no two scores are zero.
INDEXED = LATENT | {"index_n_heads": 24, "index_head_dim": 64, "index_topk": 70}
QWEN3_NEXT = HYBRID | HYBRID_EXPERTS | {"rope_parameters": PLAIN_ROPE | {"partial_rotary_factor": 0.5}}
# Past a page of selected positions, in runs of four. No size of the gates fills a vector.
QWEN4 = HYBRID | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "hc_count": 3,
    "hc_lowrank": 24,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 40,
    "indexer_budget": 68,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
NGRAMS = HYBRID_EXPERTS | {
    "ple_layer_ids": [3],
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 11,  # so that the last is shorter, and the names do not sort as their numbers
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_head_dim": 32,
}
# llama.cpp needs four streams, and an indexer's size that is a power of two but not the head size.
COMPRESSED = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4],
    "num_hash_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 96,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 20,
    "index_n_heads": 24,
    "index_head_dim": 64,
    "index_topk": 9,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "max_position_embeddings": 1024,
    "rope_parameters": YARN,
    "initializer_range": 0.1,
}
# Many heads, a window and a selection of more than a page, and sizes that fill no vector.
COMPRESSED_ODD = {
    "num_hidden_layers": 2,
    "compress_ratios": [128, 4],
    "num_attention_heads": 64,
    "head_dim": 40,
    "qk_rope_head_dim": 10,
    "o_groups": 4,
    "o_lora_rank": 24,
    "sliding_window": 130,
    "index_head_dim": 24,
    "index_topk": 30,
    "hc_mult": 3,
    "hc_eps": 0.01,
    "hc_sinkhorn_iters": 2,
    "rope_parameters": None,
}

QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}
DEEP_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0]}
GEMMA_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


@dataclass
class Variant:
    """`off` changes config.json, and `flat` names weights to neutralise, so that the feature is gone.
    With a `tower`, the rest describes the `text_config` of a model that also sees images, and `outer` has
    the keys beside the two."""

    model_type: str
    config: dict = field(default_factory=dict)
    off: dict = field(default_factory=dict)
    flat: str = ""
    base: dict = field(default_factory=lambda: DECODER)
    in_llama_cpp: bool = True  # False where llama.cpp does not implement the feature
    tower: dict | None = None
    outer: dict = field(default_factory=dict)
    needs_current_llama_cpp: bool = False  # 9222 is too old for the architecture


def rope(parameters, off=PLAIN_ROPE, model_type="llama", **options):
    return Variant(model_type, {"rope_parameters": parameters}, {"rope_parameters": off}, **options)


VARIANTS = {
    "llama": rope(PLAIN_ROPE | {"rope_theta": 500.0}),
    "llama-tied": Variant(
        "llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}, {"rms_norm_eps": 1e-6}
    ),
    "llama-attention-bias": Variant("llama", {"attention_bias": True}, flat="k_proj.bias"),
    "llama-mlp-bias": Variant("llama", {"mlp_bias": True}, flat="gate_proj.bias"),
    "llama-wide-heads": Variant("llama", {"head_dim": 40}, flat="post_attention_layernorm.weight"),
    "llama-linear": rope(PLAIN_ROPE | {"rope_type": "linear", "factor": 2.0}),
    "llama-llama3": rope(LLAMA3_ROPE),
    "llama-yarn": rope(YARN),
    "llama-yarn-factor": rope(YARN | {"attention_factor": 0.9}, YARN),
    "llama-yarn-mscale": rope(YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}, YARN),
    "llama-yarn-betas": rope(YARN | {"beta_fast": 3.0, "beta_slow": 0.2}, YARN, in_llama_cpp=False),
    "llama-yarn-exact": rope(YARN | {"truncate": False}, YARN, in_llama_cpp=False),
    "llama-yarn-outer-length": Variant(
        "llama",
        {"rope_parameters": YARN, "original_max_position_embeddings": 32},
        {"original_max_position_embeddings": 64},
    ),
    "mistral": Variant("mistral", {"sliding_window": None}, flat="input_layernorm.weight"),
    "mistral-window": Variant(
        "mistral", {"sliding_window": 70}, {"sliding_window": None}, in_llama_cpp=False
    ),
    "qwen2": Variant("qwen2", flat="q_proj.bias"),
    "qwen2-yarn": rope(YARN, model_type="qwen2"),
    "qwen2-window": Variant(
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
        {"use_sliding_window": False},
        in_llama_cpp=False,
    ),
    "qwen3": Variant("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, flat="k_norm.weight"),
    "mixtral": Variant("mixtral", {"num_local_experts": 8}, {"num_experts_per_tok": 1}),
    "qwen3-moe": Variant("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, {"norm_topk_prob": False}),
    "qwen3-moe-plain-shares": Variant("qwen3_moe", EXPERTS, {"norm_topk_prob": True}, in_llama_cpp=False),
    "qwen3-vl": Variant(
        "qwen3_vl", {"head_dim": 32, "rope_parameters": AXES}, flat="k_norm.weight", tower=DEEP_TOWER
    ),
    "qwen3-vl-moe": Variant(
        "qwen3_vl_moe",
        EXPERTS | {"moe_intermediate_size": 96, "rope_parameters": AXES},
        {"num_experts_per_tok": 2},
        tower=DEEP_TOWER,
    ),
    "qwen3.5": Variant("qwen3_5_text", flat="A_log", base=HYBRID),
    "qwen3.5-tower": Variant(
        "qwen3_5",
        {"linear_num_value_heads": 2},
        {"rope_parameters": AXES | {"partial_rotary_factor": 1.0}},
        base=HYBRID,
        tower=QWEN_TOWER,
    ),
    "qwen3.5-moe": Variant("qwen3_5_moe_text", HYBRID_EXPERTS, flat="shared_expert_gate.weight", base=HYBRID),
    "gemma3": Variant("gemma3_text", {"final_logit_softcapping": 3.0}, {"sliding_window": 21}, base=GEMMA3),
    "gemma3-tower": Variant(
        "gemma3",
        {"rope_parameters": GEMMA3_ROPES},
        {"rope_parameters": GEMMA3_ROPES | {"sliding_attention": PLAIN_ROPE}},
        base=GEMMA3,
        tower=GEMMA_TOWER,
        outer={"mm_tokens_per_image": 49},
    ),
    "gemma3-scale": Variant(
        "gemma3_text", {"query_pre_attn_scalar": 20}, GEMMA3, base=GEMMA, in_llama_cpp=False
    ),
    "gemma4": Variant("gemma4_text", off={"final_logit_softcapping": None}, base=GEMMA4),
    "gemma4-small": Variant("gemma4_text", GEMMA4_SMALL, flat="embed_tokens_per_layer.weight", base=GEMMA4),
    "gemma4-tower": Variant(
        "gemma4",
        GEMMA4_LARGE,
        flat="layer_scalar",
        base=GEMMA4,
        tower=GEMMA_TOWER | {"position_embedding_size": 4, "num_key_value_heads": 2, "head_dim": 16},
    ),
    "gemma4-unified": Variant("gemma4_unified_text", GEMMA4_LARGE, {"sliding_window": 21}, base=GEMMA4),
    "gemma4-moe": Variant("gemma4_text", GEMMA4_LARGE | GEMMA4_EXPERTS, flat="per_expert_scale", base=GEMMA4),
    "phi3": Variant("phi3", flat="input_layernorm.weight", base=PHI3),
    "phi3-window": Variant(
        "phi3", {"sliding_window": 20}, {"sliding_window": None}, base=PHI3, in_llama_cpp=False
    ),
    "phi3-longrope": Variant(
        "phi3",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
        {"rope_parameters": LONG_ROPE | {"long_factor": LONG_ROPE["short_factor"]}},
        base=PHI3,
    ),
    "granite": Variant("granite", off={"residual_multiplier": 1.0}, base=GRANITE),
    "granite-moe": Variant("granitemoe", off={"num_experts_per_tok": 1}, base=GRANITE),
    "granite4": Variant(
        "granitemoehybrid",
        {"num_local_experts": 0, "num_experts_per_tok": 0},
        {"attention_multiplier": 0.25},
        base=GRANITE4,
    ),
    "granite4-moe": Variant("granitemoehybrid", flat="shared_mlp.output_linear.weight", base=GRANITE4),
    "smollm3": Variant("smollm3", {"num_hidden_layers": 5, "pad_token_id": None}, {"model_type": "llama"}),
    "mistral3": Variant(
        "mistral3",
        {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
        flat="input_layernorm.weight",
        tower=GEMMA_TOWER,
        outer={"tie_word_embeddings": False},
    ),
    "ministral3": rope(GROWING, GROWING | {"llama_4_scaling_beta": 0}, "ministral3", base=MINISTRAL3),
    "ministral3-tower": Variant(
        "mistral3",
        {"model_type": "ministral3", "rope_parameters": GROWING},
        {"rope_parameters": GROWING | {"mscale_all_dim": 0}},
        base=MINISTRAL3,
        tower=GEMMA_TOWER,
    ),
    "muse-glimmer": Variant(
        "muse_glimmer",
        flat="self_attn.gate_proj.weight",
        base=MUSE_GLIMMER,
        tower=GEMMA_TOWER,
        outer={"out_hidden_size": 128, "projector_hidden_size": 32},
        needs_current_llama_cpp=True,
    ),
    "gpt-oss-exact-ramp": rope(YARN | {"truncate": False}, YARN, "gpt_oss", base=GPT_OSS, in_llama_cpp=False),
    "gpt-oss": Variant("gpt_oss", flat="sinks", base=GPT_OSS),
    "glm4-moe": Variant(
        "glm4_moe",
        {"use_qk_norm": True, "attention_bias": True, "head_dim": 32},
        flat="e_score_correction_bias",
        base=DEEPSEEK_MOE,
    ),
    "minimax-m2": Variant(
        "minimax_m2",
        {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 12, "num_experts_per_tok": 3},
        flat="k_norm.weight",
    ),
    "deepseek-v2-groups": Variant(
        "deepseek_v2",
        {"topk_method": "group_limited_greedy", "q_lora_rank": None},
        {"topk_method": "greedy"},
        base=LATENT,
        in_llama_cpp=False,
    ),
    "deepseek-v2": rope(YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}, YARN, "deepseek_v2", base=LATENT),
    "deepseek-v3": Variant(
        "deepseek_v3",
        {"rope_parameters": LATENT_YARN, "num_attention_heads": 64, "num_key_value_heads": 64},
        {"n_group": 1},
        base=LATENT,
    ),
    "glm4-moe-lite": Variant(
        "glm4_moe_lite", {"n_group": 1, "topk_group": 1}, {"routed_scaling_factor": 1.0}, base=LATENT
    ),
    "deepseek-v32": Variant(
        "deepseek_v32",
        {"rope_parameters": LATENT_YARN},
        {"index_topk": 71},
        base=INDEXED,
        needs_current_llama_cpp=True,
    ),
    "glm-dsa": Variant(
        "glm_moe_dsa",
        {"indexer_types": ["full", "shared", "full"]},
        {"indexer_types": ["full", "shared", "shared"]},
        base=INDEXED,
        needs_current_llama_cpp=True,  # 9222 loads it, but has no indexer
    ),
    "qwen3-next": Variant("qwen3_next", flat="A_log", base=QWEN3_NEXT),
    "idefics3": Variant(
        "idefics3",
        {"model_type": "llama", "pad_token_id": None},
        flat="input_layernorm.weight",
        tower=GEMMA_TOWER | {"image_size": 64},
    ),
    "qwen4": Variant("qwen4_text", off={"output_gate_type": "silu"}, base=QWEN4, in_llama_cpp=False),
    "qwen4-exp": Variant(
        "qwen4_exp_text", NGRAMS, {"indexer_budget": 72}, base=QWEN4, needs_current_llama_cpp=True
    ),
    "qwen4-moe-tower": Variant(
        "qwen4_moe",
        NGRAMS | {"ple_layer_ids": [1], "ngram_size": 4, "ple_embed_dim": 60, "output_gate_type": None},
        flat="ple.conv1d.weight",
        base=QWEN4 | {"indexer_compress_ratio": 2},
        tower=QWEN_TOWER,
        in_llama_cpp=False,
    ),
    "deepseek-v4": Variant(
        "deepseek_v4", off={"index_topk": 10}, base=COMPRESSED, needs_current_llama_cpp=True
    ),
    "deepseek-v4-odd": Variant(
        "deepseek_v4", COMPRESSED_ODD, {"hc_sinkhorn_iters": 3}, base=COMPRESSED, in_llama_cpp=False
    ),
    "gpt2": Variant("gpt2", flat="wpe.weight", base=GPT2),
    "gpt2-untied": Variant(
        "gpt2", {"tie_word_embeddings": False, "n_inner": 80}, flat="ln_2.bias", base=GPT2
    ),
}


def usual_value(name, variant):
    """Around which a vector's values lie."""
    if name.endswith("A_log"):
        return -2.0  # a state that lasts for tens of tokens
    adds_one = (
        variant.model_type.startswith(("gemma3", "qwen3_5", "qwen3_next", "qwen4")) and "visual" not in name
    )
    adds_one |= variant.model_type == "muse_glimmer" and name.endswith("layernorm.weight")
    if name.endswith("bias") or (adds_one and not name.endswith("linear_attn.norm.weight")):
        return 0.0
    return 0.5 if variant.model_type.startswith("gemma4") and "_attn" in name else 1.0  # scores are unscaled


def save_model(variant, folder):
    """Returns the transformers model too. Norms and biases are random, so that leaving one out shows."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "bos_token_id": VOCABULARY - 4, "eos_token_id": VOCABULARY - 1}
    settings |= {"initializer_range": 0.2, **variant.base, **variant.config}
    if variant.tower:
        settings = {"text_config": settings, "vision_config": variant.tower, **variant.outer}
    config = AutoConfig.for_model(variant.model_type, **json.loads(json.dumps(settings)))
    kind = AutoModelForImageTextToText if variant.tower else AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            is_vector = parameter.ndim == 1 and parameter.is_floating_point()
            if is_vector or name.endswith(("bias", "ple.conv1d.weight")):  # the last starts as zeros
                parameter.normal_(usual_value(name, variant), 0.3)
            if name.endswith("tid2eid"):  # some tokens get an expert twice, as in pruned models
                parameter.random_(config.n_routed_experts)
            if variant.model_type == "deepseek_v4" and ".mlp." in name and "_proj" in name:
                parameter *= 0.03 if "down_proj" in name else 7  # so that the SwiGLU's limit is reached
    model.save_pretrained(folder)
    make_model.write_tokenizer(folder, VOCABULARY)
    return model


def copy_with_feature_off(variant, source, folder):
    from safetensors.numpy import load_file, save_file

    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(variant.off)
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        if variant.flat and name.endswith(variant.flat):
            weights[name] = np.full_like(weights[name], 1 if "norm.weight" in name or "scal" in name else 0)
    save_file(weights, folder / "model.safetensors")
    return folder


def random_tokens(count=LENGTH):
    return np.random.default_rng(0).integers(0, VOCABULARY, count).tolist()


def tokens_for_gpu(name):
    """At one of the usual tokens, two of MiniMax's experts score within 0.0011, and f16 can swap them. Of 300
    seeds, this one leaves the widest least gap in transformers: 0.0018."""
    return np.random.default_rng(97 if name == "minimax-m2" else 0).integers(0, VOCABULARY, LENGTH).tolist()


def transformers_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def our_logits(gguf, tokens, scratch, threads=1, chunk=256, cache="f32", **options):
    out = scratch / "logits.f32"
    tool("logits", gguf, out, threads, chunk, cache, *tokens, **options)
    return np.fromfile(out, np.float32).reshape(len(tokens), -1)


def assert_llama_cpp_agrees(gguf, scratch, program=None):
    text = "The quick brown fox jumps over the lazy dog, 1234567890 times. " * 2
    flags = ["-c", 256, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
    program = program or llama_cpp_program("llama-debug")
    run(program, "-m", gguf, "-p", text, *flags, "--save-logits", "--logits-output-dir", scratch)
    theirs = np.fromfile(scratch / f"llamacpp-{gguf.stem}.bin", np.float32)
    tokens = np.fromfile(scratch / f"llamacpp-{gguf.stem}-tokens.bin", np.int32).tolist()
    assert tokens == json.loads(ingot("tokenize", gguf, input=text).stdout) and len(tokens) > 64
    # llama.cpp looks GELU up in a table of f16 values.
    assert np.abs(our_logits(gguf, tokens, scratch)[-1] - theirs).max() < 0.01


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_kl(reference, other):
    p, q = log_softmax(reference), log_softmax(other)
    return float((np.exp(p) * (p - q)).sum(-1).mean())
