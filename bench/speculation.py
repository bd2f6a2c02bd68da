"""Measures decoding with and without speculation, on a text that is rewritten and on fresh prose.

python bench/speculation.py MODEL [--threads 2] [-- more flags for the speculating server, such as --draft M]
"""

import argparse
import http.client
import itertools
import json
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path

from serve_speed import serve

LETTER = """\
Dear Mr. Hartley,

Thank you for your order of the ninth of March. The forty bronze ingots left our yard in Sheffield on \
Tuesday morning, packed in five wooden crates, and should reach your workshop before the end of the week. \
Each crate is marked with its weight and with the number of the melt from which its bars were poured.

You asked whether the alloy is the same as last year's. It is very nearly so: we have raised the share of \
tin from ten to eleven parts in a hundred, because several customers told us that their bells rang longer \
with it. You may find that the metal runs a little more freely, and that the castings take a day longer to \
cool. If the first pour gives you any trouble, write to me at once and I will send our foreman to look at it.

The invoice is enclosed. As before, we ask for payment within thirty days, and we will gladly collect the \
empty crates with the next delivery.

Yours sincerely,
Margaret Oakes"""

SALTS = itertools.count()
TASKS = {
    "rewrite": f"{LETTER}\n\nRepeat this letter word for word, but change the name Hartley to Whitcombe.",
    "prose": "Write a long story about a lighthouse keeper who finds a message in a bottle.",
}


def decode(port: int, task: str, args: argparse.Namespace) -> tuple[str, float]:
    """A reply, and its tokens a second after the first."""
    request = {
        "messages": [{"role": "user", "content": TASKS[task]}],
        "max_tokens": args.tokens,
        "temperature": args.temperature,
        "seed": 1,
        "cache_salt": str(next(SALTS)),  # or an earlier turn's reply would be the draft
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(response.read().decode())
        events = [
            (time.perf_counter(), json.loads(line.removeprefix(b"data: ")))
            for line in response
            if line.startswith(b"data: {")
        ]
    pieces = [
        (moment, choice["delta"]["content"])
        for moment, event in events
        for choice in event["choices"]
        if choice["delta"].get("content")
    ]
    tokens = events[-1][1]["usage"]["completion_tokens"]
    return "".join(text for _, text in pieces), (tokens - 1) / (events[-1][0] - pieces[0][0])


def measure(ports: tuple[int, int], task: str, args: argparse.Namespace) -> dict[str, float]:
    """The two servers take turns, so that a change in the machine's speed falls on both."""
    runs = [[decode(port, task, args) for port in ports] for _ in range(args.repeats)]
    if len({text for pair in runs for text, _ in pair}) > 1:
        sys.exit(f"speculation changed the reply to '{task}'")
    plain, drafting = (statistics.median(pair[side][1] for pair in runs) for side in (0, 1))
    ratio = statistics.median(pair[1][1] / pair[0][1] for pair in runs)
    return {"plain": plain, "speculating": drafting, "ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for the speculating server, after --")
    parser.add_argument("--ingot", default=Path(__file__).resolve().parents[1] / "build" / "ingot")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=200, help="at most, in each reply")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--repeats", type=int, default=5, help="medians are shown")
    parser.add_argument("--only", choices=list(TASKS))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args()

    command = [str(args.ingot), "serve", args.model, "-t", str(args.threads), "-c", "2048"]
    with serve([*command, "--no-speculation"]) as plain, serve([*command, *args.flags]) as drafting:
        results = {
            task: measure((plain, drafting), task, args) for task in TASKS if args.only in (None, task)
        }
    if args.json:
        print(json.dumps(results, indent=2))
        return
    print(f"{'tokens/s':10}{'plain':>12}{'speculating':>12}{'ratio':>12}")
    for task, row in results.items():
        print(f"{task:10}" + "".join(f"{value:12.2f}" for value in row.values()))


if __name__ == "__main__":
    main()
