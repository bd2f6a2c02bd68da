"""Writes a q4_k_m GGUF with a large model's shapes in seconds: four random layers, repeated.

python bench/gpu_model.py qwen3-30b-a3b build/ingot OUT.gguf [--also iq2_xs ...]

Four layers have the same share of q6_k as the whole model. Each copy lies in its own bytes. `--also` writes
OUT-TYPE.gguf too, in which the layers' matrices are random blocks of that type.
"""

import argparse
import math
import mmap
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from make_model import MODELS, make_model

LAYERS = 4
ALIGNMENT = 32
UINT32, BOOL, STRING, ARRAY = 4, 7, 8, 9
VALUE_BYTES = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8]
UNTIED = {"tie_word_embeddings": False, "mtp_num_hidden_layers": 0}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-3.2-1b": ("llama-3.2-1b", {}),
    "llama-3.1-8b": ("llama-3.1-8b", {}),
    "qwen3-30b-a3b": ("qwen3-30b-a3b", {}),
    "qwen3.5-9b": ("qwen3.5-4b", {"hidden_size": 4096, "intermediate_size": 12288, **UNTIED}),
}
# The number and the bytes of a block of 256 weights, for types whose blocks start with their f16 scale.
BLOCK_TYPES = {
    "iq1_s": (19, 50),
    "iq2_xxs": (16, 66),
    "iq2_xs": (17, 74),
    "iq2_s": (22, 82),
    "iq3_xxs": (18, 98),
    "iq3_s": (21, 110),
    "iq4_xs": (23, 136),
}
K_TYPES = range(10, 15)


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


def deepened(key: bytes, value: bytes, layers: int) -> bytes:
    if key.endswith(b".block_count"):
        return struct.pack("<II", UINT32, layers)
    if value[:-LAYERS] == struct.pack("<IIQ", ARRAY, BOOL, LAYERS):
        return struct.pack("<IIQ", ARRAY, BOOL, layers) + value[-LAYERS:] * (layers // LAYERS)
    return value


def retyped(form: bytes, data: memoryview, block_type: str | None) -> tuple[bytes, memoryview]:
    """`form` is a tensor's dimensions and type."""
    *dims, old_type = struct.unpack(f"<{len(form) // 8}QI", form)
    if not block_type or old_type not in K_TYPES:
        return form, data
    number, size = BLOCK_TYPES[block_type]
    blocks = np.random.default_rng(0).integers(0, 1 << 16, (math.prod(dims) // 256, size // 2), np.uint16)
    blocks[:, 0] = np.float16(1e-4).view(np.uint16)
    return form[:-4] + struct.pack("<I", number), memoryview(blocks.tobytes())


def repeat_layers(source: Path, target: Path, layers: int, block_type: str | None = None) -> None:
    with source.open("rb") as file:
        old = Header(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    stored = [(name, form, memoryview(old.data)[start:end]) for name, form, start, end in old.tensors]
    tensors = [tensor for tensor in stored if not tensor[0].startswith(b"blk.")]
    in_layers = [
        (name, *retyped(form, data, block_type)) for name, form, data in stored if name.startswith(b"blk.")
    ]
    for layer in range(layers):
        prefix = b"blk.%d." % (layer % LAYERS)
        own = [tensor for tensor in in_layers if tensor[0].startswith(prefix)]
        tensors += [(name.replace(prefix, b"blk.%d." % layer), form, data) for name, form, data in own]
    header, offset = bytearray(old.data[:8] + struct.pack("<QQ", len(tensors), len(old.metadata))), 0
    for key, value in old.metadata:
        header += struct.pack("<Q", len(key)) + key + deepened(key, value, layers)
    for name, form, data in tensors:
        header += struct.pack("<Q", len(name)) + name + struct.pack("<I", len(form) // 8) + form
        header += struct.pack("<Q", offset)
        offset += len(data) + -len(data) % ALIGNMENT
    with target.open("wb") as file:
        for piece in [memoryview(header), *(data for _, _, data in tensors)]:
            file.write(piece)
            file.write(bytes(-len(piece) % ALIGNMENT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("ingot", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--also", nargs="+", choices=BLOCK_TYPES, default=[], metavar="TYPE")
    args = parser.parse_args()
    base, changes = SHAPES[args.shape]
    with tempfile.TemporaryDirectory(dir=args.output.parent) as scratch:
        folder, short = Path(scratch, "source"), Path(scratch, "short.gguf")
        make_model(folder, base, num_hidden_layers=LAYERS, **changes)
        subprocess.run([args.ingot, "convert", folder, "-q", "q4_k_m", "-o", short], check=True)
        for block_type in [*args.also, None]:
            repeat_layers(short, Path(scratch, "whole.gguf"), MODELS[base]["num_hidden_layers"], block_type)
            stem = f"{args.output.stem}-{block_type}" if block_type else args.output.stem
            Path(scratch, "whole.gguf").rename(args.output.with_stem(stem))


if __name__ == "__main__":
    main()
