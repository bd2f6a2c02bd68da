"""Compares `ingot convert --size` with llama.cpp's imatrix quants, as llama-perplexity measures their KL.

python bench/quality.py MODEL TEXT --llama-cpp BIN --work FOLDER [--tokens N] [--chunks N]

Both sides calibrate on the same paragraphs from the first half of TEXT, and are judged on paragraphs from its
second half, on Python's own source code and on a model-written chat. Files in FOLDER are reused, so an
interrupted run goes on. The exit status is 1 if a file misses the target on TEXT.
"""

import argparse
import inspect
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

BENCH = Path(__file__).resolve().parent
CONTEXT = 512
TARGET = 0.75
LEAST_PARAGRAPH = 300  # characters; shorter lines are headings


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


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.work: Path = args.work
        self.work.mkdir(parents=True, exist_ok=True)
        self.source = self.work / "source.gguf"
        if not self.source.exists():
            run(args.ingot, "convert", args.model, "-q", "f32", "-o", self.source)
        lines = args.text.read_text(encoding="utf-8").splitlines(keepends=True)
        half = len(lines) // 2
        self.fitted = self.save_text("fitted", spread_paragraphs(lines[:half], args.tokens), args.tokens)
        self.judged = {
            "prose": (spread_paragraphs(lines[half:], args.chunks * CONTEXT), args.chunks),
            "code": (inspect.getsource(textwrap.TextWrapper), 2),
            "chat": ((BENCH / "chat.txt").read_text(encoding="utf-8"), 2),
        }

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

    def our_files(self, sizes: list[int]) -> list[Path]:
        paths = [self.work / f"ingot-{size}.gguf" for size in sizes]
        if not all(path.exists() for path in paths):
            made = run(
                *(self.args.ingot, "convert", self.args.model, "--corpus", self.fitted, "--json"),
                *(word for size in sizes for word in ("--size", size)),
                *("--calibration-tokens", self.args.tokens, "-t", self.args.threads),
                *("-o", self.work / "ingot-{quant}.gguf"),
            )
            (self.work / "ingot.json").write_text(made.stdout)
        return paths

    def kl(self, model: Path, kind: str) -> tuple[float, float]:
        """The mean and its standard error."""
        text, chunks = self.judged[kind]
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
        return float(found[1]), float(found[2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="one paragraph a line, such as WikiText")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="llama.cpp's bin folder")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files")
    parser.add_argument("--ingot", type=Path, default=BENCH.parent / "build" / "ingot")
    parser.add_argument("--quants", nargs="+", default=["q3_k_m", "q4_k_m"])
    parser.add_argument("--kinds", nargs="+", default=["prose", "code", "chat"], help="texts to judge on")
    parser.add_argument("--tokens", type=int, default=8192, help="to calibrate on")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CONTEXT} tokens of prose to judge on")
    parser.add_argument("--stock-imatrix", action="store_true", help="llama-imatrix, not ingot imatrix")
    parser.add_argument("-t", "--threads", type=int, default=1)
    args = parser.parse_args()

    comparison = Comparison(args)
    theirs = [comparison.their_file(quant) for quant in args.quants]
    ours = comparison.our_files([path.stat().st_size for path in theirs])
    print("| text | quant | llama.cpp bytes | ingot bytes | llama.cpp KL | ingot KL | ratio |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |", flush=True)
    met = True
    for kind in args.kinds:
        for quant, pair in zip(args.quants, zip(theirs, ours, strict=True), strict=True):
            sizes = [path.stat().st_size for path in pair]
            kls = [comparison.kl(path, kind) for path in pair]
            ratio = kls[1][0] / kls[0][0]
            met &= sizes[1] <= sizes[0] and (kind != "prose" or ratio <= TARGET)
            cells = [kind, quant, *(f"{size:,}" for size in sizes)]
            cells += [f"{mean:.4f} ± {error:.4f}" for mean, error in kls]
            print("|", " | ".join(cells), f"| {ratio:.2f} |", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
