"""Times token masks and schema compilation against llguidance, on the same schemas, tokens and machine.

python bench/grammar_speed.py SCHEMAS.jsonl [--model FOLDER_OR_REPO] [--every N]

Only valid instances that both engines accept are timed, so both compute the same masks. ingot's time for a
mask includes accepting the token; llguidance's does not.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Timing:
    compiling: float
    masks: list[float] = field(default_factory=list)


def time_ingot(tools: Path, folder: Path, cases: list[dict[str, Any]]) -> list[Timing | None]:
    with tempfile.TemporaryDirectory() as scratch:
        vocabulary = Path(scratch, "vocabulary.gguf")
        subprocess.run(
            [tools / "tokenizer_driver", folder, vocabulary], input=b"[]", capture_output=True, check=True
        )
        lines = "".join(json.dumps(case) + "\n" for case in cases).encode()
        output = subprocess.run(
            [tools / "grammar_driver", vocabulary], input=lines, stdout=subprocess.PIPE, check=True
        )
    return [
        Timing(result["compile_seconds"], result["mask_seconds"])
        if all(result.get("accepted", [False]))
        else None
        for result in map(json.loads, output.stdout.splitlines())
    ]


def time_llguidance(tokenizer: Any, case: dict[str, Any]) -> Timing | None:
    mask = (ctypes.c_uint32 * ((tokenizer.vocab_size + 31) // 32))()
    address, size = ctypes.addressof(mask), ctypes.sizeof(mask)
    schema = LLMatcher.grammar_from_json_schema(json.dumps(case["schema"]))
    start = time.perf_counter()
    fresh = LLMatcher(tokenizer, schema, log_level=0)
    timing = Timing(time.perf_counter() - start)
    for tokens in case["tokens"]:
        matcher = fresh.deep_copy()
        for token in tokens:
            start = time.perf_counter()
            matcher.unsafe_compute_mask_ptr(address, size)
            timing.masks.append(time.perf_counter() - start)
            if not matcher.consume_token(token):
                return None
    return None if fresh.is_error() else timing


def show(label: str, timings: list[Timing]) -> None:
    masks = sorted(seconds * 1e6 for timing in timings for seconds in timing.masks)
    compiles = sorted(timing.compiling * 1e3 for timing in timings)
    figures = [statistics.mean(masks)]
    for values in (masks, compiles):
        figures += [statistics.median(values), values[len(values) * 99 // 100], values[-1]]
    print(f"{label:12}" + "".join(f"{figure:10.2f}" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("schemas", type=Path, help="MaskBench cases, one a line")
    parser.add_argument("--model", default="openai-community/gpt2", help="whose tokenizer.json to use")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth schema")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    args = parser.parse_args()

    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns=["config.json", "tokenizer*.json"]))
    encoder = Tokenizer.from_file(str(folder / "tokenizer.json"))
    cases = []
    for row in map(json.loads, args.schemas.read_bytes().splitlines()[:: args.every]):
        texts = [json.dumps(test["data"], ensure_ascii=False) for test in row["tests"] if test["valid"]]
        tokens = [encoder.encode(text, add_special_tokens=False).ids for text in texts]
        cases.append({"schema": row["schema"], "tokens": tokens})

    tokenizer = LLTokenizer(encoder.to_str(), slices=LLTokenizer.json_slices())
    ours = time_ingot(args.build / "tests", folder, cases)
    theirs = [time_llguidance(tokenizer, case) for case in cases]
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a and b]
    print(f"{tokenizer.vocab_size} tokens; {len(pairs)} of {len(cases)} schemas", end="; ")
    print(f"{sum(len(a.masks) for a, _ in pairs)} masks")
    print(f"{'':12}{'mask, microseconds':>40}{'compile, milliseconds':>30}")
    print(f"{'':12}" + "".join(f"{name:>10}" for name in ["mean", *2 * ["median", "p99", "max"]]))
    show("ingot", [a for a, _ in pairs])
    show("llguidance", [b for _, b in pairs])


if __name__ == "__main__":
    main()
