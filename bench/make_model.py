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


def tensor_shapes(config: dict[str, Any]) -> Shapes:
    width, ffn, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer: Shapes = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (ffn, width),
        "mlp.up_proj": (ffn, width),
        "mlp.down_proj": (width, ffn),
    }
    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, width)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (width,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocabulary, width)
    return shapes


def random_bf16(shape: tuple[int, ...], rng: np.random.Generator) -> Iterator[bytes]:
    """Picks from a table of normal values, which is several times as fast as drawing each."""
    mean = 1.0 if len(shape) == 1 else 0.0
    table = (rng.normal(mean, 0.02, 1 << 16).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    for left in range(math.prod(shape), 0, -CHUNK_VALUES):
        count = min(left, CHUNK_VALUES)
        picks = np.asarray(rng.bit_generator.random_raw((count + 3) // 4)).view(np.uint16)[:count]
        yield table.take(picks).tobytes()


def write_shard(path: Path, shapes: Shapes, rng: np.random.Generator) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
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


def make_model(folder: Path, name: str, seed: int = 0, **overrides: Any) -> Path:
    """`overrides` are config.json keys."""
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
