"""Times `ingot convert` against llama-quantize on Llama-3.2-1B shapes, and measures their memory.

python bench/convert_speed.py PATH/TO/llama-quantize [-t N] [--layers N] [--large]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BENCH = Path(__file__).resolve().parent
TEN_TIMES_LAYERS = 52  # of Llama-3.1-8B's width: 12.4B weights


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(*command: object) -> Cost:
    os.sync()  # so that no run pays for writing an earlier one's output
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()[-2000:].decode(errors='replace')}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit / 1e6)


def make_model(shape: str, folder: Path, layers: int) -> Path:
    """In a process of its own, because a child's peak memory starts from its parent's."""
    measure(sys.executable, BENCH / "make_model.py", shape, folder, "--layers", layers)
    return folder


def show(label: str, cost: Cost, reference: Cost | None = None) -> None:
    ratio = f"{reference.seconds / cost.seconds:7.1f}x" if reference else ""
    print(
        f"{label:36}{cost.seconds:8.1f} s{cost.cpu_seconds:8.1f} CPU s{cost.megabytes:8.0f} MB{ratio}",
        flush=True,
    )


def compare(args: argparse.Namespace, work: Path) -> None:
    def convert(source: Path) -> Cost:
        cost = measure(args.ingot, "convert", source, "-q", args.quant, "-t", args.threads, "-o", out)
        out.unlink()
        return cost

    folder = make_model("llama-3.2-1b", work / "model", args.layers)
    f16, out = work / "f16.gguf", work / "out.gguf"
    measure(args.ingot, "convert", folder, "-q", "f16", "-o", f16)
    reference = measure(args.llama_quantize, f16, out, args.quant, args.threads)
    out.unlink()
    show("llama-quantize, from f16 GGUF", reference)
    show("ingot, from f16 GGUF", convert(f16), reference)
    show("ingot, from safetensors", convert(folder), reference)
    if args.large:
        show(
            "ingot, ten times the weights",
            convert(make_model("llama-3.1-8b", work / "large", TEN_TIMES_LAYERS)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_quantize", type=Path)
    parser.add_argument("--ingot", type=Path, default=BENCH.parent / "build" / "ingot")
    parser.add_argument("-q", "--quant", default="q4_k_m")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--layers", type=int, default=16, help="fewer make a quick check")
    parser.add_argument(
        "--large", action="store_true", help="also convert 12.4B weights; needs 40 GB of disk"
    )
    parser.add_argument("--scratch", type=Path, help="where to put the models for a while; needs 6 GB")
    args = parser.parse_args()
    for program in [args.llama_quantize, args.ingot]:
        if not program.is_file():
            parser.error(f"{program} does not exist")
    with tempfile.TemporaryDirectory(dir=args.scratch) as work:
        compare(args, Path(work))


if __name__ == "__main__":
    main()
