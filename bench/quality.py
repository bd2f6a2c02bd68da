"""Compares `ingot convert --size` with llama.cpp's imatrix quants, as llama-perplexity measures their KL.

python bench/quality.py MODEL TEXT --llama-cpp BIN --work FOLDER [--mt-bench FOLDER] [--script FILE]

Both sides are given the same paragraphs from the first half of TEXT. They are judged on paragraphs from its
second half, on Python's own source code, on chats, and on a text in another script. Files in FOLDER are
reused, so an interrupted run goes on. The exit status is 1 if a file misses a target.
"""

import argparse
import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
CONTEXT = 512
TARGETS = {"prose": 0.25, "code": 0.4, "chat": 0.4, "script": 0.4}  # the most of llama.cpp's KL
LEAST_PARAGRAPH = 300  # characters; shorter lines are headings
CODE = "textwrap", "shlex", "sched", "queue"  # modules of the standard library


def run(*command: object, text: str = "") -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        [str(word) for word in command], input=text, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result


def spread_paragraphs(lines: list[str], tokens: int) -> str:
    """Evenly spaced paragraphs that come to somewhat more than this many tokens."""
    paragraphs = [line for line in lines if len(line) >= LEAST_PARAGRAPH]
    stride = max(sum(map(len, paragraphs)) // (tokens * 6), 1)
    return "".join(paragraphs[::stride])


def mt_bench_chats(folder: Path) -> str:
    """The questions that have a reference answer, as transcripts without control tokens."""

    def records(name: str) -> list[Any]:
        return [json.loads(line) for line in (folder / name).read_text(encoding="utf-8").splitlines()]

    questions = {record["question_id"]: record["turns"] for record in records("question.jsonl")}
    return "".join(
        f"User: {question}\nAssistant: {answer}\n"
        for record in records("reference_answer/gpt-4.jsonl")
        for question, answer in zip(
            questions[record["question_id"]], record["choices"][0]["turns"], strict=True
        )
    )


def lines_in_script(path: Path) -> str:
    """The distinct lines that are mostly not ASCII, without their layout."""
    lines = dict.fromkeys(" ".join(line.split()) for line in path.read_text(encoding="utf-8").splitlines())
    return "".join(f"{line}\n" for line in lines if 2 * sum(not c.isascii() for c in line) > len(line))


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.work: Path = args.work
        self.work.mkdir(parents=True, exist_ok=True)
        self.source = self.work / "source.gguf"
        if not self.source.exists():
            run(args.ingot, "convert", args.model, "-q", args.source_type, "-o", self.source)
        lines = args.text.read_text(encoding="utf-8").splitlines(keepends=True)
        half = len(lines) // 2
        self.fitted = self.save_text("fitted", spread_paragraphs(lines[:half], args.tokens), args.tokens)
        self.judged = {
            "prose": spread_paragraphs(lines[half:], args.chunks * CONTEXT),
            "code": "".join(inspect.getsource(importlib.import_module(name)) for name in CODE),
            "chat": mt_bench_chats(args.mt_bench) if args.mt_bench else (BENCH / "chat.txt").read_text(),
        } | ({"script": lines_in_script(args.script)} if args.script else {})

    def save_text(self, name: str, text: str, tokens: int) -> Path:
        """Keeps the fewest whole lines that have this many tokens."""
        lines = text.splitlines(keepends=True)
        low, high = 1, len(lines)
        path = self.work / f"{name}.txt"
        while low < high and not path.exists():
            middle = (low + high) // 2
            ids = run(self.args.ingot, "tokenize", self.source, "--plain", text="".join(lines[:middle]))
            low, high = (low, middle) if len(json.loads(ids.stdout)) > tokens + 8 else (middle + 1, high)
        if not path.exists():
            path.write_text("".join(lines[:high]), encoding="utf-8")
        return path

    def llama(self, program: str, *words: object) -> subprocess.CompletedProcess[str]:
        return run(self.args.llama_cpp / f"llama-{program}", *words)

    def their_file(self, quant: str) -> Path:
        imatrix, path = self.work / "imatrix.gguf", self.work / f"llama-{quant}.gguf"
        words = ["-m", self.source, "-f", self.fitted, "-o", imatrix, "-c", CONTEXT, "-t", self.args.threads]
        if not imatrix.exists() and self.args.stock_imatrix:
            self.llama("imatrix", *words)
        elif not imatrix.exists():
            run(self.args.ingot, "imatrix", *words)
        if not path.exists():
            partial = path.with_suffix(".partial")
            self.llama("quantize", "--imatrix", imatrix, self.source, partial, quant, self.args.threads)
            partial.rename(path)
        return path

    def our_files(self, sizes: list[int], *options: str) -> list[Path]:
        name = "".join(["ingot", *options])
        paths = [self.work / f"{name}-{size}.gguf" for size in sizes]
        if not all(path.exists() for path in paths):
            made = run(
                *(self.args.ingot, "convert", self.args.model, "--corpus", self.fitted, "--json"),
                *(word for size in sizes for word in ("--size", size)),
                *("--calibration-tokens", self.args.tokens, "-t", self.args.threads),
                *("-o", self.work / f"{name}-{{quant}}.gguf", *options),
            )
            (self.work / f"{name}.json").write_text(made.stdout)
        return paths

    def kl(self, model: Path, kind: str) -> tuple[float, float, int]:
        """The mean, its standard error, and how many tokens were scored."""
        text, chunks = self.judged[kind], self.args.chunks
        logits, log = self.work / f"{kind}.logits", self.work / f"{model.stem}-{kind}.log"
        common = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", chunks, "-t", self.args.threads, "--no-warmup"]
        if not logits.exists():
            partial, path = logits.with_suffix(".partial"), self.save_text(kind, text, chunks * CONTEXT)
            self.llama("perplexity", "-m", self.source, "-f", path, "--kl-divergence-base", partial, *common)
            partial.rename(logits)
        if not log.exists():
            words = ["-m", model, "--kl-divergence-base", logits, "--kl-divergence"]
            result = self.llama("perplexity", *words, *common)
            log.write_text(result.stdout + result.stderr)
        found = re.search(r"Mean\s+KLD:\s+([\d.]+) ±\s+([\d.]+)", log.read_text())
        if not found:
            sys.exit(f"{log} has no mean KL")
        with logits.open("rb") as file:  # a magic word, the context and the vocabulary come first
            scored_chunks = int.from_bytes(file.read(20)[16:], "little")
        return float(found[1]), float(found[2]), scored_chunks * (CONTEXT // 2 - 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="one paragraph a line, such as WikiText")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    parser.add_argument("--ingot", type=Path, default=BENCH.parent / "build" / "ingot")
    parser.add_argument("--quants", nargs="+", default=["q3_k_m", "q4_k_m"])
    parser.add_argument("--kinds", nargs="+", help="which of prose, code, chat and script to judge on")
    parser.add_argument(
        "--mt-bench", type=Path, help="FastChat's mt_bench folder, in place of bench/chat.txt"
    )
    parser.add_argument("--script", type=Path, help="a text in another script, such as Vim's tutor.ko.utf-8")
    parser.add_argument("--tokens", type=int, default=8192, help="to calibrate on")
    parser.add_argument("--chunks", type=int, default=16, help=f"of {CONTEXT} tokens; half of each is scored")
    parser.add_argument("--corpus-only", action="store_true", help="also calibrate without the varied text")
    parser.add_argument("--others", nargs="+", type=Path, help="another tool's files, one for each quant")
    parser.add_argument("--source-type", default="f32", help="of the file that KL is measured from")
    parser.add_argument("--stock-imatrix", action="store_true", help="llama-imatrix, not ingot imatrix")
    parser.add_argument("-t", "--threads", type=int, default=1)
    args = parser.parse_args()

    comparison = Comparison(args)
    theirs = [comparison.their_file(quant) for quant in args.quants]
    sizes = [path.stat().st_size for path in theirs]
    files = {"llama.cpp": theirs, "ingot": comparison.our_files(sizes)}
    if args.corpus_only:
        files["`--corpus-only`"] = comparison.our_files(sizes, "--corpus-only")
    if args.others:
        files["other"] = args.others
    for quant, paths in zip(args.quants, zip(*files.values(), strict=True), strict=True):
        print(
            quant, "bytes:", ", ".join(f"{n} {p.stat().st_size:,}" for n, p in zip(files, paths, strict=True))
        )
    print("\n| quant | text | tokens | llama.cpp |", *(f"{name} | ratio |" for name in list(files)[1:]))
    print("| --- | --- |" + " ---: |" * 2 * len(files), flush=True)
    met = all(path.stat().st_size <= size for path, size in zip(files["ingot"], sizes, strict=True))
    for quant, paths in zip(args.quants, zip(*files.values(), strict=True), strict=True):
        for kind in args.kinds or comparison.judged:
            (base, base_error, tokens), *ours = (comparison.kl(path, kind) for path in paths)
            met &= ours[0][0] / base <= TARGETS[kind]
            cells = [quant, kind, f"{tokens:,}", f"{base:.4f} ± {base_error:.4f}"]
            cells += [f"{mean:.4f} ± {error:.4f} | {mean / base:.2f}" for mean, error, _ in ours]
            print("|", " | ".join(cells), "|", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
