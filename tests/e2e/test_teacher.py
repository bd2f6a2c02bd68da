"""ingot teacher and ingot eval, against PyTorch and against damage."""

import hashlib
import json
import os
import subprocess
import time
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
from convert_support import bf16_folder, convert, f32_folder, save_weights
from measure_support import CONTINUATION, HEADER, Teacher, measure, write_prose
from serving import wait_until
from support import INGOT, llama_cpp
from tokenizers import Tokenizer


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("teacher")
    bf16_folder(home / "model")
    write_prose(home / "text.txt")
    convert(home / "model", home / "q4_0.gguf", "q4_0")
    measure("teacher", home / "model", *from_text(home), "-o", home / "t", cache=home)
    return home


def from_text(home):
    return "--corpus", home / "text.txt", "--tokens", 400, "--length", 100


@pytest.fixture
def run(home):
    return partial(measure, cache=home)


def quality(run, model, teacher, *options):
    return json.loads(run("eval", model, "--teacher", teacher, "--json", *options).stdout)


def torch_targets(model, passages):
    import torch

    logits, hidden = [], []
    with torch.no_grad():
        for tokens, prompt in passages:
            out = model(torch.tensor([tokens]), output_hidden_states=True)
            logits.append(out.logits[0, prompt - 1 : -1].numpy())
            hidden.append(out.hidden_states[-1][0, prompt - 1 : -1].numpy())
        texts = torch.tensor([tokens[:prompt] for tokens, prompt in passages])  # all of one length
        for _ in range(CONTINUATION):
            texts = torch.cat([texts, model(texts).logits[:, -1:].argmax(-1)], 1)
    return np.concatenate(logits), np.concatenate(hidden), texts[:, -CONTINUATION:].numpy()


def expected_quality(exact, rounded, passages):
    p, q = tiny.log_softmax(exact[0]), tiny.log_softmax(rounded[0])
    kl = (np.exp(p) * (p - q)).sum(-1)
    at = np.arange(len(kl)), np.concatenate([tokens[prompt:] for tokens, prompt in passages])
    norms = np.linalg.norm(exact[1], axis=-1) * np.linalg.norm(rounded[1], axis=-1)
    cosines = (exact[1] * rounded[1]).sum(-1) / norms
    common = np.cumprod(exact[2] == rounded[2], axis=-1)
    return {
        "points": len(kl),
        "kl_mean": kl.mean(),
        "kl_standard_error": kl.std(ddof=1) / np.sqrt(len(kl)),
        "kl_p95": np.percentile(kl, 95),
        "kl_max": kl.max(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).mean(),
        "perplexity": np.exp(-q[at].mean()),
        "teacher_perplexity": np.exp(-p[at].mean()),
        "perplexity_ratio": np.exp((p[at] - q[at]).mean()),
        "hidden_cosine": cosines.mean(),
        "hidden_cosine_min": cosines.min(),
        "prompts": len(passages),
        "greedy_exact_match": common[:, -1].mean(),
        "greedy_prefix_ratio": common.mean(),
    }


def test_the_teacher_and_every_metric_agree_with_pytorch(run, home, tmp_path):
    import torch

    model = tiny.save_model(tiny.VARIANTS["llama"], tmp_path / "source")
    run("teacher", tmp_path / "source", *from_text(home), "-o", tmp_path / "t")
    stored = Teacher.read(tmp_path / "t")
    exact = torch_targets(model, stored.passages)
    np.testing.assert_allclose(stored.logits, exact[0], atol=2e-4)
    np.testing.assert_allclose(stored.hidden, exact[1], atol=2e-4)
    assert (stored.continuations == exact[2]).all()

    # PyTorch gets the weights as the gguf package rounds them, which are the bytes that convert writes.
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.ndim == 2):
            blocks = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q4_0)
            weight.copy_(torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0)))
    expected = expected_quality(exact, torch_targets(model, stored.passages), stored.passages)
    small = convert(tmp_path / "source", tmp_path / "q4_0.gguf", "q4_0", "--pure")
    ours = quality(run, small, tmp_path / "t")["quality"]
    for key in "kl_mean", "perplexity", "teacher_perplexity":
        assert ours[key] == pytest.approx(expected[key], rel=0.01), key

    # Stored as f32, the same weights meet no rounding of activations, so every figure must be the same.
    wide = convert(small, tmp_path / "wide.gguf", "f32", "--allow-requantize")
    assert quality(run, wide, tmp_path / "t", "--kv-type", "f32")["quality"] == pytest.approx(expected, 1e-3)


