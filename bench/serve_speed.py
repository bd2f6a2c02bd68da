"""Measures `ingot serve` through HTTP: many users against one, and a repeated prompt against a new one.

python bench/serve_speed.py MODEL.gguf [--threads 2] [-- more flags for the server]
"""

import argparse
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Timing:
    sent: float
    first_token: float
    ended: float
    generated: int
    cached: int

    @property
    def wait(self) -> float:
        return self.first_token - self.sent


@contextmanager
def serve(command: list[str]) -> Iterator[int]:
    """Runs a server and gives its port."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("wb") as output:
            process = subprocess.Popen([*command, "--port", "0"], stderr=output)
        try:
            while not (found := re.search(r"listening on http://127\.0\.0\.1:(\d+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            yield int(found[1])
        finally:
            process.terminate()
            process.wait()


def complete(port: int, seed: int, prompt_tokens: int, new_tokens: int, **fields: object) -> Timing:
    """Streams a reply to a prompt of random tokens."""
    request = {
        "prompt": random.Random(seed).choices(range(10, 250), k=prompt_tokens),
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **fields,
    }
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        sent = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(request))
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(response.read().decode())
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    last = json.loads(events[-1][1].removeprefix(b"data: "))
    if "usage" not in last:
        sys.exit(f"the stream broke off: {last}")
    usage = last["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Timing(sent, events[0][0], events[-1][0], usage["completion_tokens"], cached)


def throughput(port: int, seeds: range, prompt_tokens: int, new_tokens: int) -> float:
    """Generated tokens a second over all users, from the first request to the last token."""
    with ThreadPoolExecutor(len(seeds)) as users:
        timings = list(users.map(lambda seed: complete(port, seed, prompt_tokens, new_tokens), seeds))
    seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    return sum(timing.generated for timing in timings) / seconds


def measure_users(command: list[str], args: argparse.Namespace) -> dict[str, float]:
    one, many = [], []
    with serve([*command, "--no-prefix-cache"]) as port:
        complete(port, 0, args.short_prompt, 4)
        for _ in range(args.repeats):
            one.append(throughput(port, range(1), args.short_prompt, args.tokens))
            many.append(throughput(port, range(args.users), args.short_prompt, args.tokens))
    return {
        "one_user_tokens_per_second": statistics.median(one),
        "all_users_tokens_per_second": statistics.median(many),
        "users_ratio": statistics.median(many) / statistics.median(one),
    }


def measure_cache(command: list[str], args: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*command, "--cache-dir", folder]
        with serve(command) as port:
            complete(port, 0, args.short_prompt, 4)
            cold, memory = (complete(port, 1, args.long_prompt, 1) for _ in range(2))
        with serve(command) as port:
            disk = complete(port, 1, args.long_prompt, 1)
    return {
        "new_prompt_seconds": cold.wait,
        "from_memory_seconds": memory.wait,
        "from_memory_cached_tokens": memory.cached,
        "from_memory_ratio": cold.wait / memory.wait,
        "from_disk_seconds": disk.wait,
        "from_disk_cached_tokens": disk.cached,
        "from_disk_ratio": cold.wait / disk.wait,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    parser.add_argument("--ingot", default=Path(__file__).resolve().parents[1] / "build" / "ingot")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="that each user generates")
    parser.add_argument("--short-prompt", type=int, default=8, help="tokens in each user's prompt")
    parser.add_argument("--long-prompt", type=int, default=4000, help="tokens in the repeated prompt")
    parser.add_argument("--repeats", type=int, default=1, help="of the users' runs; medians are shown")
    parser.add_argument("--only", choices=["users", "cache"])
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args()

    command = [str(args.ingot), "serve", args.model, "-t", str(args.threads), "--no-speculation", *args.flags]
    results = {}
    if args.only != "cache":
        results.update(measure_users(command, args))
    if args.only != "users":
        results.update(measure_cache(command, args))
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        for name, value in results.items():
            print(f"{name.replace('_', ' '):30}{value:10.4g}")


if __name__ == "__main__":
    main()
