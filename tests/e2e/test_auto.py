"""ingot auto on a tiny model: the winner, the report, and resuming."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import gguf
import pytest
from convert_support import bf16_folder
from measure_support import CONTRACT, measure, write_json, write_prose
from serving import wait_until
from support import INGOT, ingot

SMALL = "--tokens", 256, "--calibration-tokens", 256


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def read(path):
    return json.loads(path.read_text())


def stamps(folder, pattern):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob(pattern)}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds a run with plain quants alone, which tests copy and resume."""
    home = tmp_path_factory.mktemp("auto")
    bf16_folder(home / "m<b>", num_hidden_layers=1, tie_word_embeddings=False)
    write_json(home / "contract.json", CONTRACT)
    auto(home, home / "out", "--calibrated", 0)
    return home


def arguments(home, out):
    return "auto", home / "m<b>", "--contract", home / "contract.json", *SMALL, "-o", out, "--json"


def auto(home, out, *options, status=0):
    result = measure(*arguments(home, out), *options, cache=home, status=status)
    return json.loads(result.stdout or "null"), result.stderr


@pytest.fixture
def out(home, tmp_path):
    return shutil.copytree(home / "out", tmp_path / "out")


def kl_of(out, quant):
    return read(out / f"{quant}.receipt.json")["quality"]["kl_mean"]


def test_the_winner_is_the_fastest_that_passes_and_the_report_says_why(home, out):
    limit = kl_of(out, "q4_k_m") * 0.8
    plain = stamps(out, "q*")
    verdict, _ = auto(home, out, "--max-kl", limit)
    assert stamps(out, "q*") == plain and verdict["notes"] == []
    receipts = [read(out / os.path.basename(c["receipt"])) for c in verdict["candidates"]]
    passing = [r for r in receipts if r["quality"]["kl_mean"] <= limit]
    fastest = max(passing, key=lambda r: r["benchmarks"][1]["tokens_per_second"])
    assert 0 < len(passing) < len(receipts)
    assert (out / "winner.gguf").read_bytes() == (out / fastest["artifact"]["path"]).read_bytes()
    calibrated = [r for r in receipts if r["artifact"]["path"].startswith("calibrated")]
    assert calibrated and all(
        r["leakage"] == {"calibration": "recorded", "leaked_tokens": 0} for r in calibrated
    )
    assert limit / 2 < calibrated[-1]["quality"]["kl_mean"] < limit * 2

    again = ingot(
        "select",
        "--contract",
        out / "contract.json",
        *(c["receipt"] for c in verdict["candidates"]),
        "--json",
    )
    assert json.loads(again.stdout)["candidates"] == verdict["candidates"]

    page = Page(out / "report.html")
    assert page.tags.count("svg") == 2 and page.tags.count("circle") == 2 * len(receipts)
    assert not page.attributes & {"src", "href"} and "script" not in page.tags
    assert "m<b>" in page.text
    for loser in verdict["candidates"][1:]:
        assert (loser["lost_because"] or loser["reasons"][0]["message"]) in page.text


def test_when_none_passes_there_is_a_report_and_no_winner(home, out):
    (out / "winner.gguf").unlink()
    verdict, errors = auto(home, out, "--min-tps", 1e11, "--max-memory", 1000, status=1)
    assert "nearest miss" in errors and not (out / "winner.gguf").exists()
    assert {r["code"] for r in verdict["nearest_miss"]["reasons"]} == {"low_throughput", "too_much_memory"}
    assert "smallest file" in verdict["notes"][0]
    assert "No file meets the contract" in Page(out / "report.html").text


def test_a_limit_that_no_quant_meets_brings_in_the_source_type(home, out):
    verdict, _ = auto(home, out, "--max-kl", kl_of(out, "q8_0") / 2, "--calibrated", 0)
    assert verdict["winner"]["artifact"] == "bf16.gguf"


def test_only_what_no_longer_holds_is_measured_again(home, out):
    before = stamps(out, "*.receipt.json")
    with (out / "q6_k.gguf").open("ab") as file:
        file.write(bytes(32))
    auto(home, out, "--calibrated", 0)
    assert [name for name, time in stamps(out, "*.receipt.json").items() if time != before[name]] == [
        "q6_k.receipt.json"
    ]
    auto(home, out, "--calibrated", 0, "--kv-type", "f32")
    assert read(out / "q8_0.receipt.json")["hardware"]["kv_type"] == "f32"


def test_a_killed_run_resumes_on_a_corpus_that_it_keeps_apart(home, tmp_path):
    options = "--corpus", write_prose(tmp_path / "text.txt"), "--calibrated", 1
    command = map(str, [INGOT, *arguments(home, tmp_path / "w.gguf"), *options, "-t", 1])
    out = tmp_path / "w.auto"
    with subprocess.Popen(list(command), env=os.environ | {"INGOT_CACHE": str(home)}) as process:
        try:
            wait_until((out / "q8_0.receipt.json").exists, "the first receipt")
        finally:
            process.kill()
    done = stamps(out, "[qt]*")
    assert not (tmp_path / "w.gguf").exists()
    verdict, errors = auto(home, tmp_path / "w.gguf", *options)
    assert "resuming" in errors and done.items() <= stamps(out, "*").items()
    assert (tmp_path / "w.gguf").read_bytes() == (out / verdict["winner"]["artifact"]).read_bytes()
    [calibrated] = out.glob("calibrated*.receipt.json")
    assert read(calibrated)["leakage"] == {"calibration": "recorded", "leaked_tokens": 0}


def test_a_file_calibrated_on_the_evaluation_text_is_rejected(home, tmp_path):
    text, model = write_prose(tmp_path / "text.txt", 150), home / "m<b>"
    measure("teacher", model, "--corpus", text, "-o", tmp_path / "t", cache=home)
    measure(
        "convert", model, "-q", "q4_0", "--calibrate", "--corpus", text, "-o", tmp_path / "m.gguf", cache=home
    )
    given = "--teacher", "t", "--contract", home / "contract.json"
    assert "calibration_leak" in measure("eval", "m.gguf", *given, cache=home, cwd=tmp_path).stdout


def test_own_text_fits_every_prompt_and_holds_out_several_others(home, tmp_path):
    auto(home, tmp_path / "out", "--calibration-tokens", 4096, "--max-memory", 1000, status=1)
    vocabulary = gguf.GGUFReader(tmp_path / "out" / "q8_0.gguf").fields["tokenizer.ggml.tokens"].contents()
    text = [
        vocabulary[token].replace("Ġ", " ") for token in read(tmp_path / "out" / "calibration-tokens.json")
    ]
    fitted, held_out = "".join(text[: 7 * 512]), "".join(text[7 * 512 :])
    assert all(words in fitted for words in ("fifteenth century", "Sourdough", "weather-station"))
    assert all(words in held_out and words not in fitted for words in ("at once.", "bicycle", "mattino"))


def test_a_folder_with_other_work_is_left_alone(home, out, tmp_path):
    before = stamps(out, "*")
    assert "corpus differs" in auto(home, out, "--corpus", write_prose(tmp_path / "text.txt"), status=1)[1]
    assert "holds other files" in auto(home, tmp_path, status=1)[1]
    assert stamps(out, "*") == before
