"""What the large families' released checkpoints hold, and hollow copies of them.

The settings were read from the copies of each config.json in the repository ai-dynamo/aiconfigurator. The
tensors' names, types and shapes, and the totals, were read from public listings of the safetensors headers.
Qwen3.8-Flash-Next's settings are from copies in other projects' tests. GLM-4.7's are from an abridged copy,
and we found no listing of its tensors.
"""

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass

from convert_support import make_model


def sizes(model_type, layers, width, ffn, heads, kv_heads, vocabulary, context):
    keys = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    )
    values = zip(keys.split(), [layers, width, ffn, heads, kv_heads, vocabulary], strict=True)
    fixed = {"hidden_act": "silu", "tie_word_embeddings": False}
    return {"model_type": model_type, "max_position_embeddings": context, **dict(values), **fixed}


def experts(count, used, width, dense, factor, groups=1, groups_used=1):
    return {
        "n_routed_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": width,
        "first_k_dense_replace": dense, "routed_scaling_factor": factor, "n_group": groups,
        "topk_group": groups_used, "n_shared_experts": 1, "norm_topk_prob": True, "topk_method": "noaux_tc",
    }  # fmt: skip


def latent(query_rank, unrotated, values):
    ranks = {"q_lora_rank": query_rank, "kv_lora_rank": 512}
    return ranks | {"qk_nope_head_dim": unrotated, "qk_rope_head_dim": 64, "v_head_dim": values}


def yarn(base, factor, beta_fast):
    scaling = {"type": "yarn", "factor": factor, "beta_fast": beta_fast, "beta_slow": 1, "mscale": 1.0}
    scaling |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
    return {"rope_theta": base, "rope_scaling": scaling}


def indexer(heads):
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": 2048}


SIGMOID = {"scoring_func": "sigmoid", "moe_layer_freq": 1}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
PACKED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
PACKED |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}}}

