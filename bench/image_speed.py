"""Times a vision tower of Qwen3-VL-2B's shapes, with random weights, against transformers at f32.

Ours is a whole request, from the PNG to the first token of a text model that is too small to count.

python bench/image_speed.py [--side 512] [--types f16,q8_0] [--threads 2]
"""

import argparse
import base64
import io
import json
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
import torch
from make_model import write_tokenizer
from PIL import Image
from serve_speed import serve
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "deepstack_visual_indexes": [5, 11, 17]}
TEXT = {"hidden_size": 2048, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 320}
HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 8192}
ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}


def save_model(folder: Path) -> Any:
    text = {**TEXT, **HEADS, "rope_parameters": ROPE}
    config = AutoConfig.for_model(
        "qwen3_vl", text_config=text, vision_config={**TOWER, "out_hidden_size": 2048}
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    write_tokenizer(folder, 300)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return model


def time_request(port: int, side: int, seed: int) -> float:
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    body = json.dumps({"messages": [message], "max_tokens": 1}).encode()
    start = time.perf_counter()
    urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", body).close()
    return time.perf_counter() - start


def time_transformers(model: Any, side: int) -> float:
    patches = side // 16
    start = time.perf_counter()
    with torch.no_grad():
        model.model.visual(torch.randn(patches**2, 3 * 2 * 16 * 16), torch.tensor([[1, patches, patches]]))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ingot", default="build/ingot")
    parser.add_argument("--side", type=int, default=512, help="in pixels, a multiple of 32")
    parser.add_argument("--types", default="f16,q8_0")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--rounds", type=int, default=2, help="the best counts; the first also loads the tower"
    )
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder))
        theirs = min(time_transformers(model, args.side) for _ in range(args.rounds))
        print(f"{(args.side // 32) ** 2} tokens\ntransformers f32 {theirs:6.2f} s")
        for kind in args.types.split(","):
            path = f"{folder}/{kind}-model.gguf"
            convert = [args.ingot, "convert", folder, "-o", path, "--mmproj-type", kind]
            subprocess.run(convert, check=True, stdout=subprocess.DEVNULL)
            with serve([args.ingot, "serve", path, "-t", str(args.threads)]) as port:
                ours = min(time_request(port, args.side, seed) for seed in range(args.rounds))
            print(f"ingot {kind:10} {ours:6.2f} s {theirs / ours:5.2f}x")


if __name__ == "__main__":
    main()
