"""Measures /v1/embeddings, through HTTP, against sentence-transformers in its own process.

python bench/embed_speed.py TEXT_FILE [--model REPO] [--quants f16,q8_0] [--threads 2]
"""

import argparse
import base64
import functools
import json
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from serve_speed import serve

Vectors = Any  # a numpy array, one row a text
REFERENCE = "sentence-transformers"


def embed(port: int, texts: list[str]) -> Vectors:
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/embeddings", body) as reply:
        data = json.load(reply)["data"]
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in data])


def compare(
    name: str, texts: list[str], runners: dict[str, Callable[[list[str]], Vectors]], rounds: int
) -> None:
    """The runners take turns, so that a busy moment slows them alike. Each one's best round counts."""
    seconds: dict[str, list[float]] = {runner: [] for runner in runners}
    vectors = {}
    for _ in range(rounds):
        for runner, run in runners.items():
            start = time.perf_counter()
            result = run(texts)
            seconds[runner].append(time.perf_counter() - start)
            vectors[runner] = result / np.linalg.norm(result, axis=1, keepdims=True)
    for runner, times in seconds.items():
        cosine = (vectors[runner] * vectors[REFERENCE]).sum(1).min()
        ratio = min(seconds[REFERENCE]) / min(times)
        rate = len(texts) / min(times)
        print(f"{name:11}{runner:22}{rate:8.1f} a second {ratio:5.2f}x  least cosine {cosine:.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose, one paragraph a line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--ingot", default="build/ingot")
    parser.add_argument("--quants", default="f16,q8_0")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    model = SentenceTransformer(args.model, device="cpu")
    # Short enough that sentence-transformers cuts none.
    paragraphs = [line for line in args.text.read_text().splitlines() if 300 < len(line) < 800]
    sentences = [sentence for line in paragraphs for sentence in line.split(" . ")]
    runners: dict[str, Callable[[list[str]], Vectors]] = {
        REFERENCE: lambda texts: np.asarray(model.encode(texts))
    }
    with ExitStack() as servers:
        for quant in args.quants.split(","):
            command = [args.ingot, "serve", args.model, "-q", quant, "-t", str(args.threads)]
            runners[f"ingot {quant}"] = functools.partial(embed, servers.enter_context(serve(command)))
        compare("sentences", sentences[:256], runners, args.rounds)
        compare("paragraphs", paragraphs[:64], runners, args.rounds)


if __name__ == "__main__":
    main()