GPT_OSS = sizes("gpt_oss", 24, 2880, 2880, 64, 8, 201088, 131072) | {
    "head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "attention_bias": True,
    "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 12, "swiglu_limit": 7.0,
    "rope_theta": 150000, "quantization_config": {"quant_method": "mxfp4"},
    "rope_scaling": {
        "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False,
    },
}  # fmt: skip
GLM = sizes("glm4_moe", 92, 5120, 12288, 96, 8, 151552, 202752) | experts(160, 8, 1536, 3, 2.5)
GLM |= {"head_dim": 128}
MINIMAX = sizes("minimax_m2", 62, 3072, 1536, 48, 8, 200064, 204800) | {
    "head_dim": 128, "rotary_dim": 64, "rope_theta": 5000000, "num_local_experts": 256,
    "num_experts_per_tok": 8, "scoring_func": "sigmoid", "use_qk_norm": True, "qk_norm_type": "per_layer",
    "use_routing_bias": True, "shared_intermediate_size": 0, "use_mtp": True, "num_mtp_modules": 3,
    "quantization_config": FP8 | {"fmt": "float8_e4m3fn"},
}  # fmt: skip
DEEPSEEK = sizes("deepseek_v3", 61, 7168, 18432, 128, 128, 129280, 163840) | latent(1536, 128, 128) | SIGMOID
DEEPSEEK |= experts(256, 8, 2048, 3, 2.5, 8, 4) | yarn(10000, 40, 32) | {"quantization_config": FP8}
DEEPSEEK_SPARSE = DEEPSEEK | indexer(64) | {"model_type": "deepseek_v32"}
DEEPSEEK_SPARSE |= {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}}
KIMI = sizes("kimi_k2", 61, 7168, 18432, 64, 64, 163840, 131072) | latent(1536, 128, 128) | SIGMOID
KIMI |= experts(384, 8, 2048, 1, 2.827) | yarn(50000, 32, 1) | {"quantization_config": FP8}
KIMI_TEXT = KIMI | yarn(50000, 64, 32) | {"max_position_embeddings": 262144, "quantization_config": PACKED}
KIMI_WRAPPED = {"model_type": "kimi_k25", "text_config": KIMI_TEXT, "vision_config": {"patch_size": 14}}
GLM_FLASH = sizes("glm4_moe_lite", 47, 2048, 10240, 20, 20, 154880, 202752) | latent(768, 192, 256)
GLM_FLASH |= experts(64, 4, 1536, 1, 1.8) | {"partial_rotary_factor": 1.0, "rope_scaling": None}
GLM_SPARSE = sizes("glm_moe_dsa", 78, 6144, 12288, 64, 64, 154880, 202752) | latent(2048, 192, 256) | SIGMOID
GLM_SPARSE |= experts(256, 8, 2048, 3, 2.5) | indexer(32) | {"head_dim": 64, "indexer_rope_interleave": True}
QWEN_NEXT = sizes("qwen3_next", 48, 2048, 5120, 16, 2, 151936, 262144) | {
    "head_dim": 256, "partial_rotary_factor": 0.25, "rope_theta": 10000000, "full_attention_interval": 4,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "num_experts": 512, "num_experts_per_tok": 10,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "norm_topk_prob": True,
    "decoder_sparse_step": 1, "mlp_only_layers": [],
}  # fmt: skip
QWEN4_TEXT = sizes("qwen4_exp_text", 48, 2560, None, 24, 2, 248320, 262144) | {
    "head_dim": 256, "partial_rotary_factor": 0.25, "output_gate_type": "sigmoid", "eos_token_id": 248044,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12, "mtp_num_hidden_layers": 1,
    "linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "num_experts": 512, "num_experts_per_tok": 10,
    "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640, "hc_count": 4, "hc_lowrank": 320,
    "indexer_budget": 2048, "indexer_compress_ratio": 4, "indexer_head_dim": 128, "indexer_kv_heads": 1,
    "indexer_n_heads": 4, "ple_layer_ids": [2], "ple_embed_dim": 2560, "ple_conv_kernel_size": 4,
    "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20000000, "split_ngram_parts": 128,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25,
        "mrope_interleaved": True, "mrope_section": [11, 11, 10],
    },
}  # fmt: skip
QWEN4 = {"model_type": "qwen4_exp", "text_config": QWEN4_TEXT, "vision_config": {"depth": 27}}
V4_FLASH = sizes("deepseek_v4", 43, 4096, None, 64, 1, 129280, 1048576) | {
    "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024,
    "sliding_window": 128, "compress_ratios": [0, 0] + [4, 128] * 20 + [4, 0], "compress_rope_theta": 160000,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "hc_mult": 4, "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6, "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
    "n_shared_experts": 1, "num_hash_layers": 3, "norm_topk_prob": True, "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "swiglu_limit": 10.0, "expert_dtype": "fp4",
    "num_nextn_predict_layers": 1, "quantization_config": FP8 | {"scale_fmt": "ue8m0"}, "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn", "factor": 16, "beta_fast": 32, "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
}  # fmt: skip
V4_PRO = V4_FLASH | {
    "num_hidden_layers": 61, "hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536,
    "o_groups": 16, "index_topk": 1024, "n_routed_experts": 384, "moe_intermediate_size": 3072,
    "compress_ratios": [128, 128] + [4, 128] * 29 + [4, 0],
}  # fmt: skip


def plain(name, *shape, dtype="BF16"):
    return {f"{name}.weight": (dtype, shape)}


def fp8(name, rows, columns):
    scales = {f"{name}.weight_scale_inv": ("F32", (math.ceil(rows / 128), math.ceil(columns / 128)))}
    return plain(name, rows, columns, dtype="F8_E4M3") | scales


