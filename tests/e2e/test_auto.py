"""ingot auto on a tiny model: the winner, the report, and resuming."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import gguf
import pytest
from convert_support import bf16_folder, convert, edit_json, hand_made_adapter, metadata, stored_tensors
from measure_support import CONTRACT, Teacher, measure, prose, write_json, write_prose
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
    slowest, fastest = verdict["winner"]["tokens_per_second_range"]
    assert slowest < verdict["winner"]["tokens_per_second"] < fastest
    assert f"({slowest:.1f} to {fastest:.1f})" in page.text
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


def test_quants_that_the_limits_rule_out_are_not_made(home, out):
    limit = kl_of(out, "q5_k_m") / 1.2
    tensors = gguf.GGUFReader(out / "q8_0.gguf").tensors
    memory = sum(int(t.n_bytes) for t in tensors if t.name != "token_embd.weight") - 1
    for path in out.glob("q*"):
        path.unlink()
    verdict, _ = auto(home, out, "--max-kl", limit, "--max-memory", memory, "--calibrated", 0, status=1)
    assert sorted(stamps(out, "q*.gguf")) == ["q5_k_m.gguf", "q6_k.gguf"]
    assert [note.split()[0] for note in verdict["notes"]] == ["q8_0", "q4_k_m", "q4_0"]
    assert "memory limit" in verdict["notes"][0] and "a larger quant" in verdict["notes"][1]


def test_an_older_run_goes_on_with_its_own_number_of_tokens(home, out):
    edit_json(out / "inputs.json", corpus_only=None)
    words = "auto", home / "m<b>", "--contract", home / "contract.json", "--tokens", 256, "-o", out
    assert "resuming" in measure(*words, "--calibrated", 0, cache=home).stderr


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
    auto(
        home, tmp_path / "out", "--calibration-tokens", 4096, "--corpus-only", "--max-memory", 1000, status=1
    )
    vocabulary = gguf.GGUFReader(tmp_path / "out" / "q2_k.gguf").fields["tokenizer.ggml.tokens"].contents()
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


def test_a_file_that_is_not_read_does_not_end_a_run(home, out, tmp_path):
    source = shutil.copytree(home / "m<b>", tmp_path / "m<b>")
    words = "auto", source, *arguments(home, out)[2:], "--calibrated", 0
    for name in "vocab.json", "trainer_state.json":
        (source / name).write_text("{}")
    (out / "q6_k.gguf").unlink()
    before = stamps(out, "q8_0*")
    verdict = json.loads(measure(*words, cache=home).stdout)
    assert stamps(out, "q8_0*") == before
    assert {r["code"] for c in verdict["candidates"] for r in c["reasons"]} <= {"quality_gate"}
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "source differs" in measure(*words, cache=home, status=1).stderr


def test_an_older_runs_calibrated_file_loses_its_hashes(home, out):
    options = "--max-kl", kl_of(out, "q4_k_m"), "--calibrated", 1
    auto(home, out, *options)
    [candidate] = out.glob("calibrated*.gguf")
    ingot("patch", candidate, "--set=ingot.calibration.short_spans=u32[]:[1,2]")
    edit_json(out / "inputs.json", files=None)
    auto(home, out, *options)
    assert not any("spans" in key for path in out.glob("*.gguf") for key in metadata(path))
    assert (out / "inputs.json").stat().st_mode & 0o777 == 0o600


def test_an_adapter_is_merged_for_teacher_imatrix_and_auto(home, tmp_path):
    source, text = home / "m<b>", write_prose(tmp_path / "text.txt", 100)
    lora = hand_made_adapter(tmp_path / "lora", "model.layers.0.self_attn.v_proj", 128, 256)
    merged = convert(source, tmp_path / "merged.gguf", "f32", "--lora", lora)
    found = []
    for model in [source, "--lora", lora], [merged], [source]:
        measure("teacher", *model, "-f", text, "--force", "-o", tmp_path / "t", cache=home)
        measure("imatrix", *model, "-f", text, "-c", 64, "-o", tmp_path / "i.gguf", cache=home)
        found.append((Teacher.read(tmp_path / "t").logits.tobytes(), stored_tensors(tmp_path / "i.gguf")))
    assert found[0] == found[1] and all(a != b for a, b in zip(*found[1:], strict=True))

    verdict, _ = auto(home, tmp_path / "out", "--lora", lora, "--calibrated", 0)
    expected = convert(merged, tmp_path / "q.gguf", verdict["winner"]["artifact"].removesuffix(".gguf"))
    assert stored_tensors(tmp_path / "out" / "winner.gguf") == stored_tensors(expected)
    assert "source differs" in auto(home, tmp_path / "out", status=1)[1]


def test_a_shared_system_prompt_counts_for_no_candidate(home, tmp_path):
    turns = [("system", prose(25)), ("user", "Go on.")]
    chats = [[*turns, ("assistant", prose(8, seed))] for seed in range(1, 30)]
    corpus = write_json(tmp_path / "c.json", [[{"role": r, "content": c} for r, c in chat] for chat in chats])
    auto(home, tmp_path / "out", "--corpus", corpus, "--calibrated", 1, "--calibration-tokens", 1024)
    passages = Teacher.read(tmp_path / "out" / "teacher").passages
    assert all(prompt > 100 and len(tokens) - prompt < 50 for tokens, prompt in passages)
    [calibrated] = (tmp_path / "out").glob("calibrated*.receipt.json")
    assert read(calibrated)["leakage"] == {"calibration": "recorded", "leaked_tokens": 0}


def test_no_output_replaces_an_input(home, out, tmp_path):
    source, text = home / "m<b>", write_prose(tmp_path / "text.gguf")
    lora = hand_made_adapter(tmp_path / "lora", "model.layers.0.self_attn.v_proj", 128, 256)
    (tmp_path / "link").symlink_to(text)
    convert(source, tmp_path / "parts.gguf", "bf16", "--split-max-tensors", 8)
    first, second = sorted(tmp_path.glob("parts-*"))
    inputs = [text, second, source / "config.json", lora / "adapter_config.json", out / "contract.json"]
    before = [path.read_bytes() for path in inputs]
    commands = [
        ("auto", source, "--corpus", tmp_path / "link", "-o", text),
        ("auto", first, "-o", second),
        ("auto", source, "--contract", out / "contract.json", "-o", out),
        ("imatrix", first, "-f", text, "-o", second),
    ]
    for command in ["teacher", "--force"], ["imatrix"]:
        outputs = tmp_path / "link", source / "config.json", lora / "adapter_config.json"
        commands += [(*command, source, "--lora", lora, "-f", text, "-o", path) for path in outputs]
    for command in commands:
        assert "is one of the inputs" in measure(*command, cache=home, status=2).stderr, command
    assert [path.read_bytes() for path in inputs] == before
