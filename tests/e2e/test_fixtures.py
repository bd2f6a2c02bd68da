"""Files that an earlier ingot stored still open, and still mean the same. See tests/fixtures/README.md."""

import json
import shutil

import pytest
from support import FIXTURES, ROOT, ingot

MODEL = FIXTURES / "tiny-q8_0.gguf"
RECEIPT = json.loads((FIXTURES / "tiny.receipt.json").read_text())


def assert_agrees_with_the_teacher(model, *options):
    judged = ingot("eval", model, "--teacher", FIXTURES / "tiny.teacher", "-t", 1, "--json", *options)
    result = json.loads(judged.stdout)
    assert result["quality"]["kl_mean"] < 3 * RECEIPT["quality"]["kl_mean"]
    assert result["quality"]["teacher_perplexity"] == pytest.approx(RECEIPT["quality"]["teacher_perplexity"])
    return result


def test_the_model_its_provenance_and_the_teacher(tmp_path):
    result = assert_agrees_with_the_teacher(
        MODEL, "--contract", FIXTURES / "contract.json", "-o", tmp_path / "r"
    )
    assert all(result[key] == RECEIPT[key] for key in ("source", "teacher", "recipe", "leakage"))


def test_the_mmproj():
    picture = ROOT / "tests/fuzz/seeds/request/turned.png"
    result = ingot("run", MODEL, "-p", "a", "--image", picture, "-n", 1, "-t", 1)
    assert "mmproj-tiny-f16.gguf" in result.stderr and result.stdout


def test_the_imatrix(tmp_path):
    for name, options in [("plain", []), ("weighted", ["--imatrix", FIXTURES / "imatrix.gguf"])]:
        ingot("convert", MODEL, "-q", "q4_0", "--allow-requantize", "-t", 1, "-o", tmp_path / name, *options)
    differences = ingot("diff", tmp_path / "plain", tmp_path / "weighted", status=1).stdout
    assert "quantize.imatrix.entries_count" in differences and "ffn_down.weight" in differences


def test_the_contract_and_the_receipt_give_the_stored_selection():
    result = ingot("select", "--contract", "contract.json", "tiny.receipt.json", "--json", cwd=FIXTURES)
    stored = json.loads((FIXTURES / "selection.json").read_text())
    assert stored["winner"] and json.loads(result.stdout) == stored


def test_the_split_joins_to_the_model(tmp_path):
    ingot("split", FIXTURES / "split", "--join", "-o", tmp_path / "joined.gguf")
    assert (tmp_path / "joined.gguf").read_bytes() == MODEL.read_bytes()


def test_saved_states_of_a_retired_format_are_removed(tmp_path):
    states = tmp_path / "states"
    shutil.copytree(FIXTURES / "prefixes", states)
    states.chmod(0o700)
    (states / "notes.state").write_text("not a file of ingot's")
    before = {path.name for path in states.iterdir()}
    ingot("run", MODEL, "--raw", "-p", "a", "-n", 1, "-t", 1, "--cache-dir", tmp_path)
    assert before - {path.name for path in states.iterdir()} == {"page.state", "snapshot.state"}


def test_the_conversion_cache(tmp_path):
    env = {
        "INGOT_CACHE": shutil.copytree(FIXTURES / "cache", tmp_path / "cache"),
        "HF_HUB_CACHE": tmp_path / "hub",
    }
    assert "tiny:q8_0" in ingot("cache", "list", env=env).stdout
    ingot("cache", "verify", "tiny:q8_0", env=env)
    (entry,) = (tmp_path / "cache").glob("models/*/*-q8_0.gguf")
    assert_agrees_with_the_teacher(entry)
