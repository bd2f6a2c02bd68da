"""Compares the throughput of a model served in stages on this machine with that of one process.

python bench/cluster_speed.py MODEL.gguf [--stages 2] [--users 8]

It needs an idle core for each stage. The stages talk over TCP on loopback. `cores_ratio` is what as many
independent processes reach together: unless it is near their number, the cores are shared and `ratio` is low.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from serve_speed import complete, serve, throughput

MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,tcp"
LOOPBACK = "--mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"


def measure(args: argparse.Namespace, folder: str) -> dict[str, float]:
    """The servers take turns, so that a machine whose speed drifts favours none."""
    flags = ["-t", str(args.threads), "--no-prefix-cache", "--no-speculation"]
    launcher = [*MPIRUN.split(), *LOOPBACK.split(), "-n", str(args.stages)]

    def rate(port: int) -> float:
        return throughput(port, range(args.users), args.prompt, args.tokens)

    with ExitStack() as servers, ThreadPoolExecutor(args.stages) as pool:
        whole = [str(args.ingot), "serve", args.model, *flags]
        copies = [servers.enter_context(serve(whole)) for _ in range(args.stages)]
        staged = servers.enter_context(serve([*launcher, str(args.ingot), "serve", folder, *flags]))
        for port in (*copies, staged):
            complete(port, 0, args.prompt, 2)
        rounds = [(rate(copies[0]), rate(staged), sum(pool.map(rate, copies))) for _ in range(args.repeats)]
    alone, in_stages, side_by_side = map(statistics.median, zip(*rounds, strict=True))
    return {
        "one_process_tokens_per_second": alone,
        "stages_tokens_per_second": in_stages,
        "ratio": in_stages / alone,
        "cores_ratio": side_by_side / alone,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--ingot", default=Path(__file__).resolve().parents[1] / "build" / "ingot")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--balance", default="size", help="as `ingot split` takes it")
    parser.add_argument("--threads", type=int, default=1, help="of each process")
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=8, help="tokens in each user's prompt")
    parser.add_argument("--tokens", type=int, default=64, help="that each user generates")
    parser.add_argument("--repeats", type=int, default=3, help="medians are shown")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        cut = ["--stages", str(args.stages), "--balance", args.balance, "-o", folder, "--json"]
        stages = json.loads(subprocess.check_output([args.ingot, "split", args.model, *cut]))
        results = measure(args, folder)
    print(json.dumps({"layer_ranges": [stage["layer_range"] for stage in stages], **results}))


if __name__ == "__main__":
    main()
