"""Writes a GGUF with a few layers of a large mixture, in their real shapes and with random blocks.

python bench/mixture_layers.py deepseek-v3 OUT.gguf [--layers 2] [--experts 32]

A token still goes to as many experts as in the real model, so it reads as many bytes in each layer. The
vocabulary is small, so that the output matrix weighs about as much beside these layers as in the whole model.
The file has no tokenizer, and is for measuring speed only.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

VOCABULARY = 8192
# A tensor's type and its dimensions, the row length first.
Layer = dict[str, tuple[Type, tuple[int, ...]]]


def vectors(**sizes: int) -> Layer:
    return {f"{name}.weight": (Type.F32, (size,)) for name, size in sizes.items()}


def matrices(kind: Type, **shapes: tuple[int, ...]) -> Layer:
    return {f"{name}.weight": (kind, dims) for name, dims in shapes.items()}


def gpt_oss(experts: int) -> tuple[str, dict[str, Any], Layer]:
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
    return "gpt-oss", keys, layer | biases


def deepseek_v3(experts: int) -> tuple[str, dict[str, Any], Layer]:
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
    layer |= matrices(Type.Q4_K, attn_output=(heads * 128, width)) | matrices(
        Type.F32, ffn_gate_inp=(width, experts)
    )
    for ending, count in [("exps", (experts,)), ("shexp", ())]:
        shapes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        layer |= matrices(
            Type.Q4_K, **{f"ffn_{name}_{ending}": dims + count for name, dims in shapes.items()}
        )
    return "deepseek2", keys, layer


def deepseek_v32(experts: int) -> tuple[str, dict[str, Any], Layer]:
    _, keys, layer = deepseek_v3(experts)
    keys |= {
        "attention.indexer.head_count": 64,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
    }
    indexer = matrices(Type.Q8_0, attn_q_b=(1536, 64 * 128), attn_k=(7168, 128), proj=(7168, 64))
    indexer |= vectors(k_norm=128) | {"k_norm.bias": (Type.F32, (128,))}
    return "deepseek32", keys, layer | {f"indexer.{name}": form for name, form in indexer.items()}


MODELS = {"gpt-oss-20b": gpt_oss, "deepseek-v3": deepseek_v3, "deepseek-v3.2": deepseek_v32}


def random_tensor(name: str, kind: Type, dims: tuple[int, ...], dice: np.random.Generator) -> np.ndarray:
    if kind == Type.F32:
        floats: np.ndarray = dice.normal(name.endswith("norm.weight"), 0.02, dims[::-1])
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
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, default=32)
    args = parser.parse_args()

    architecture, keys, layer = MODELS[args.shape](args.experts)
    keys |= {
        "block_count": args.layers,
        "expert_count": args.experts,
        "context_length": 131072,
        "vocab_size": VOCABULARY,
    }
    writer, width = gguf.GGUFWriter(args.output, architecture), keys["embedding_length"]
    for key, value in keys.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    tensors = vectors(output_norm=width) | matrices(
        Type.Q8_0, token_embd=(width, VOCABULARY), output=(width, VOCABULARY)
    )
    tensors |= {f"blk.{index}.{name}": form for index in range(args.layers) for name, form in layer.items()}
    dice = np.random.default_rng(0)
    for name, (kind, dims) in tensors.items():
        writer.add_tensor(name, random_tensor(name, kind, dims, dice), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
