"""Writes a Hugging Face folder with a real model's shapes and random weights, for measuring speed.

python bench/make_model.py llama-3.2-1b OUT [--layers N]
"""

import argparse
import itertools
import json
import math
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Shapes = dict[str, tuple[int, ...]]

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_theta": 10000000.0,
    "tie_word_embeddings": True,
}
MODELS: dict[str, dict[str, Any]] = {
    "smollm2-135m": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "rope_theta": 100000.0,
        "tie_word_embeddings": True,
    },
    "llama-3.2-1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": {**LLAMA3_ROPE, "factor": 32.0},
        "tie_word_embeddings": True,
    },
    "llama-3.1-8b": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": {**LLAMA3_ROPE, "factor": 8.0},
        "tie_word_embeddings": False,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000.0,
        "tie_word_embeddings": False,
    },
    "qwen3.5-2b": {
        **QWEN3_5,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "qwen3.5-4b": {
        **QWEN3_5,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
    },
    "gemma-3-1b": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "vocab_size": 262144,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    },
}

BOS, EOS = "<|begin_of_text|>", "<|eot_id|>"
SPECIAL_TOKENS = [BOS, "<|start_header_id|>", "<|end_header_id|>", EOS]
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n{{ message.content }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
SHARD_BYTES = 5 * 10**9
CHUNK_VALUES = 1 << 18


def within(prefix: str, shapes: Shapes, suffix: str = "") -> Shapes:
    return {f"{prefix}{name}{suffix}": shape for name, shape in shapes.items()}


def attention_shapes(config: dict[str, Any]) -> Shapes:
    width, heads, family = config["hidden_size"], config["num_attention_heads"], config["model_type"]
    head = config.get("head_dim", width // heads)
    keys, gated = head * config["num_key_value_heads"], family == "qwen3_5_text"
    shapes: Shapes = {
        "q_proj": (heads * head * (1 + gated), width),
        "k_proj": (keys, width),
        "v_proj": (keys, width),
        "o_proj": (width, heads * head),
    }
    if family.startswith(("qwen3", "gemma")):
        shapes |= {"q_norm": (head,), "k_norm": (head,)}
    return within("self_attn.", shapes, ".weight")


def delta_shapes(config: dict[str, Any]) -> Shapes:
    width, head, heads = (
        config["hidden_size"],
        config["linear_key_head_dim"],
        config["linear_num_value_heads"],
    )
    channels = (2 * config["linear_num_key_heads"] + heads) * head
    weights: Shapes = {
        "in_proj_qkv": (channels, width),
        "in_proj_z": (heads * head, width),
        "in_proj_b": (heads, width),
        "in_proj_a": (heads, width),
        "conv1d": (channels, 1, config["linear_conv_kernel_dim"]),
        "norm": (head,),
        "out_proj": (width, heads * head),
    }
    return within("linear_attn.", within("", weights, ".weight") | {"A_log": (heads,), "dt_bias": (heads,)})


def ffn_shapes(config: dict[str, Any]) -> Shapes:
    width, ffn, experts = config["hidden_size"], config["intermediate_size"], config.get("num_experts")
    if not experts:
        dense: Shapes = {"gate_proj": (ffn, width), "up_proj": (ffn, width), "down_proj": (width, ffn)}
        return within("mlp.", dense, ".weight")
    return {
        "mlp.gate.weight": (experts, width),
        "mlp.experts.gate_up_proj": (experts, 2 * config["moe_intermediate_size"], width),
        "mlp.experts.down_proj": (experts, width, config["moe_intermediate_size"]),
    }


def norm_shapes(config: dict[str, Any], *names: str) -> Shapes:
    return {f"{name}.weight": (config["hidden_size"],) for name in names}


def layer_shapes(config: dict[str, Any], recurrent: bool) -> Shapes:
    shapes = norm_shapes(config, "input_layernorm") | (delta_shapes if recurrent else attention_shapes)(
        config
    )
    shapes |= norm_shapes(config, "post_attention_layernorm") | ffn_shapes(config)
    if config["model_type"] == "gemma3_text":
        shapes |= norm_shapes(config, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    return shapes


def tensor_shapes(config: dict[str, Any]) -> Shapes:
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, width)}
    for index in range(config["num_hidden_layers"]):
        recurrent = (index + 1) % config.get("full_attention_interval", 1) != 0
        shapes |= within(f"model.layers.{index}.", layer_shapes(config, recurrent))
    shapes |= norm_shapes(config, "model.norm")
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocabulary, width)
    if config.get("mtp_num_hidden_layers"):
        shapes |= within("mtp.", norm_shapes(config, "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"))
        shapes |= within("mtp.layers.0.", layer_shapes(config, False)) | {"mtp.fc.weight": (width, 2 * width)}
    return shapes


