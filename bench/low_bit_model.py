"""Copies a GGUF that ingot wrote, with random blocks of a low-bit recipe in place of its matrices.

python bench/low_bit_model.py llama-1b.gguf iq2_xs OUT.gguf

The tensors get the types that llama-quantize gives a Llama with tied embeddings, four or more query heads to
a KV head, and an importance matrix. The file is for measuring speed only.
"""

import argparse
import math
import mmap
import re
import struct
from pathlib import Path

import numpy as np
from gpu_model import ALIGNMENT, Header

BLOCK_VALUES = 256
# The type's number, the bytes of a block, and where its f16 scales lie.
TYPES = {
    "q2_k": (10, 84, [80, 82]),
    "q4_k": (12, 144, [0, 2]),
    "q5_k": (13, 176, [0, 2]),
    "iq2_xs": (17, 74, [0]),
    "iq3_xxs": (18, 98, [0]),
    "iq3_s": (21, 110, [0]),
    "iq2_s": (22, 82, [0]),
}
# The tensors that do not get the recipe's own type. The two q2_k layers are an eighth of the 1B model's.
RECIPES = {
    "iq2_xs": {"token_embd": "q5_k", "attn_v": "q4_k", r"blk\.[01]\.ffn_down": "q2_k"},
    "iq3_xxs": {"token_embd": "q5_k", "attn_v": "q4_k", "attn_[qk]": "iq2_s", "attn_output": "iq3_s"},
}


def random_blocks(kind: str, count: int, rng: np.random.Generator) -> bytes:
    _, size, scales = TYPES[kind]
    words = np.asarray(rng.bit_generator.random_raw(count * size // 8 + 1))
    blocks = words.view(np.float16)[: count * size // 2].reshape(count, -1)
    blocks[:, [offset // 2 for offset in scales]] = 1e-4
    return bytes(blocks.tobytes())


def write_model(source: Path, recipe: str, target: Path) -> None:
    with source.open("rb") as file:
        old = Header(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    rng = np.random.default_rng(0)
    header, pieces, offset = bytearray(old.data[:24]), [], 0
    for key, value in old.metadata:
        header += struct.pack("<Q", len(key)) + key + value
    for name, form, start, end in old.tensors:
        dims = struct.unpack(f"<{len(form) // 8}Q", form[:-4])
        number, data = form[-4:], old.data[start:end]
        if len(dims) == 2:
            matches = [kind for pattern, kind in RECIPES[recipe].items() if re.search(pattern, name.decode())]
            kind = matches[0] if matches else recipe
            number = struct.pack("<I", TYPES[kind][0])
            data = random_blocks(kind, math.prod(dims) // BLOCK_VALUES, rng)
        header += struct.pack("<Q", len(name)) + name + struct.pack("<I", len(dims)) + form[:-4] + number
        header += struct.pack("<Q", offset)
        pieces.append(data)
        offset += len(data) + -len(data) % ALIGNMENT
    with target.open("wb") as file:
        for piece in [bytes(header), *pieces]:
            file.write(piece)
            file.write(bytes(-len(piece) % ALIGNMENT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    write_model(args.source, args.recipe, args.output)


if __name__ == "__main__":
    main()