def int4(name, rows, columns):
    return {
        f"{name}.weight_packed": ("I32", (rows, columns // 8)),
        f"{name}.weight_scale": ("BF16", (rows, columns // 32)),
        f"{name}.weight_shape": ("I32", (2,), struct.pack("<2i", rows, columns)),
    }


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def ffn(name, stored, width, hidden, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = (f"{name}.{part}" for part in names)
    return stored(gate, hidden, width) | stored(up, hidden, width) | stored(down, width, hidden)


def routed(name, count, *rest):
    return {key: value for n in range(count) for key, value in ffn(f"{name}.experts.{n}", *rest).items()}


def norms(width):
    return plain("input_layernorm", width) | plain("post_attention_layernorm", width)


def projections(stored, width, queries, keys, outputs):
    out = stored("q_proj", queries, width) | stored("k_proj", keys, width) | stored("v_proj", keys, width)
    return under("self_attn.", out | stored("o_proj", width, outputs))


def stack(config, layers):
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    out = plain("model.embed_tokens", vocabulary, width) | plain("lm_head", vocabulary, width)
    for n, layer in enumerate(layers):
        out |= under(f"model.layers.{n}.", norms(width) | layer)
    return out | plain("model.norm", width)


def gpt_oss_tensors():
    layer = projections(plain, 2880, 4096, 512, 4096) | plain("mlp.router", 32, 2880)
    layer |= {"self_attn.sinks": ("BF16", (64,)), "mlp.router.bias": ("BF16", (32,))}
    for name, rows in {"q": 4096, "k": 512, "v": 512, "o": 2880}.items():
        layer[f"self_attn.{name}_proj.bias"] = "BF16", (rows,)
    for name, rows in {"gate_up": 5760, "down": 2880}.items():
        parts = {"bias": ("BF16", (32, rows)), "blocks": ("U8", (32, rows, 90, 16))}
        layer |= under(f"mlp.experts.{name}_proj_", parts | {"scales": ("U8", (32, rows, 90))})
    return stack(GPT_OSS, [layer] * 24)


def minimax_tensors():
    layer = projections(fp8, 3072, 6144, 1024, 6144)
    layer |= plain("self_attn.q_norm", 6144) | plain("self_attn.k_norm", 1024)
    layer |= routed("block_sparse_moe", 256, fp8, 3072, 1536, ("w1", "w3", "w2"))
    layer |= plain("block_sparse_moe.gate", 256, 3072, dtype="F32")
    return stack(MINIMAX, [layer | {"block_sparse_moe.e_score_correction_bias": ("F32", (256,))}] * 62)


def latent_tensors(config, stored, expert_stored, mtp=None):
    """`mtp` is None, or the copies of the embedding and the head that the MTP layer has."""
    width, heads, rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    keys, values = config["qk_nope_head_dim"], config["v_head_dim"]
    count, hidden = config["n_routed_experts"], config["moe_intermediate_size"]
    mixer = stored("q_a_proj", rank, width) | stored("q_b_proj", heads * (keys + 64), rank)
    mixer |= stored("kv_a_proj_with_mqa", 576, width) | stored("kv_b_proj", heads * (keys + values), 512)
    mixer |= (
        stored("o_proj", width, heads * values) | plain("q_a_layernorm", rank) | plain("kv_a_layernorm", 512)
    )
    if index_heads := config.get("index_n_heads"):
        parts = stored("wq_b", index_heads * 128, rank) | stored("wk", 128, width) | plain("k_norm", 128)
        parts |= plain("weights_proj", index_heads, width) | {"k_norm.bias": ("BF16", (128,))}
        mixer |= under("indexer.", parts)
    mixer = under("self_attn.", mixer)
    sparse = mixer | routed("mlp", count, expert_stored, width, hidden) | plain("mlp.gate", count, width)
    sparse |= ffn("mlp.shared_experts", stored, width, hidden)
    sparse["mlp.gate.e_score_correction_bias"] = "F32", (count,)
    layers = [mixer | ffn("mlp", stored, width, config["intermediate_size"])] * config[
        "first_k_dense_replace"
    ]
    layers += [sparse] * (config["num_hidden_layers"] - len(layers))
    if mtp is not None:
        layers.append(sparse | plain("eh_proj", width, 2 * width))
        for name in ["enorm", "hnorm", "shared_head.norm"]:
            layers[-1] |= plain(name, width)
        for name in mtp:
            layers[-1] |= plain(name, config["vocab_size"], width)
    return stack(config, layers)


def kimi_tensors():
    """Two tensors stand for the vision tower and its projector."""
    tower = plain("vision_tower.patch_embed.proj", 1152, 3, 14, 14) | plain("mm_projector.pre_norm", 1152)
    return under("language_model.", latent_tensors(KIMI_TEXT, plain, int4)) | tower


def qwen_next_tensors():
    mixture = routed("mlp", 512, plain, 2048, 512) | ffn("mlp.shared_expert", plain, 2048, 512)
    mixture |= plain("mlp.gate", 512, 2048) | plain("mlp.shared_expert_gate", 1, 2048)
    full = mixture | projections(plain, 2048, 8192, 512, 4096)
    full |= plain("self_attn.q_norm", 256) | plain("self_attn.k_norm", 256)
    delta = plain("in_proj_qkvz", 12288, 2048) | plain("in_proj_ba", 64, 2048) | plain("out_proj", 2048, 4096)
    delta |= (
        plain("conv1d", 8192, 1, 4)
        | plain("norm", 128)
        | dict.fromkeys(["A_log", "dt_bias"], ("BF16", (32,)))
    )
    mtp = under("layers.0.", full | norms(2048)) | plain("fc", 2048, 4096)
    for name in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
        mtp |= plain(name, 2048)
    layers = ([mixture | under("linear_attn.", delta)] * 3 + [full]) * 12
    return stack(QWEN_NEXT, layers) | under("mtp.", mtp)


def qwen4_tensors():
    """One tensor stands for the vision tower's 333."""

    def gates(name, writes=True):
        parts = plain("hc_norm", 10240) | plain("input_mix_weight_down", 320, 10240)
        parts |= plain("input_mix_weight_up", 10240, 320) | (
            plain("block_inject_weight", 4, 10240) if writes else {}
        )
        return under(f"{name}.", parts)

    def integers(values):
        return "I64", (len(values),), struct.pack(f"<{len(values)}q", *values)

    both = gates("attn_hyper_connection") | gates("mlp_hyper_connection") | plain("mlp.gate", 512, 2560)
    both |= ffn("mlp.shared_expert", plain, 2560, 640) | plain("mlp.shared_expert_gate", 1, 2560)
    both["mlp.experts.gate_up_proj"] = "BF16", (512, 1280, 2560)
    both["mlp.experts.down_proj"] = "BF16", (512, 2560, 640)
    indexer = plain("index_qk_proj", 640, 2560) | plain("q_layernorm", 128) | plain("k_layernorm", 128)
    sparse = both | projections(plain, 2560, 12288, 512, 6144) | under("self_attn.indexer.", indexer)
    sparse |= plain("self_attn.q_norm", 256) | plain("self_attn.k_norm", 256)
    delta = plain("conv1d", 10240, 1, 4) | plain("norm", 128) | plain("out_proj", 2560, 6144)
    delta |= dict.fromkeys(["A_log", "dt_bias"], ("BF16", (48,)))
    for name, rows in {"qkv": 10240, "z": 6144, "b": 48, "a": 48}.items():
        delta |= plain(f"in_proj_{name}", rows, 2560)
    table = {"layer_multipliers": integers([3, 5, 7]), "ngram_heads_vocab_sizes": integers([20000003] * 16)}
    table["ngram_heads_offsets"] = integers([20000003 * head for head in range(16)])
    for shard in range(128):
        table |= plain(f"ngram_embedding.shard_{shard}", 2500012, 160)
    ngrams = under("ple_embedding.", table) | plain("key_proj", 10240, 2560) | plain("value_proj", 2560, 2560)
    ngrams |= plain("conv1d", 10240, 1, 4)
    for name in ["key", "query", "conv"]:
        ngrams |= plain(f"norm_{name}", 10240)
    text = (
        plain("embed_tokens", 248320, 2560)
        | gates("hyper_connection_mixer", False)
        | under("layers.1.ple.", ngrams)
    )
    for n in range(48):
        text |= under(f"layers.{n}.", sparse if n % 4 == 3 else both | under("linear_attn.", delta))
    mtp = under("layers.0.", sparse) | gates("hyper_connection_mixer", False)
    mtp |= plain("fc_embedding", 2560, 2560) | plain("pre_fc_norm_embedding", 2560)
    mtp |= plain("fc_hidden", 2560, 2560) | plain("pre_fc_norm_hidden", 10240)
    outer = plain("lm_head", 248320, 2560) | plain("model.visual.pos_embed", 448_931_056)
    return under("model.language_model.", text) | under("mtp.", mtp) | outer


def v4_flash_tensors():
    def scaled(name, rows, columns):
        return plain(name, rows, columns, dtype="F8_E4M3") | {
            f"{name}.scale": ("F8_E8M0", (rows // 128, columns // 128))
        }

    def fp4(name, rows, columns):
        return plain(name, rows, columns // 2, dtype="I8") | {
            f"{name}.scale": ("F8_E8M0", (rows, columns // 32))
        }

    def mixing(name, gates, parts):
        shapes = {"fn": (gates, 16384), "base": (gates,), "scale": (parts,)}
        return {f"hc_{name}_{part}": ("F32", shape) for part, shape in shapes.items()}

    def compressor(ratio, size):
        width = 2 * size if ratio == 4 else size
        parts = plain("wkv", width, 4096) | plain("wgate", width, 4096) | plain("norm", size)
        return under("compressor.", parts | {"ape": ("F32", (ratio, width))})

    def layer(ratio, hashed):
        mixer = scaled("wq_a", 1024, 4096) | scaled("wq_b", 32768, 1024) | scaled("wkv", 512, 4096)
        mixer |= scaled("wo_a", 8192, 4096) | scaled("wo_b", 4096, 8192) | {"attn_sink": ("F32", (64,))}
        mixer |= plain("q_norm", 1024) | plain("kv_norm", 512) | (compressor(ratio, 512) if ratio else {})
        if ratio == 4:
            mixer |= under(
                "indexer.", compressor(4, 128) | scaled("wq_b", 8192, 1024) | plain("weights_proj", 64, 4096)
            )
        names = "w1", "w3", "w2"
        out = (
            under("attn.", mixer) | routed("ffn", 256, fp4, 4096, 2048, names) | plain("ffn.gate", 256, 4096)
        )
        out |= (
            ffn("ffn.shared_experts", scaled, 4096, 2048, names)
            | mixing("attn", 24, 3)
            | mixing("ffn", 24, 3)
        )
        out |= {"ffn.gate.tid2eid": ("I64", (129280, 6))} if hashed else {"ffn.gate.bias": ("F32", (256,))}
        return out | plain("attn_norm", 4096) | plain("ffn_norm", 4096)

    end = plain("norm", 4096) | mixing("head", 4, 1)
    mtp = layer(0, False) | end | plain("enorm", 4096) | plain("hnorm", 4096)
    out = under("mtp.0.", mtp | scaled("e_proj", 4096, 4096) | scaled("h_proj", 4096, 4096))
    for n, ratio in enumerate(V4_FLASH["compress_ratios"][:43]):
        out |= under(f"layers.{n}.", layer(ratio, n < 3))
    return out | end | plain("embed", 129280, 4096) | plain("head", 129280, 4096)


@dataclass
class Release:
    config: dict
    billions: float  # of parameters without an MTP layer, as the model is known by
    tensors: Callable | None = None
    listed: tuple | None = None  # the listing's numbers of tensors and of stored values
    listed_bytes: tuple | None = None  # or those of tensors and of bytes
    rounded: float = 0.01  # how far `billions` may be off


COPIES = "embed_tokens", "shared_head.head"
RELEASES = {
    "gpt-oss-20b": Release(GPT_OSS, 20.91, gpt_oss_tensors, (459, 11_956_805_184)),
    "GLM-4.7": Release(GLM, 355),
    "GLM-4.7-Flash": Release(
        GLM_FLASH, 30, lambda: latent_tensors(GLM_FLASH, plain, plain, COPIES), (9703, 31_221_488_576)
    ),
    "GLM-5.1": Release(
        GLM_SPARSE, 744, lambda: latent_tensors(GLM_SPARSE, plain, plain, ()), (59870, 753_864_139_008)
    ),
    "MiniMax-M2.7": Release(MINIMAX, 229, minimax_tensors, (96103, 228_703_644_928)),
    "DeepSeek-V3": Release(
        DEEPSEEK, 671, lambda: latent_tensors(DEEPSEEK, fp8, fp8, COPIES), (91991, 684_531_386_000)
    ),
    "DeepSeek-V3.2": Release(DEEPSEEK_SPARSE, 671),
    "Kimi-K2": Release(KIMI, 1026),
    "Kimi-K2.5": Release(KIMI_WRAPPED, 1026, kimi_tensors),
    "Qwen3-Next-80B": Release(QWEN_NEXT, 80, qwen_next_tensors, (75944, 81_324_862_720)),
    "Qwen3.8-Flash-Next": Release(QWEN4, 125.7, qwen4_tensors, (1658 - 332, 179_999_981_459)),
    "DeepSeek-V4-Flash": Release(V4_FLASH, 284, v4_flash_tensors, listed_bytes=(69187, 159_609_485_896)),
    "DeepSeek-V4-Pro": Release(V4_PRO, 1600, rounded=0.05),
}
VALUE_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I32": 4, "I64": 8}


def write_hollow_checkpoint(folder, config, tensors):
    """The headers are whole, and the weights are a hole in the file that takes no room on the disk."""
    (folder / "config.json").write_text(json.dumps(config))
    make_model.write_tokenizer(folder, 320)
    header, data, end = {}, [], 0
    for name, (dtype, shape, *content) in sorted(tensors.items(), key=lambda item: -len(item[1])):
        start, end = end, end + VALUE_BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        data += content
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + b"".join(data))
        file.truncate(8 + len(text) + end)
