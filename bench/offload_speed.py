"""Measures offloading beside llama.cpp, and prints the table of docs/offload.md.

python bench/offload_speed.py build/ingot MODELS --peer path/to/llama-batched-bench

MODELS is a folder in which the two models are made, if they are missing (24 GB). Nothing else may use the
GPU, since its memory is read from nvidia-smi.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

RUNS, GENERATED = 3, 96


@dataclass
class Setup:
    name: str
    shape: str
    prompt: int
    ours: str
    peers: list[str]  # each is measured


MIXTURE, CACHE = "qwen3-30b-a3b", "-ngl 99 -cmoe --moe-cache-mib 8000 --moe-cache-cpu-share"
SETUPS = [
    Setup("all experts in host memory", MIXTURE, 4096, "--cpu-moe", ["-ngl 99 -cmoe"]),
    Setup("in 12 GB", MIXTURE, 4096, "--gpu-memory 12G", ["-ngl 99 -ncmoe 26", f"{CACHE} 0", f"{CACHE} 0.7"]),
    Setup("in 6 GB", MIXTURE, 4096, "--gpu-memory 6G", []),
    Setup("in 12 GB, exact", MIXTURE, 4096, "--gpu-memory 12G --exact", []),
    # llama.cpp counts the output matrix as a layer.
    Setup("24 of 32 layers", "llama-3.1-8b", 2048, "-ngl 24 --gpu-memory 6.5G", ["-ngl 25"]),
]


def run(command: list[str]) -> tuple[str, float]:
    """The command's output, and the most GPU memory in use meanwhile, in GB."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "200"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watcher:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        watcher.terminate()
        samples = watcher.communicate()[0].split()
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return result.stdout, max(map(int, samples)) * 2**20 / 1e9


def cell(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def measure_ours(ingot: Path, model: Path, setup: Setup) -> str:
    workload = f"--device cuda --no-ceilings --json -r {RUNS} -p {setup.prompt} -n {GENERATED} {setup.ours}"
    output, memory = run([str(ingot), "bench", str(model), *workload.split()])
    report = json.loads(output)
    print(report["device"], file=sys.stderr)
    results = report["results"]
    cells = [cell([result[key] for key in ("slowest", "tokens_per_second", "fastest")]) for result in results]
    hits = results[1]["expert_hit_rate"]
    return (
        f"ingot `{setup.ours}` | {' | '.join(cells)} | {'' if hits is None else f'{hits:.0%}'} | {memory:.1f}"
    )


def measure_peer(peer: Path, model: Path, setup: Setup, flags: str) -> str:
    """The prompt goes in one batch. Decoding starts after one token, and after the prompts' own replies."""
    prompts = ",".join([str(setup.prompt)] * RUNS + ["1"] * RUNS)
    sizes = f"-b {setup.prompt} -ub {setup.prompt} -c {setup.prompt + 256} -npp {prompts} -ntg {GENERATED}"
    common = f"-fa 1 -lm none -npl 1 --output-format jsonl {sizes} {flags}"
    output, memory = run([str(peer), "-m", str(model), *common.split()])
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    prefill, decode = [row["speed_pp"] for row in rows[:RUNS]], [row["speed_tg"] for row in rows[RUNS:]]
    return f"llama.cpp `{flags}` | {cell(prefill)} | {cell(decode)} | | {memory:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ingot", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--peer", type=Path)
    args = parser.parse_args()
    print("| setup | program | prefill | decode | hits | GB |\n| --- | --- | --- | --- | --- | --- |")
    for setup in SETUPS:
        model = args.models / f"{setup.shape}.gguf"
        if not model.exists():
            maker = Path(__file__).with_name("gpu_model.py")
            subprocess.run(
                [sys.executable, maker, setup.shape, args.ingot, model], stdout=sys.stderr, check=True
            )
        print(f"| {setup.shape}, {setup.name} | {measure_ours(args.ingot, model, setup)} |", flush=True)
        for flags in setup.peers if args.peer else []:
            print(f"| | {measure_peer(args.peer, model, setup, flags)} |", flush=True)


if __name__ == "__main__":
    main()
