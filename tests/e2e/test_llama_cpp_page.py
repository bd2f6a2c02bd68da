"""docs/llama-cpp.md against both programs' --help."""

import re
from functools import cache

import pytest
from help_text import FLAG, commands, flags
from support import ROOT, ingot, llama_cpp

PAGE = (ROOT / "docs" / "llama-cpp.md").read_text()
OURS = {"llama-server": "serve", "llama-cli": "run", "llama-bench": "bench", "llama-quantize": "convert"}


def rows(heading):
    """For each row of a section's table: our command, the words after llama.cpp's, and the last cell."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    found = re.findall(r"^\| `(llama-\w+) (.*?)` \| (.*) \|$", section, re.M)
    assert len(found) == section.count("\n|") - 2
    return [(OURS[program], words.split(), cell) for program, words, cell in found]


def claims():
    """Pairs of a program and the flags that the page gives it. Bare flags in a row that pairs programs are
    those of each; elsewhere they are those of some command of ours, which is named None."""
    for line in PAGE.splitlines():
        spans = re.findall("`(.*?)`", line)
        is_shared = bool(re.match(r"\| `llama.* \| `ingot", line))
        bare = {flag for span in spans if span.startswith("-") for flag in re.findall(FLAG, span)}
        for span in spans:
            if found := re.match(r"llama-[\w-]+|ingot \w+", span):
                yield found[0], set(re.findall(FLAG, span)) | (bare if is_shared else set())
        if not is_shared:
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


def test_the_flags_that_name_a_default_are_accepted():
    for command, words, _ in rows("Flags that are accepted"):
        assert ingot(command, *words, "--help").stdout.startswith("usage:")


def test_they_leave_the_model_and_the_reply_alone(chat_model):
    ask = ["-p", "Hi", "-n", 8, "--temp", 0]
    theirs = ["-ngl", "auto", "-t", -1, "-dev", "none", "--flash-attn=auto", "-fa", "on", "--jinja", "-fa"]
    assert ingot("run", *theirs, chat_model, *ask).stdout == ingot("run", chat_model, *ask).stdout


def test_a_refusal_gives_the_pages_advice():
    for command, words, advice in rows("Flags that are refused"):
        for flag in words:
            assert ingot(command, flag, "x", status=2).stderr == f"ingot: {flag} is llama.cpp's; {advice}\n"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["-fa", "off"], "always on"),
        (["--flash-attn=0"], "always on"),
        (["--metrics=off"], "only with the value"),
        (["--mirostat", "2"], "no such sampler"),
        (["--main-gpu"], "one GPU"),
        (["--spec-tpye", "none"], "did you mean --spec-type?"),
        (["--prot", "1"], "did you mean --port?"),
    ],
)
def test_another_value_is_refused_and_a_typo_is_still_one(words, said):
    assert said in ingot("serve", ".", *words, status=2).stderr


def test_no_flag_of_llama_cpps_is_unknown():
    tried = set()
    for program in ("llama-server", "llama-cli"):
        listed = re.findall(r"^(?:--?[a-zA-Z][\w.-]*,? *)+", llama_cpp(program, "--help").stdout, re.M)
        theirs = {flag for names in listed for flag in names.replace(",", " ").split()}
        assert len(theirs) > 250
        # The two share most flags, so each is tried with the first command that lacks it.
        lacking = theirs - set(flags(OURS[program])) - tried
        said = [ingot(OURS[program], flag, "x", "--help", status=None).stderr for flag in sorted(lacking)]
        assert [line for line in said if "unknown option" in line] == []
        tried |= lacking
