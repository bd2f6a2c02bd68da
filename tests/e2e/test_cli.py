"""What all commands share: help, suggestions and exit statuses."""

import re
import subprocess

import pytest
from help_text import FLAG, commands, flags
from support import INGOT, ingot


def test_every_command_has_help():
    assert ingot("help").stdout == ingot(status=2).stderr == ingot("--help").stdout
    assert {"pull", "cache", "doctor"} < set(commands())
    for name, text in commands().items():
        assert text == ingot("help", name).stdout and text.startswith(f"usage: ingot {name} ")
        assert len(flags(name)) == len(set(flags(name))) >= 4, f"{name} has an option twice"
        example = text.split("example:")[1].split(f"ingot {name}")[1].split("&&")[0]
        assert set(re.findall(FLAG, example)) <= set(flags(name))


def swapped(word):
    return word[:-2] + word[-1] + word[-2] if word[-1] != word[-2] else word[:-1]


def test_every_mistyped_command_and_flag_gets_a_suggestion():
    tried = set()
    for name in commands():
        assert f"did you mean {name}?" in ingot(swapped(name), status=2).stderr
        # Commands share most flags, so each is tried where it first appears.
        for flag in {flag for flag in flags(name) if flag.startswith("--")} - tried | {"--help"}:
            assert f"did you mean {flag}?" in ingot(name, flag[:3] + "_" + flag[3:], status=2).stderr
            tried.add(flag)


def test_a_mistyped_quant_gets_a_suggestion(chat_folder, tmp_path):
    takers = [name for name in commands() if "--quant" in flags(name) and name != "eval"]  # needs a teacher
    assert {"convert", "run", "serve", "bench"} <= set(takers)
    more = {"serve": ["--port", 0]}
    for name in takers:
        result = ingot(name, chat_folder, "-q", "Q4_KM", *more.get(name, []), status=2, cwd=tmp_path)
        assert "did you mean q4_k_m?" in result.stderr, name
    assert "did you mean q8_0?" in ingot("run", f"{chat_folder}:q80", status=2).stderr


def test_version():
    assert re.fullmatch(r"ingot \d+\.\d+\.\d+\n", ingot("--version").stdout)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["plul"], "did you mean pull?"),
        (["help", "pulll"], "did you mean pull?"),
        (["--verison"], "did you mean --version?"),
        (["cache", "lsit"], "did you mean list?"),
        (["run", ".", "--device", "cdua"], "did you mean cuda?"),
        (["quantize"], "did you mean convert?"),
        (["rm", "x"], "did you mean cache remove?"),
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
