"""Times `ingot convert --bpw` on a large model's shapes, with random weights, and watches the GPU's memory.

python bench/calibration_speed.py llama-3.1-8b build/ingot [--layers 2 4] [--bpw 4.5] [OPTION...]

Options that it does not know go to `ingot convert`. The corpus is random words.
"""

import argparse
import os
import random
import string
import subprocess
import tempfile
import time
from pathlib import Path

from make_model import MODELS, make_model


def gpu_megabytes() -> int:
    """Of all processes, so nothing else should use the card."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()[0])


def write_corpus(path: Path) -> None:
    dice = random.Random(0)
    words = ("".join(dice.choices(string.ascii_lowercase, k=dice.randint(2, 9))) for _ in range(40_000))
    path.write_text(" ".join(words))


def time_conversion(command: list[object], cache: Path, watches_gpu: bool) -> tuple[float, int]:
    start, most = time.monotonic(), 0
    with subprocess.Popen(list(map(str, command)), env=os.environ | {"INGOT_CACHE": str(cache)}) as process:
        while process.poll() is None:
            most = max(most, gpu_megabytes() if watches_gpu else 0)
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.monotonic() - start, most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=MODELS)
    parser.add_argument("ingot", type=Path)
    parser.add_argument("--layers", type=int, nargs="+", help="by default, all of them")
    parser.add_argument("--bpw", default="4.5")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--work", type=Path, help="keeps the models for another run")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=args.work) as name:
        scratch = Path(name)
        write_corpus(scratch / "corpus.txt")
        for layers in args.layers or [MODELS[args.shape]["num_hidden_layers"]]:
            folder = (args.work or scratch) / f"{args.shape}-{layers}"
            if not folder.exists():
                make_model(folder, args.shape, num_hidden_layers=layers)
            command = [args.ingot, "convert", folder, "--bpw", args.bpw, "--corpus", scratch / "corpus.txt"]
            command += ["--device", args.device, "-o", scratch / "out.gguf", *options]
            seconds, megabytes = time_conversion(command, scratch / "cache", args.device == "cuda")
            print(f"{args.shape}, {layers} layers: {seconds:.1f} s, {megabytes} MiB of the GPU", flush=True)


if __name__ == "__main__":
    main()