def test_the_source_is_at_no_distance_from_its_teacher(run, home):
    ours = quality(run, home / "model", home / "t", "-q", "bf16", "--kv-type", "f32", "--device", "cpu")
    assert ours["quality"]["kl_max"] == 0
    for key in "top1_agreement", "perplexity_ratio", "greedy_exact_match", "greedy_prefix_ratio":
        assert ours["quality"][key] == 1
    assert ours["leakage"] == {"calibration": "none", "leaked_tokens": 0}


def test_the_plan_holds_the_corpus_as_its_tokenizer_reads_it(run, home, tmp_path):
    chat = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "Good day"}]
    lines = [{"text": "The first of two documents."}, {"messages": chat}]
    (tmp_path / "c.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    run("teacher", home / "model", "--corpus", tmp_path / "c.jsonl", "-o", tmp_path / "t")
    rendered = subprocess.check_output(
        [INGOT, "template", home / "q4_0.gguf"],
        input=json.dumps({"messages": chat, "add_generation_prompt": False}),
        text=True,
    )
    tokenizer = Tokenizer.from_file(str(home / "model" / "tokenizer.json"))
    expected = [tokenizer.encode(text).ids for text in (lines[0]["text"], rendered)]
    assert [tokens for tokens, _ in Teacher.read(tmp_path / "t").passages] == expected


def test_a_source_that_does_not_fit_gives_the_same_file(run, home, tmp_path):
    options = "--tokens", 1500, "--length", 70  # written by the model, in more passages than run at once
    run("teacher", home / "model", *options, "-o", tmp_path / "whole")
    result = run("teacher", home / "model", *options, "--max-memory", "1", "-o", tmp_path / "staged")
    assert "in 2 stages" in result.stderr
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "staged").read_bytes()
    passages = Teacher.read(tmp_path / "whole").passages
    assert len({tuple(tokens) for tokens, _ in passages}) == len(passages) == 21


def peak_memory(home, tmp_path, tokens):
    command = [
        INGOT,
        "teacher",
        tmp_path / "wide",
        "--corpus",
        tmp_path / "long.txt",
        "--tokens",
        str(tokens),
    ]
    env = os.environ | {"INGOT_CACHE": str(home)}
    peak = 0
    with subprocess.Popen(
        [*command, "--length", "64", "--force", "-t", "1", "-o", tmp_path / "t"], env=env
    ) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().split()
            peak = int(status[status.index("VmHWM:") + 1]) * 1024 if "VmHWM:" in status else peak
            time.sleep(0.005)
    assert process.returncode == 0
    return peak, (tmp_path / "t").stat().st_size


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
def test_memory_does_not_grow_with_the_rows(home, tmp_path):
    bf16_folder(tmp_path / "wide", vocab_size=4096, num_hidden_layers=1)
    write_prose(tmp_path / "long.txt", 3000)
    (few, few_bytes), (many, many_bytes) = (peak_memory(home, tmp_path, tokens) for tokens in (1100, 4400))
    assert many_bytes - few_bytes > 40e6
    assert many - few < 5e6


