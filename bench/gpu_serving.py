"""Measures `ingot serve` on a GPU through HTTP, with the request fields that real clients send.

python bench/gpu_serving.py build/ingot MODEL.gguf

All users send at once. Prompts are random tokens, replies are streamed, and
nothing is drafted. Figures are generated tokens a second over all users.
"""

import argparse
import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from serve_speed import Timing, complete, serve

SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
PENALTY = {"presence_penalty": 0.5}
SEEDS = itertools.count()


@dataclass
class Workload:
    name: str
    everyone: dict[str, object] = field(default_factory=dict)
    first_user: dict[str, object] = field(default_factory=dict)
    users: int = 32
    prompt: int = 32
    reply: int = 256


WORKLOADS = [
    Workload("32 users, 32 in and 256 out, top-k and top-p"),
    Workload("the same beside one with `presence_penalty`", first_user=dict(PENALTY)),
    Workload("all with `presence_penalty`", dict(PENALTY)),
    Workload("all with `logprobs`, 5 alternatives", {"logprobs": 5}),
    Workload("all with a regex", {"regex": "[a-z ]{9000}"}),
    Workload("128 users, 1,024 in and 256 out", users=128, prompt=1024),
]


def measure(port: int, load: Workload) -> float:
    def user(index: int) -> Timing:
        fields = {**SAMPLED, **load.everyone, **(load.first_user if index == 0 else {})}
        return complete(port, next(SEEDS), load.prompt, load.reply, **fields)

    with ThreadPoolExecutor(load.users) as users:
        timings = list(users.map(user, range(load.users)))
    seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    return sum(timing.generated for timing in timings) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ingot", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_intermixed_args()
    flags = ["--no-speculation", "-c", "2048", "--parallel", "128", *args.flags]
    print("| workload | median | slowest |\n| --- | --- | --- |")
    with serve([str(args.ingot), "serve", str(args.model), *flags]) as port:
        measure(port, WORKLOADS[0])
        for load in WORKLOADS:
            rates = [measure(port, load) for _ in range(args.runs)]
            print(f"| {load.name} | {statistics.median(rates):,.0f} | {min(rates):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
