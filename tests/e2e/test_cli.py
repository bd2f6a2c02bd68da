"""What all commands share: help, suggestions and exit statuses."""

import re
import subprocess

import pytest
from support import INGOT, ingot


def test_every_command_has_help():
    overview = ingot("--help").stdout
    assert ingot("help").stdout == ingot(status=2).stderr == overview
    names = re.findall(r"^  ([a-z]+) ", overview, re.MULTILINE)
    assert "pull" in names
    for name in names:
        text = ingot(name, "--help").stdout
        assert text == ingot("help", name).stdout
        assert text.startswith(f"usage: ingot {name} ") and f"ingot {name}" in text.split("example:")[1]
        spellings = re.findall(r"(?:^  |, )(--?[a-z][\w-]*)(?=,| |$)", options_column(text), re.MULTILINE)
        assert len(spellings) == len(set(spellings)) >= 4, f"{name} has an option twice"


def options_column(text):
    rows = text.split("options:\n")[1].splitlines()
    return "\n".join("  " + row[2:].split("  ")[0] for row in rows if row.startswith("  -"))


def test_version():
    assert re.fullmatch(r"ingot \d+\.\d+\.\d+\n", ingot("--version").stdout)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["plul"], "did you mean pull?"),
        (["help", "pulll"], "did you mean pull?"),
        (["frobnicate"], "see `ingot --help`"),
        (["x\n\x1b[2J"], "'x??[2J'"),
        (["pull"], "pull needs MODEL; for example: ingot pull"),
        (["pull", ".", "extra"], "unexpected argument 'extra'"),
        (["pull", ".", "--jsno"], "did you mean --json?"),
        (["pull", ".", "--frobnicate"], "see `ingot pull --help`"),
        (["pull", ".", "--json=1"], "--json takes no value"),
        (["pull", "-m"], "-m needs a value"),
    ],
)
def test_wrong_usage_is_one_line_and_status_2(args, words):
    result = ingot(*args, status=2)
    assert words in result.stderr and result.stderr.count("\n") == 1 and not result.stdout


def test_an_unknown_instruction_set_is_wrong_usage():
    assert "choose from: c" in ingot("pull", ".", env={"INGOT_ISA": "mmx"}, status=2).stderr


@pytest.mark.parametrize("args", [["--", "-x"], ["-m", "-x"], ["-hf", "-x"], ["--model=-x", "-v"]])
def test_ways_to_give_the_model(tmp_path, args):
    (tmp_path / "-x").mkdir()
    assert ingot("pull", *args, cwd=tmp_path).stdout == "-x\n"


def test_failures_have_status_1(tmp_path):
    assert "no such file" in ingot("pull", tmp_path / "missing", status=1).stderr
    with open(INGOT, "rb") as read_only:
        result = subprocess.run([INGOT, "--version"], stdout=read_only, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and "cannot write to standard output" in result.stderr


def test_a_file_cannot_send_escape_sequences_through_an_error(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ raise_exception('a\x1b[2J\x9b2J\xa0b') }}", encoding="utf-8")
    result = ingot("template", tmp_path / "t.jinja", input='{"messages": [{}]}', status=2)
    assert result.stderr.endswith("a?[2J??2J\xa0b\n")
