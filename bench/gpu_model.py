"""Writes a q4_k_m GGUF with a large model's shapes and random blocks, about as fast as the disk takes it.

python bench/gpu_model.py qwen3-30b-a3b build/ingot OUT.gguf [--also iq2_xs ...]

The converter gives the tensors' types, in a dry run, and the metadata, from a model that is only narrower.
`--also` writes OUT-TYPE.gguf too, in which the layers' matrices have that type.
"""

import argparse
import functools
import json
import math
import mmap
import os
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from make_model import make_model, model_config, tensor_shapes, write_json, write_shard

ALIGNMENT = 32
UINT32, STRING, ARRAY = 4, 8, 9
VALUE_BYTES = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8]
QWEN3_5_9B = {"hidden_size": 4096, "intermediate_size": 12288, "tie_word_embeddings": False}
TINY = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 1024}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-3.2-1b": ("llama-3.2-1b", {"head_dim": 64}),
    "llama-3.1-8b": ("llama-3.1-8b", {"head_dim": 128}),
    "qwen3-30b-a3b": ("qwen3-30b-a3b", {}),
    "qwen3.5-9b": ("qwen3.5-4b", QWEN3_5_9B),
    "tiny": ("qwen3.5-2b", TINY),  # for trying a script without a GPU
}
# The widths that the narrow model lacks, by their keys in GGUF and in config.json.
WIDTHS = {
    b"embedding_length": "hidden_size",
    b"feed_forward_length": "intermediate_size",
    b"expert_feed_forward_length": "moe_intermediate_size",
}
NARROW = 8
WRITERS = 8
# A tensor is a run from a ring of so many blocks: a prime above any vocabulary, so no two rows are equal.
RING_BLOCKS = 262147


class BlockType(NamedTuple):
    number: int
    weights: int
    size: int
    scales: dict[int, float]  # f16, by their offsets; the K types' give centred weights of about 0.02


BLOCK_TYPES = {
    "q8_0": BlockType(8, 32, 34, {0: 2.7e-4}),
    "q4_k": BlockType(12, 256, 144, {0: 8e-5, 2: 6e-4}),
    "q5_k": BlockType(13, 256, 176, {0: 4e-5, 2: 6.2e-4}),
    "q6_k": BlockType(14, 256, 210, {208: 1.5e-5}),
    "iq1_s": BlockType(19, 256, 50, {0: 1e-4}),
    "iq2_xxs": BlockType(16, 256, 66, {0: 1e-4}),
    "iq2_xs": BlockType(17, 256, 74, {0: 1e-4}),
    "iq2_s": BlockType(22, 256, 82, {0: 1e-4}),
    "iq3_xxs": BlockType(18, 256, 98, {0: 1e-4}),
    "iq3_s": BlockType(21, 256, 110, {0: 1e-4}),
    "iq4_xs": BlockType(23, 256, 136, {0: 1e-4}),
}


class Header:
    """Reads a GGUF that ingot wrote. The gguf package would take ten seconds over the vocabulary."""

    def __init__(self, data: mmap.mmap):
        self.data, self.at = data, 8
        tensors, keys = self.number("Q"), self.number("Q")
        self.metadata = [(self.text(), self.value()) for _ in range(keys)]
        entries = [
            (self.text(), self.take(8 * self.number("I") + 4), self.number("Q")) for _ in range(tensors)
        ]
        starts = [self.at + -self.at % ALIGNMENT + offset for _, _, offset in entries] + [len(data)]
        self.tensors = [(name, form, starts[i], starts[i + 1]) for i, (name, form, _) in enumerate(entries)]

    def take(self, size: int) -> bytes:
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> int:
        return int.from_bytes(self.take(struct.calcsize(code)), "little")

    def text(self) -> bytes:
        return self.take(self.number("Q"))

    def value(self) -> bytes:
        start = self.at
        self.skip(self.number("I"))
        return self.data[start : self.at]

    def skip(self, kind: int) -> None:
        if kind == ARRAY:
            kind = self.number("I")
            for _ in range(self.number("Q")):
                self.skip(kind)
        else:
            self.take(self.number("Q") if kind == STRING else VALUE_BYTES[kind])


