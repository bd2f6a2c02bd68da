"""Measures what each heavy client costs the others: a one-token request's time, and a stream's pauses.

python bench/serve_fairness.py CHAT.gguf EMBEDDER.gguf [--threads 2] [-- more flags for the server]

The targets are three steps on top of the request's time alone, and no pause over half a second. The exit
status is 1 if one is missed. The two kinds with images are left out unless CHAT takes images.
"""

import argparse
import contextlib
import http.client
import multiprocessing
import os
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from heavy_clients import CHAT, COMPLETIONS, HeavyClients, png_part
from serve_speed import serve

STEPS_ALLOWED, PAUSE_ALLOWED = 3, 0.5


@dataclass
class Beside:
    """In seconds: each request's time, and the mean time of the steps that ran meanwhile."""

    waits: list[float]
    steps: list[float]
    longest_pause: float


def step_totals(port: int) -> tuple[float, float]:
    """The chat model's busy seconds and steps."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    seconds, steps = (
        float(re.findall(rf'{name}_total{{model="chat"}} (\S+)', text)[0])
        for name in ("busy_seconds", "steps")
    )
    return seconds, steps


def watch_streams(client: HeavyClients, pauses: list[float], done: threading.Event) -> None:
    """Log probabilities make every token an event, even one that is only part of a character."""
    request = {"prompt": "Once", "max_tokens": 500, "ignore_eos": True, "stream": True, "logprobs": 0}
    last = time.perf_counter()
    while not done.is_set():
        with contextlib.closing(client.send(COMPLETIONS, request)) as connection:
            for line in connection.getresponse():
                if line.startswith(b'data: {"id"'):
                    pauses.append(time.perf_counter() - last)
                    last += pauses[-1]
                if done.is_set():
                    break
    pauses.append(time.perf_counter() - last)


def time_request(client: HeavyClients) -> tuple[float, float]:
    seconds, steps = step_totals(client.port)
    sent = time.perf_counter()
    client.ask(COMPLETIONS, {"prompt": "hi", "max_tokens": 1})
    wait = time.perf_counter() - sent
    more_seconds, more_steps = step_totals(client.port)
    return wait, (more_seconds - seconds) / (more_steps - steps)


def measure(client: HeavyClients, load: Callable[[], object]) -> Beside:
    """The load has a process of its own at the lowest priority, to stand for a client on another machine."""

    def run_load() -> None:
        os.nice(19)
        load()

    heavy = multiprocessing.get_context("fork").Process(target=run_load)
    heavy.start()
    timings: list[tuple[float, float]] = []
    pauses: list[float] = []
    done = threading.Event()
    watcher = threading.Thread(target=watch_streams, args=(client, pauses, done), daemon=True)
    watcher.start()
    while heavy.is_alive() or not timings:
        timings.append(time_request(client))
        time.sleep(0.05)
    done.set()
    watcher.join()
    if heavy.exitcode:
        sys.exit("the heavy client failed")
    return Beside([wait for wait, _ in timings], [step for _, step in timings], max(pauses))


def takes_images(client: HeavyClients) -> bool:
    try:
        client.ask(CHAT, {"messages": [{"role": "user", "content": [png_part(64)]}], "max_tokens": 1})
    except RuntimeError:
        return False
    return True


def report(name: str, result: Beside, own: float) -> bool:
    extra = max((wait - own) / step for wait, step in zip(result.waits, result.steps, strict=True))
    met = extra <= STEPS_ALLOWED and result.longest_pause <= PAUSE_ALLOWED
    times = max(result.steps), statistics.median(result.waits), max(result.waits), result.longest_pause
    cells = [name.replace("_", " "), *(f"{1000 * seconds:.0f}" for seconds in times)]
    cells += [f"{max(extra, 0):.1f}", "yes" if met else "no"]
    print("|", " | ".join(cells), "|", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chat")
    parser.add_argument("embedder")
    parser.add_argument("flags", nargs="*", help="for the server")
    parser.add_argument("--ingot", default="build/ingot")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--logprob-tokens", type=int, default=50, help="in each of 128 choices")
    args = parser.parse_intermixed_args()
    models = [args.chat, args.embedder, "-a", "chat", "-a", "embedder"]
    with serve([args.ingot, "serve", *models, "-t", args.threads, *args.flags]) as port:
        client = HeavyClients(port, logprob_tokens=args.logprob_tokens)
        client.ask("/v1/embeddings", {"model": "embedder", "input": "load it"})
        with_images = takes_images(client)
        print(
            "| beside | longest step, ms | median request | worst | longest pause | most extra steps | met |"
        )
        print("| --- " * 7 + "|")
        own = statistics.median(time_request(client)[0] for _ in range(20))
        met = [report("only the stream", measure(client, client.hold), own)]
        for kind in client.kinds():
            if with_images or "image" not in kind.__name__:
                met.append(report(kind.__name__, measure(client, kind), own))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
