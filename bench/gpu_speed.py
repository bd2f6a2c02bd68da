"""Measures a GPU through HTTP, with `ingot bench` and with drafts, and prints one Markdown table.

python bench/gpu_speed.py BUILD MODELS [--only PART...] [-- flags for the server and `ingot bench`]

BUILD has ingot and draft_speed (`cmake --build BUILD --target draft_speed`). The models, 30 GB of random
blocks, are written to the folder MODELS unless they are there. HTTP rows count generated tokens, over a time
that includes the prompts.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpu_model import SHAPES
from gpu_serving import SATURATED, WORKLOADS, Workload, measure
from serve_speed import serve

DENSE, MIXTURE, HYBRID = "llama-3.1-8b", "qwen3-30b-a3b", "qwen3.5-9b"
TITLES = {DENSE: "", MIXTURE: "Qwen3-30B-A3B: ", HYBRID: "Qwen3.5-9B: "}


@dataclass
class Row:
    name: str
    median: float
    worst: float
    runs: int
    form: str = "{:,.0f}"


def row_of(
    name: str, values: list[float], worst: Callable[[list[float]], float] = min, form: str = Row.form
) -> Row:
    return Row(name, statistics.median(values), worst(values), len(values), form)


@dataclass
class Bench:
    shape: str
    flags: str
    note: str = ""
    most_runs: int = sys.maxsize


BENCHES = {
    "decode": [Bench(DENSE, "-p 2048 -d 256 --users 1,128")],
    "depth": [
        Bench(DENSE, "-p 32768 -d 32768", most_runs=2),
        Bench(DENSE, "-p 0 -d 32768 --kv-type q8_0", ", q8_0 cache"),
    ],
    "exact": [Bench(DENSE, "-p 2048,32768 -d 256 --users 1,128 --exact", ", `--exact`", most_runs=2)],
    "mixture": [Bench(MIXTURE, "-p 2048")],
}
DRAFTS = {"drafts": DENSE, "mtp": HYBRID}
PARTS = ["saturated", *WORKLOADS, *BENCHES, *DRAFTS]


def model_path(args: argparse.Namespace, shape: str) -> Path:
    return Path(args.models, f"{args.shape or shape}.gguf")


def shapes_of(part: str) -> list[str]:
    return [bench.shape for bench in BENCHES.get(part, [])] or [DRAFTS.get(part, DENSE)]


def make_models(args: argparse.Namespace, parts: list[str]) -> None:
    missing = {
        path for part in parts for shape in shapes_of(part) if not (path := model_path(args, shape)).exists()
    }
    for path in sorted(missing):
        maker = Path(__file__).with_name("gpu_model.py")
        subprocess.run([sys.executable, maker, path.stem, args.build / "ingot", path], check=True)


def http_rows(args: argparse.Namespace, loads: list[Workload], *flags: str) -> Iterator[Row]:
    command = [str(args.build / "ingot"), "serve", str(model_path(args, DENSE)), "--device", args.device]
    with serve([*command, "--spec-type", args.spec_type, *flags, *args.flags]) as port:
        measure(port, Workload("warming up", reply=8), 1)
        for load in loads:
            yield row_of(f"HTTP: {load.name}", measure(port, load, args.runs))


def bench_rows(args: argparse.Namespace, bench: Bench) -> Iterator[Row]:
    runs = min(args.runs, bench.most_runs)
    command = [
        args.build / "ingot",
        "bench",
        model_path(args, bench.shape),
        "--device",
        args.device,
        "--json",
    ]
    command += ["--no-ceilings", "-n", "32", "-r", str(runs), *bench.flags.split(), *args.flags]
    for result in json.loads(subprocess.check_output(command))["results"]:
        name, users = f"prefill {result['tokens']:,}", result["users"]
        if result["workload"] == "decode":
            name = f"decode, {users} user{'s' * (users > 1)} at depth {result['depth']:,}"
        yield Row(
            TITLES[bench.shape] + name + bench.note, result["tokens_per_second"], result["slowest"], runs
        )


def draft_rows(args: argparse.Namespace, shape: str) -> Iterator[Row]:
    command = [args.build / "draft_speed", model_path(args, shape), str(args.runs)]
    results, title = json.loads(subprocess.check_output(command)), TITLES[shape]
    for drafted, seconds in results["steps"].items():
        milliseconds = [1000 * each for each in seconds]
        yield row_of(f"{title}a step with {drafted} drafted rows", milliseconds, max, "{:.2f} ms")
    if "mtp" in results:
        plain = statistics.median(results["plain"])
        yield row_of(f"{title}1 user without drafts", results["plain"])
        yield row_of(f"{title}1 user with the MTP head, at a forced acceptance of 70%", results["mtp"])
        yield row_of(
            f"{title}the head's gain", [rate / plain for rate in results["mtp"]], form="{:.2f} times"
        )


def all_rows(args: argparse.Namespace) -> Iterator[Row]:
    """The longest workload leaves the CPU idle, so the other models are made meanwhile."""
    with ThreadPoolExecutor(1) as maker:
        saturates = "saturated" in args.only
        make_models(args, ["saturated"] * saturates)
        others = maker.submit(make_models, args, args.only)
        if saturates:
            yield from http_rows(args, [SATURATED], "--kv-type", "q8_0")
        others.result()
    if loads := [load for part, load in WORKLOADS.items() if part in args.only]:
        yield from http_rows(args, loads)
    for part in (part for part in PARTS if part in args.only):
        for bench in BENCHES.get(part, []):
            yield from bench_rows(args, bench)
        if part in DRAFTS:
            yield from draft_rows(args, DRAFTS[part])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("build", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("flags", nargs="*", help="for the server and `ingot bench`, after --")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS)
    )
    parser.add_argument("--runs", type=int, default=3, help="at most; the longest workloads get fewer")
    parser.add_argument(
        "--spec-type", default="none", help="for the HTTP rows; the server's own default is auto"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, help="one model for every row")
    args = parser.parse_intermixed_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    start = time.perf_counter()
    args.models.mkdir(parents=True, exist_ok=True)
    print("| workload, in tokens a second unless stated | median | worst | runs |\n| --- | --- | --- | --- |")
    for row in all_rows(args):
        print(
            f"| {row.name} | {row.form.format(row.median)} | {row.form.format(row.worst)} | {row.runs} |",
            flush=True,
        )
    print(f"all took {time.perf_counter() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