def test_a_changed_byte_is_refused_wherever_it_is(run, home, tmp_path):
    good = (home / "t").read_bytes()
    ends = [len(good) // 2, len(good) - 40, len(good) - 1]
    for place in [*range(0, HEADER.size + 32, 24), *ends]:
        (tmp_path / "t").write_bytes(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
        result = run("eval", home / "q4_0.gguf", "--teacher", tmp_path / "t", status=1)
        assert "ingot teacher" in result.stderr and not result.stdout, place
    for damaged in good[:-1], good + b"\0", b"":
        (tmp_path / "t").write_bytes(damaged)
        run("eval", home / "q4_0.gguf", "--teacher", tmp_path / "t", status=1)


def test_a_changed_plan_is_refused_even_with_a_new_checksum(run, home, tmp_path):
    data = bytearray((home / "t").read_bytes()[:-32])
    data[HEADER.size + 12] ^= 1
    (tmp_path / "t").write_bytes(data + hashlib.sha256(data).digest())
    assert "does not match" in run("eval", home / "q4_0.gguf", "--teacher", tmp_path / "t", status=1).stderr


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
@pytest.mark.parametrize("existing", [False, True])
def test_kill_9_publishes_nothing(home, tmp_path, existing):
    out = tmp_path / "out"
    out.mkdir()
    if existing:
        (out / "t").write_text("earlier")
    text = write_prose(tmp_path / "long.txt", 20000)
    command = [INGOT, "teacher", home / "model", "--corpus", text, "--tokens", "60000", "-t", "1", "--force"]

    def has_written_rows():
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            try:
                if os.readlink(link).startswith(str(out)):
                    with link.open("rb") as file:
                        return any(os.pread(file.fileno(), 64, 500_000))
            except FileNotFoundError:
                pass
        return False

    with subprocess.Popen(
        [*command, "-o", out / "t"], env=os.environ | {"INGOT_CACHE": str(home)}
    ) as process:
        try:
            wait_until(has_written_rows, "the first rows")
        finally:
            process.kill()
    assert process.returncode == -9
    assert {path.name: path.read_text() for path in out.iterdir()} == ({"t": "earlier"} if existing else {})


def test_an_existing_file_is_replaced_only_with_force(run, home, tmp_path):
    (tmp_path / "t").write_text("mine")
    command = "teacher", home / "model", *from_text(home), "-o", tmp_path / "t"
    assert "--force" in run(*command, status=1).stderr
    assert (tmp_path / "t").read_text() == "mine"
    summary = json.loads(run(*command, "--force", "--json").stdout)
    assert (tmp_path / "t").read_bytes() == (home / "t").read_bytes()
    assert summary["teacher"] == (home / "t").read_bytes()[-32:].hex()
    assert (tmp_path / "t").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("limit", ["--max-size", "--max-rows", "--max-vocabulary"])
def test_limits_are_checked_before_anything_is_written(run, home, tmp_path, limit):
    result = run("teacher", home / "model", *from_text(home), limit, 100, "-o", tmp_path / "t", status=1)
    assert limit in result.stderr and not list(tmp_path.iterdir())


def test_a_quantized_source_is_no_teacher(run, home, tmp_path):
    assert "is quantized" in run("teacher", home / "q4_0.gguf", "-o", tmp_path / "t", status=1).stderr


def test_another_model_is_refused(run, home, tmp_path):
    bf16_folder(tmp_path / "other", vocab_size=384)
    assert "384 tokens" in run("eval", tmp_path / "other", "--teacher", home / "t", status=1).stderr
    bf16_folder(tmp_path / "respelt")
    words = json.loads((tmp_path / "respelt" / "tokenizer.json").read_text())
    ids = words["model"]["vocab"]
    ids["e"], ids["t"] = ids["t"], ids["e"]
    (tmp_path / "respelt" / "tokenizer.json").write_text(json.dumps(words))
    assert "tokens are not" in run("eval", tmp_path / "respelt", "--teacher", home / "t", status=1).stderr


def test_a_model_that_overflows_is_refused(run, home, tmp_path):
    weights = f32_folder(tmp_path / "m")
    weights["model.norm.weight"][:] = 3e38
    save_weights(tmp_path / "m", weights)
    assert "NaN" in run("teacher", tmp_path / "m", *from_text(home), "-o", tmp_path / "t", status=1).stderr
    assert "NaN" in run("eval", tmp_path / "m", "-q", "f32", "--teacher", home / "t", status=1).stderr


def test_a_file_that_llama_cpp_made_is_judged_the_same(run, home, tmp_path):
    llama_cpp(
        "llama-quantize", convert(home / "model", tmp_path / "f32.gguf", "f32"), tmp_path / "q", "q4_0", 1
    )
    theirs = quality(run, tmp_path / "q", home / "t")
    assert theirs["quality"] == quality(run, home / "q4_0.gguf", home / "t")["quality"]
    assert theirs["quality"]["kl_mean"] > 0


def test_leakage_is_counted(run, home, tmp_path):
    model, teacher = home / "q4_0.gguf", home / "t"
    same = quality(run, model, teacher, "--calibration", home / "text.txt")
    assert same["leakage"]["calibration"] == "given"
    points = len(Teacher.read(teacher).logits)
    assert same["leakage"]["leaked_tokens"] == points
    assert same["quality"] == {"points": 0, "calibrated_points": points}
    other = quality(run, model, teacher, "--calibration", write_prose(tmp_path / "other.txt", seed=1))
    assert other["leakage"]["leaked_tokens"] == 0


def test_an_importance_matrix_passes_its_text_on(run, home, tmp_path):
    run("imatrix", home / "q4_0.gguf", "-f", home / "text.txt", "-c", 128, "-o", tmp_path / "i.gguf")
    model = convert(home / "model", tmp_path / "m.gguf", "q4_0", "--imatrix", tmp_path / "i.gguf")
    leakage = quality(run, model, home / "t")["leakage"]
    assert leakage["calibration"] == "recorded" and leakage["leaked_tokens"] > 100
