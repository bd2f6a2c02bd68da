"""Writes a GGUF with a few layers of a large mixture, in their real shapes and with random blocks.

python bench/mixture_layers.py deepseek-v3 OUT.gguf [--layers N] [--experts 32]

A token still goes to as many experts as in the real model, so it reads as many bytes in each layer. The
vocabulary is small, so that the output matrix weighs about as much beside these layers as in the whole model.
Without --layers there are two, or for Qwen4 and DeepSeek V4 four, in the real model's mix of kinds.
The file has no tokenizer, and is for measuring speed only.
"""

import argparse
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

VOCABULARY = 8192
# A tensor's type and its dimensions, the row length first.
Layer = dict[str, tuple[Type, tuple[int, ...]]]


@dataclass
class Model:
    architecture: str
    keys: dict[str, Any]
    period: list[Layer]  # the layers repeat these
    first: dict[int, Layer] = field(default_factory=dict)  # what only the layer with this index adds
    outer: Layer = field(default_factory=dict)  # if set, these take the place of output_norm


def vectors(**sizes: int) -> Layer:
    return {f"{name}.weight": (Type.F32, (size,)) for name, size in sizes.items()}


def matrices(kind: Type, **shapes: tuple[int, ...]) -> Layer:
    return {f"{name}.weight": (kind, dims) for name, dims in shapes.items()}


def mixture(kind: Type, shared: Type, width: int, inner: int, experts: int) -> Layer:
    """A router, its experts and a shared one. Rows that k-quants cannot divide get llama.cpp's fallback."""
    layer = matrices(Type.F32, ffn_gate_inp=(width, experts))
    for name, dims in {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}.items():
        layer[f"ffn_{name}_exps.weight"] = Type.Q5_0 if dims[0] % 256 else kind, (*dims, experts)
        layer[f"ffn_{name}_shexp.weight"] = Type.Q5_0 if dims[0] % 256 else shared, dims
    return layer


def gpt_oss(experts: int) -> Model:
    """The types are those of the published MXFP4 files."""
    width, stack = 2880, (2880, 2880, experts)
    keys = {
        "embedding_length": width,
        "feed_forward_length": width,
        "expert_feed_forward_length": width,
        "expert_used_count": 4,
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.sliding_window": 128,
    }
    layer = vectors(attn_norm=width, post_attention_norm=width, attn_sinks=64)
    layer |= matrices(Type.Q8_0, attn_q=(width, 4096), attn_k=(width, 512), attn_v=(width, 512))
    layer |= matrices(Type.Q8_0, attn_output=(4096, width)) | matrices(
        Type.F32, ffn_gate_inp=(width, experts)
    )
    layer |= matrices(Type.MXFP4, ffn_gate_exps=stack, ffn_up_exps=stack, ffn_down_exps=stack)
    biases = {
        name.replace("weight", "bias"): (Type.F32, dims[1:]) for name, (_, dims) in layer.items() if dims[1:]
    }
    return Model("gpt-oss", keys, [layer | biases] * 2)


def deepseek_v3(experts: int) -> Model:
    width, heads, inner = 7168, 128, 2048
    keys = {
        "embedding_length": width,
        "feed_forward_length": 18432,
        "expert_feed_forward_length": inner,
        "expert_used_count": 8,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.key_length": 576,
        "attention.value_length": 512,
        "attention.key_length_mla": 192,
        "attention.value_length_mla": 128,
        "rope.dimension_count": 64,
    }
    layer = vectors(attn_norm=width, ffn_norm=width, attn_q_a_norm=1536, attn_kv_a_norm=512)
    layer |= matrices(
        Type.Q4_K, attn_q_a=(width, 1536), attn_q_b=(1536, heads * 192), attn_kv_a_mqa=(width, 576)
    )
    layer |= matrices(Type.Q8_0, attn_k_b=(128, 512, heads), attn_v_b=(512, 128, heads))
    layer |= matrices(Type.Q4_K, attn_output=(heads * 128, width))
    return Model("deepseek2", keys, [layer | mixture(Type.Q4_K, Type.Q4_K, width, inner, experts)] * 2)


def deepseek_v32(experts: int) -> Model:
    dense = deepseek_v3(experts)
    keys = dense.keys | {
        "attention.indexer.head_count": 64,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
    }
    indexer = matrices(Type.Q8_0, attn_q_b=(1536, 64 * 128), attn_k=(7168, 128), proj=(7168, 64))
    indexer |= vectors(k_norm=128) | {"k_norm.bias": (Type.F32, (128,))}
    layer = dense.period[0] | {f"indexer.{name}": form for name, form in indexer.items()}
    return Model("deepseek32", keys, [layer] * 2)


