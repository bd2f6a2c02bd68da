"""Checks that a folder of src/ includes only from itself and from the folders before it."""

import re
import sys
from pathlib import Path

ORDER = [
    "base", "format", "quant", "hub", "image", "tokenizer", "jinja", "grammar", "chat", "backend", "model",
    "kvcache", "engine", "session", "convert", "corpus", "calibrate", "eval", "search", "cluster", "server",
    "api", "cli",
]  # fmt: skip


def violations(root: Path) -> list[str]:
    found = []
    for path in sorted(root.rglob("*")):
        if path.suffix not in {".c", ".h", ".cu", ".cuh"}:
            continue
        folder = path.relative_to(root).parts[0]
        if folder not in ORDER:
            found.append(f"{path}: {folder} has no place in the order of folders")
            continue
        for included in re.findall(r'^#\s*include "([^"/]+)/', path.read_text(), re.MULTILINE):
            if included not in ORDER[: ORDER.index(folder) + 1]:
                found.append(f"{path}: {folder} may not include from {included}")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parents[1] / "src")) or 0)