def random_bf16(shape: tuple[int, ...], rng: np.random.Generator) -> Iterator[bytes]:
    """Picks from a table of normal values, which is several times as fast as drawing each."""
    mean = 1.0 if len(shape) == 1 else 0.0
    table = (rng.normal(mean, 0.02, 1 << 16).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    for left in range(math.prod(shape), 0, -CHUNK_VALUES):
        count = min(left, CHUNK_VALUES)
        picks = np.asarray(rng.bit_generator.random_raw((count + 3) // 4)).view(np.uint16)[:count]
        yield table.take(picks).tobytes()


def write_shard(path: Path, shapes: Shapes, rng: np.random.Generator | None) -> None:
    """Without `rng` the weights are zeros, in a sparse file."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        if rng:
            for shape in shapes.values():
                file.writelines(random_bf16(shape, rng))


def write_weights(folder: Path, shapes: Shapes, seed: int) -> None:
    rng = np.random.default_rng(seed)
    shards: list[Shapes] = [{}]
    for name, shape in shapes.items():
        if shards[-1] and 2 * sum(map(math.prod, [shape, *shards[-1].values()])) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    if len(shards) == 1:
        write_shard(folder / "model.safetensors", shapes, rng)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / name, shard, rng)
        weight_map |= dict.fromkeys(shard, name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False), encoding="utf-8")


def byte_alphabet() -> list[str]:
    """The characters by which byte-level BPE spells the 256 bytes."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    return [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]


def letter_merges() -> Iterator[tuple[str, str]]:
    """Builds every run of lower-case letters, with or without a space before it, shortest first."""
    stems = ["Ġ", *string.ascii_lowercase]
    while True:
        merges = list(itertools.product(stems, string.ascii_lowercase))
        yield from merges
        stems = [stem + letter for stem, letter in merges]


def write_tokenizer(folder: Path, size: int) -> None:
    merges = list(itertools.islice(letter_merges(), size - 256 - len(SPECIAL_TOKENS)))
    tokens = byte_alphabet() + ["".join(merge) for merge in merges]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    words = {"type": "Split", "pattern": {"Regex": WORD_PATTERN}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": text, "special": True, **flags}
            for index, text in enumerate(SPECIAL_TOKENS, len(tokens))
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [" ".join(merge) for merge in merges],
        },
    }
    write_json(folder / "tokenizer.json", tokenizer)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    write_json(folder / "tokenizer_config.json", {**settings, "chat_template": CHAT_TEMPLATE})


def model_config(name: str, **overrides: Any) -> dict[str, Any]:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "torch_dtype": "bfloat16",
        **MODELS[name],
        **overrides,
    }
    first_special = config["vocab_size"] - len(SPECIAL_TOKENS)
    config["bos_token_id"] = first_special + SPECIAL_TOKENS.index(BOS)
    config["eos_token_id"] = first_special + SPECIAL_TOKENS.index(EOS)
    return config


def make_model(folder: Path, name: str, seed: int = 0, **overrides: Any) -> Path:
    """`overrides` are config.json keys."""
    config = model_config(name, **overrides)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    write_tokenizer(folder, config["vocab_size"])
    write_weights(folder, tensor_shapes(config), seed)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=MODELS)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--layers", type=int, help="instead of the real model's number")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.folder.exists() and (not args.folder.is_dir() or any(args.folder.iterdir())):
        parser.error(f"{args.folder} is not an empty folder")
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")
    layers = args.layers or MODELS[args.shape]["num_hidden_layers"]
    make_model(args.folder, args.shape, args.seed, num_hidden_layers=layers)


if __name__ == "__main__":
    main()