def deepseek_v4(experts: int) -> Model:
    """V4-Flash, with the types that llama.cpp's converter gives the released checkpoint."""
    width, heads, size, inner, rank = 4096, 64, 512, 2048, 1024
    keys = {
        "embedding_length": width,
        "expert_feed_forward_length": inner,
        "expert_used_count": 6,
        "expert_shared_count": 1,
        "expert_gating_func": 4,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": 10.0,
        "hash_layer_count": 0,
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.q_lora_rank": rank,
        "attention.sliding_window": 128,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": rank,
        "attention.compress_ratios": [4, 128],
        "attention.compress_rope_freq_base": 160000.0,
        "attention.indexer.head_count": 64,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 512,
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "rope.dimension_count": 64,
    }

    def mixing(name: str, gates: int, parts: int) -> Layer:
        lists = vectors(**{f"{name}_base": gates, f"{name}_scale": parts})
        return lists | {f"{name}_fn.weight": (Type.F32, (4 * width, gates))}

    def compressor(name: str, ratio: int, entry: int) -> Layer:
        inputs = 2 * entry if ratio == 4 else entry
        parts = matrices(Type.BF16, kv=(width, inputs), gate=(width, inputs)) | vectors(norm=entry)
        parts |= matrices(Type.F32, ape=(inputs, ratio))
        return {f"{name}_compressor_{part}": form for part, form in parts.items()}

    layer = vectors(
        attn_norm=width, ffn_norm=width, attn_q_a_norm=rank, attn_kv_a_norm=size, attn_sinks=heads
    )
    layer |= matrices(Type.Q8_0, attn_q_a=(width, rank), attn_q_b=(rank, heads * size), attn_kv=(width, size))
    layer |= matrices(Type.Q8_0, attn_output_a=(heads * size // 8, 8 * rank), attn_output_b=(8 * rank, width))
    layer |= mixture(Type.MXFP4, Type.Q8_0, width, inner, experts) | {
        "exp_probs_b.bias": (Type.F32, (experts,))
    }
    layer |= mixing("hc_attn", 24, 3) | mixing("hc_ffn", 24, 3)
    sparse = layer | compressor("attn", 4, size) | compressor("indexer", 4, 128)
    sparse["indexer.attn_q_b.weight"] = Type.Q8_0, (rank, 64 * 128)
    sparse["indexer.proj.weight"] = Type.BF16, (width, 64)
    period = [sparse, layer | compressor("attn", 128, size)] * 2
    return Model("deepseek4", keys, period, outer=vectors(output_norm=width) | mixing("output_hc", 4, 1))


def qwen4(experts: int) -> Model:
    """Qwen3.8-Flash-Next, with a small n-gram table."""
    width, streams, rank, inner, values, ngram_rows = 2560, 4 * 2560, 320, 640, 48 * 128, 4099
    keys = {
        "embedding_length": width,
        "expert_feed_forward_length": inner,
        "expert_shared_feed_forward_length": inner,
        "expert_used_count": 10,
        "attention.head_count": 24,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.compress_ratios": [0, 0, 0, 4],
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 48,
        "ssm.inner_size": values,
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": rank,
        "rope.dimension_count": 64,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "embedding_length_per_layer_input": 160,
        "ple.layers": np.array([1], np.int32),
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 0,
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        "ple.head_offsets": np.arange(16, dtype=np.uint64) * np.uint64(ngram_rows),
        "ple.head_vocab_sizes": np.full(16, ngram_rows, np.uint64),
    }

    def gates(name: str) -> Layer:
        parts = vectors(norm=streams) | matrices(Type.Q8_0, down=(streams, rank), up=(rank, streams))
        parts |= {} if name == "output_hc" else matrices(Type.Q8_0, inject=(streams, 4))
        return {f"{name}_{part}": form for part, form in parts.items()}

    layer = mixture(Type.Q4_K, Type.Q4_K, width, inner, experts) | vectors(ffn_gate_inp_shexp=width)
    layer |= gates("hc_attn") | gates("hc_ffn")
    mixed = values + 2 * 16 * 128
    delta = matrices(Type.Q4_K, attn_qkv=(width, mixed), attn_gate=(width, values), ssm_out=(values, width))
    delta |= matrices(Type.Q8_0, ssm_alpha=(width, 48), ssm_beta=(width, 48)) | vectors(ssm_norm=128)
    delta |= matrices(Type.F32, ssm_conv1d=(4, mixed)) | dict.fromkeys(
        ["ssm_a", "ssm_dt.bias"], (Type.F32, (48,))
    )
    sparse = matrices(Type.Q4_K, attn_q=(width, 2 * 24 * 256), attn_k=(width, 512), attn_v=(width, 512))
    sparse |= matrices(Type.Q4_K, attn_output=(24 * 256, width)) | vectors(attn_q_norm=256, attn_k_norm=256)
    indexer = matrices(Type.BF16, q_proj=(width, 512), k_proj=(width, 128)) | vectors(q_norm=128, k_norm=128)
    sparse |= {f"indexer.{name}": form for name, form in indexer.items()}
    ngrams = matrices(Type.Q4_K, ple_key=(width, streams), ple_value=(width, width))
    ngrams |= vectors(ple_norm_key=streams, ple_norm_query=streams, ple_norm_conv=streams)
    ngrams |= matrices(Type.F32, ple_conv1d=(4, streams))
    outer = gates("output_hc") | matrices(Type.Q8_0, per_layer_token_embd=(160, 16 * ngram_rows))
    return Model("qwen4exp", keys, [layer | delta] * 3 + [layer | sparse], {1: ngrams}, outer)


MODELS = {
    "gpt-oss-20b": gpt_oss,
    "deepseek-v3": deepseek_v3,
    "deepseek-v3.2": deepseek_v32,
    "deepseek-v4": deepseek_v4,
    "qwen4": qwen4,
}


def add_key(writer: gguf.GGUFWriter, key: str, value: Any, layers: int) -> None:
    """A list repeats to give one value a layer, and an array is written as it is."""
    kinds = gguf.GGUFValueType
    if isinstance(value, list):
        value = np.resize(np.array(value, np.int32), layers)
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), kinds.ARRAY, kinds[value.dtype.name.upper()])
    else:
        writer.add_key_value(
            key, value, {int: kinds.UINT32, float: kinds.FLOAT32, bool: kinds.BOOL}[type(value)]
        )


