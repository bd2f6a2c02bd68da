"""Checks the layout of src/:

- a folder includes only from itself and from the folders before it;
- only model/ names a family of models;
- only backend/ includes the files of one backend.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ORDER = [
    "base", "format", "quant", "hub", "image", "tokenizer", "jinja", "grammar", "chat", "backend", "model",
    "kvcache", "engine", "session", "convert", "corpus", "calibrate", "eval", "search", "cluster", "server",
    "api", "cli",
]  # fmt: skip

# GGUF and transformers name kinds of tokenizer after the model that first had each, as in BertTokenizer.
MAY_NAME_FAMILIES = {"model", "tokenizer"}
# The names of other programs and of their files, the repository in the help's examples, and a call's tag.
NOT_FAMILIES = re.compile(
    r"llama[._]cpp|llama-(quantize|imatrix|server|cli|bench|perplexity)|LLAMA_(API_KEY|ARG_)|sentence_bert_config"
    r"|auto deepseek|HuggingFaceTB/SmolLM2|minimax:tool_call"
)
LITERAL_OR_COMMENT = re.compile(
    r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|(/\*.*?\*/|//[^\n]*)""", re.DOTALL
)


def family_pattern(root: Path) -> re.Pattern[str]:
    """Matches the name of any family in model/families/, in any version, also as part of an identifier."""
    stems = set()
    for path in (root / "model" / "families").glob("*.[ch]"):
        for names in re.findall(r'\.(?:architecture|model_types) = "([^"]*)"', path.read_text()):
            # A short stem keeps its number: phi and gpt are parts of other names.
            stems.update(re.findall(r"(?:^| )([a-z]{4,}|[a-z]+\d)", names))
    if not stems:
        raise ValueError(f"{root}/model/families defines no family")
    spellings = sorted(re.sub(r"(\d)", r"-?\1", stem) for stem in stems)
    return re.compile(rf"(?<![a-z])({'|'.join(spellings)})(?![a-z])", re.IGNORECASE)


def faults(name: str, text: str, families: re.Pattern[str]) -> Iterator[str]:
    """`name` is the file's path within src/."""
    folder = name.split("/")[0]
    if folder not in ORDER:
        yield f"{folder} has no place in the order of folders"
        return
    code = LITERAL_OR_COMMENT.sub(lambda found: " " if found[1] else found[0], text)
    for header in re.findall(r'^\s*#\s*include "([^"]+/[^"]+)"', code, re.MULTILINE):
        top, *within, _ = header.split("/")
        if top not in ORDER[: ORDER.index(folder) + 1]:
            yield f"{folder} may not include from {top}"
        elif folder != top and within and (top == "backend" or within == ["families"]):
            yield f"only {top} may include {header}"
    if folder not in MAY_NAME_FAMILIES:
        for family in sorted(set(families.findall(NOT_FAMILIES.sub("", code)))):
            yield f"only model may name the family {family}"


def violations(root: Path) -> list[str]:
    families = family_pattern(root)
    return [
        f"{path}: {fault}"
        for path in sorted(root.rglob("*"))
        if path.suffix in {".c", ".h", ".cu", ".cuh"}
        for fault in faults(path.relative_to(root).as_posix(), path.read_text(), families)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parents[1] / "src")) or 0)