@functools.cache
def ring_of(name: str) -> memoryview:
    kind = BLOCK_TYPES[name]
    words = np.asarray(np.random.PCG64(kind.number).random_raw(RING_BLOCKS * kind.size // 8 + 1))
    blocks = words.view(np.float16)[: RING_BLOCKS * kind.size // 2].reshape(RING_BLOCKS, -1)
    for offset, scale in kind.scales.items():
        blocks[:, offset // 2] = scale
    return memoryview(blocks.view(np.uint8).reshape(-1).data)


def random_blocks(name: str, weights: int, rng: np.random.Generator) -> list[memoryview]:
    kind, ring = BLOCK_TYPES[name], ring_of(name)
    left = weights // kind.weights * kind.size
    pieces = [ring[int(rng.integers(RING_BLOCKS)) * kind.size :][:left]]
    while left := left - len(pieces[-1]):
        pieces.append(ring[:left])
    return pieces


def random_floats(dims: list[int], rng: np.random.Generator) -> list[memoryview]:
    """A vector is a norm's weights."""
    values = rng.standard_normal(dims, np.float32) * np.float32(0.02) + np.float32(len(dims) == 1)
    return [memoryview(values.tobytes())]


def widened(key: bytes, value: bytes, config: dict[str, Any]) -> bytes:
    width = WIDTHS.get(key.partition(b".")[2])
    return struct.pack("<II", UINT32, config[width]) if width else value


def write_model(
    target: Path, narrow: Header, config: dict[str, Any], plan: list[dict[str, Any]], layers_type: str | None
) -> None:
    rng = np.random.default_rng(0)
    known = {(name, form): memoryview(narrow.data)[start:end] for name, form, start, end in narrow.tensors}
    header = bytearray(narrow.data[:8] + struct.pack("<QQ", len(plan), len(narrow.metadata)))
    for key, value in narrow.metadata:
        header += struct.pack("<Q", len(key)) + key + widened(key, value, config)
    pieces, offset = [], 0
    for tensor in plan:
        name, dims, kind = tensor["name"].encode(), tensor["shape"], tensor["type"]
        if layers_type and kind != "f32" and name.startswith(b"blk."):
            kind = layers_type
        form = struct.pack(f"<{len(dims)}QI", *dims, 0 if kind == "f32" else BLOCK_TYPES[kind].number)
        header += struct.pack("<Q", len(name)) + name + struct.pack("<I", len(dims)) + form
        header += struct.pack("<Q", offset)
        if (
            name,
            form,
        ) in known:  # such as RoPE's factors and a recurrence's decays, which are not any numbers
            data = [known[name, form][: tensor["bytes"]]]
        else:
            data = random_floats(dims, rng) if kind == "f32" else random_blocks(kind, math.prod(dims), rng)
        for piece in data:
            pieces.append((piece, offset))
            offset += len(piece)
        offset += -offset % ALIGNMENT
    header += bytes(-len(header) % ALIGNMENT)

    def write(piece: tuple[memoryview, int]) -> None:
        data, at = piece
        while data:
            written = os.pwrite(file.fileno(), data, len(header) + at)
            data, at = data[written:], at + written

    with target.open("wb", buffering=0) as file, ThreadPoolExecutor(WRITERS) as writers:
        file.truncate(len(header) + offset)
        list(writers.map(write, [(memoryview(header), -len(header)), *pieces]))


def make_gguf(shape: str, ingot: Path, output: Path, also: Sequence[str] = ()) -> None:
    base, changes = SHAPES[shape]
    config = model_config(base, **changes)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        folder, small, whole = (
            Path(scratch, "source"),
            Path(scratch, "narrow.gguf"),
            Path(scratch, "whole.gguf"),
        )
        make_model(folder, base, **changes | {key: NARROW for key in WIDTHS.values() if key in config})
        convert: list[str | Path] = [ingot, "convert", folder, "--json", "-q"]
        subprocess.run([*convert, "f32", "-o", small], check=True, stdout=subprocess.DEVNULL)
        write_json(folder / "config.json", config)
        write_shard(folder / "model.safetensors", tensor_shapes(config), None)
        plan = json.loads(subprocess.check_output([*convert, "q4_k_m", "--dry-run"]))["outputs"][0]["tensors"]
        with small.open("rb") as file:
            narrow = Header(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        for layers_type in [*also, None]:
            write_model(whole, narrow, config, plan, layers_type)
            whole.rename(output.with_stem(f"{output.stem}-{layers_type}") if layers_type else output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("ingot", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--also", nargs="+", choices=BLOCK_TYPES, default=[], metavar="TYPE")
    args = parser.parse_args()
    make_gguf(args.shape, args.ingot, args.output, args.also)


if __name__ == "__main__":
    main()
