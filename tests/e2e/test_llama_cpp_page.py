"""docs/llama-cpp.md against both programs' --help."""

import re
from functools import cache

from help_text import FLAG, commands, flags
from support import ROOT, ingot, llama_cpp

PAGE = (ROOT / "docs" / "llama-cpp.md").read_text()


def claims():
    """Pairs of a program and the flags that the page gives it. Bare flags in a table's row are those of each
    program in the row; elsewhere they are those of some command of ours, which is named None."""
    for line in PAGE.splitlines():
        spans = re.findall("`(.*?)`", line)
        bare = {flag for span in spans if span.startswith("-") for flag in re.findall(FLAG, span)}
        for span in spans:
            if found := re.match(r"llama-[\w-]+|ingot \w+", span):
                yield found[0], set(re.findall(FLAG, span)) | (bare if line.startswith("|") else set())
        if not line.startswith("|"):
            yield None, bare


def test_our_commands_and_flags_exist():
    known = {f"ingot {name}": set(flags(name)) for name in commands()}
    known[None] = set().union(*known.values())
    for flag in ("-m", "-hf"):  # --help leaves these out
        assert ingot("pull", flag, ".").stdout == ".\n"
        known[None].add(flag)
    ours = [(name, named) for name, named in claims() if not name or name.startswith("ingot")]
    assert sum(len(named) for _, named in ours) > 100
    assert [(name, named - known[name]) for name, named in ours if not named <= known[name]] == []


def test_llama_cpps_commands_and_flags_exist():
    @cache
    def known(name):
        result = llama_cpp(name, "--help", status=None)
        return set(re.findall(FLAG, result.stdout + result.stderr))

    theirs = [(name, named) for name, named in claims() if name and name.startswith("llama")]
    assert sum(len(named) for _, named in theirs) > 100
    assert [(name, named - known(name)) for name, named in theirs if not named <= known(name)] == []