def random_tensor(name: str, kind: Type, dims: tuple[int, ...], dice: np.random.Generator) -> np.ndarray:
    if kind == Type.BF16:
        array: np.ndarray = np.asarray(gguf.quantize(random_tensor(name, Type.F32, dims, dice), kind))
        return array
    if kind == Type.F32:
        floats: np.ndarray = dice.normal(-1 if name.endswith("ssm_a") else "norm" in name, 0.02, dims[::-1])
        return floats.astype(np.float32)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = math.prod(dims) // values
    blocks = np.asarray(dice.bit_generator.random_raw(count * size // 8 + 1)).view(np.uint8)
    blocks = blocks[: count * size].reshape(count, size)
    if kind == Type.MXFP4:
        blocks[:, 0] = 119
    else:  # the minimum of q4_k is such that its weights are centred
        scales = np.array([1e-4, 7.5e-4] if kind == Type.Q4_K else [2e-4], np.float16).view(np.uint8)
        blocks[:, : len(scales)] = scales
    rows: np.ndarray = blocks.reshape(*dims[:0:-1], -1)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=MODELS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--experts", type=int, default=32)
    args = parser.parse_args()

    model = MODELS[args.shape](args.experts)
    layers, width = args.layers or len(model.period), model.keys["embedding_length"]
    sizes = {
        "block_count": layers,
        "expert_count": args.experts,
        "context_length": 131072,
        "vocab_size": VOCABULARY,
    }
    writer = gguf.GGUFWriter(args.output, model.architecture)
    for key, value in (model.keys | sizes).items():
        add_key(writer, f"{model.architecture}.{key}", value, layers)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    tensors = matrices(Type.Q8_0, token_embd=(width, VOCABULARY), output=(width, VOCABULARY))
    tensors |= model.outer or vectors(output_norm=width)
    for index in range(layers):
        layer = model.period[index % len(model.period)] | model.first.get(index, {})
        tensors |= {f"blk.{index}.{name}": form for name, form in layer.items()}
    dice = np.random.default_rng(0)
    for name, (kind, dims) in tensors.items():
        writer.add_tensor(name, random_tensor(name, kind, dims, dice), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
