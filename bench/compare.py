"""Alternates ingot's runs with those of any llama-bench binary, and prints the ratios.

python bench/compare.py MODEL.gguf -t 2 --peer path/to/llama-bench --peer "other/llama-bench -fa 1"

Each --peer is a command with its flags. Give one binary twice, with different flags, to find its best. With
several users, the llama-batched-bench beside it is run instead, with the same flags.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

INGOT = Path(__file__).resolve().parents[1] / "build" / "ingot"


@dataclass(frozen=True)
class Workload:
    prompt: int = 0
    generated: int = 0
    depth: int = 0
    users: int = 1

    def __str__(self) -> str:
        if self.prompt:
            return f"prefill, {self.prompt} tokens"
        users = f"{self.users} users, total" if self.users > 1 else "1 user"
        return f"decode, {users}" + (f", depth {self.depth}" if self.depth else "")


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode:
        sys.exit(f"{shlex.join(words)} failed:\n{result.stderr[-2000:]}")
    return result.stdout or result.stderr


def time_ingot(args: argparse.Namespace, load: Workload) -> float:
    sizes = ["-p", load.prompt, "-n", load.generated, "-d", load.depth, "--users", load.users]
    flags = ["-t", args.threads, "-r", 1, "--no-ceilings", "--json"]
    report = json.loads(output_of(*shlex.split(args.ingot), "bench", args.model, *sizes, *flags))
    return float(report["results"][0]["tokens_per_second"])


def time_peer_users(args: argparse.Namespace, peer: list[str], load: Workload) -> float:
    # llama-bench gives its switches a value; the other tools take some of them bare, and lack the rest.
    given = dict(zip(peer[1::2], peer[2::2], strict=False))
    flags = [flag for flag in ("-rtr", "-thp", "-mqkv", "-muge") if given.get(flag) == "1"]
    if "-fa" in given:
        flags += ["-fa", "on" if given["-fa"] == "1" else "off"]
    prompt = max(load.depth, 1)
    sizes = ["-npp", prompt, "-ntg", load.generated, "-npl", load.users]
    context = max(load.users * (prompt + load.generated + 32), 512)
    program = Path(peer[0]).with_name("llama-batched-bench")
    table = output_of(program, "-m", args.model, "-t", args.threads, "-c", context, *sizes, *flags)
    row = re.findall(r"^\|(?: *[\d.]+ \|){10}$", table, re.MULTILINE)[-1]
    return float(row.split("|")[8])


def time_peer(args: argparse.Namespace, command: str, load: Workload) -> float:
    peer = shlex.split(command)
    if load.users > 1:
        return time_peer_users(args, peer, load)
    sizes: list[object] = ["-p", load.prompt, "-n", load.generated]
    if load.depth and "-gp <" in output_of(peer[0], "--help"):  # ik_llama.cpp's way to ask for a depth
        sizes = ["-p", 0, "-n", 0, "-gp", f"{load.depth},{load.generated}"]
    elif load.depth:
        sizes += ["-d", load.depth]
    text = output_of(*peer, "-m", args.model, "-t", args.threads, "-r", 1, "-o", "json", *sizes)
    return float(re.findall(r'"avg_ts": ([\d.]+)', text)[-1])


def numbers(text: str) -> list[int]:
    return [number for number in map(int, text.split(",")) if number]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--peer", action="append", required=True)
    parser.add_argument("--ingot", default=shlex.quote(str(INGOT)))
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument(
        "-p", "--prompts", type=numbers, default=[512], help="prompt lengths, such as 512,4096"
    )
    parser.add_argument("-n", "--generated", type=int, default=32)
    parser.add_argument("-d", "--depths", type=numbers, default=[], help="also decode at these depths")
    parser.add_argument("--users", type=numbers, default=[], help="also decode for these many users")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, default=1, help="for prompts and depths past 1,024")
    args = parser.parse_args()

    loads = [Workload(prompt=length) for length in args.prompts]
    if args.generated:
        loads += [Workload(generated=args.generated, depth=depth) for depth in [0, *args.depths]]
        loads += [Workload(generated=args.generated, users=users) for users in args.users]
    for number, peer in enumerate(args.peer, 1):
        print(f"peer {number}: {peer}")
    names = [f"peer {number}" for number in range(1, len(args.peer) + 1)]
    print(f"\nMedian tokens/s of {args.rounds} alternating rounds ({args.long_rounds} if long).\n")
    print(f"| workload | ingot | {' | '.join(names)} | ingot / best peer |\n|{' --- |' * (len(names) + 3)}")
    for load in loads:
        rounds = [
            [time_ingot(args, load), *(time_peer(args, peer, load) for peer in args.peer)]
            for _ in range(args.long_rounds if max(load.prompt, load.depth) > 1024 else args.rounds)
        ]
        medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
        cells = " | ".join(f"{rate:.1f}" for rate in medians)
        print(f"| {load} | {cells} | {medians[0] / max(medians[1:]):.2f} |", flush=True)


if __name__ == "__main__":
    main()
