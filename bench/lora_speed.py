"""Measures what three LoRA adapters in one batch cost `ingot serve`, against the plain model.

python bench/lora_speed.py MODEL.gguf [--rank 16] [--users 3 24] [--prompt 256] [--reply 32]

The adapters are random, and change every matrix of every layer. Users take them in turn.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
from serve_speed import complete, serve

NAMES = ["first", "second", "third"]


def write_adapter(model: gguf.GGUFReader, path: Path, rank: int, seed: int) -> None:
    writer = gguf.GGUFWriter(path, model.fields["general.architecture"].contents())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    dice = np.random.default_rng(seed)
    for tensor in model.tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            inputs, outputs = map(int, tensor.shape)
            for factor, shape in [("a", (rank, inputs)), ("b", (outputs, rank))]:
                writer.add_tensor(
                    f"{tensor.name}.lora_{factor}", dice.normal(0, 0.01, shape).astype(np.float32)
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def throughput(port: int, models: list[str], users: int, prompt: int, reply: int) -> float:
    """Tokens of prompts and replies a second."""
    with ThreadPoolExecutor(users) as clients:
        timings = list(
            clients.map(
                lambda i: complete(port, i, prompt, reply, model=models[i % len(models)]), range(users)
            )
        )
    return users * (prompt + reply) / (max(t.ended for t in timings) - min(t.sent for t in timings))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--ingot", default=Path(__file__).resolve().parents[1] / "build" / "ingot")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--users", type=int, nargs="+", default=[3, 24])
    parser.add_argument("--prompt", type=int, default=256, help="tokens, in the prefill workload")
    parser.add_argument("--reply", type=int, default=32, help="tokens, in the decode workloads")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    args = parser.parse_args()

    command = [str(args.ingot), "serve", args.model, "--alias", "plain", "-t", str(args.threads)]
    command += ["--device", args.device, "--no-speculation", "--no-prefix-cache"]
    workloads = [("decode", users, 1, args.reply) for users in args.users] + [
        ("prefill", len(NAMES), args.prompt, 1)
    ]
    with tempfile.TemporaryDirectory() as folder:
        model = gguf.GGUFReader(args.model)
        for seed, name in enumerate(NAMES):
            write_adapter(model, Path(folder, name), args.rank, seed)
            command += ["--lora", f"{name}={Path(folder, name)}"]
        with serve(command) as port:
            throughput(port, NAMES, len(NAMES), 8, 4)
            print("| workload | users | plain, tokens/s | with adapters | cost |")
            print("| --- | ---: | ---: | ---: | ---: |")
            for kind, users, prompt, reply in workloads:
                runs = [
                    [throughput(port, models, users, prompt, reply) for models in (["plain"], NAMES)]
                    for _ in range(args.repeats)
                ]
                plain, adapted = map(statistics.median, zip(*runs, strict=True))
                print(f"| {kind} | {users} | {plain:.1f} | {adapted:.1f} | {1 - adapted / plain:.1%} |")


if __name__ == "__main__":
    main()
