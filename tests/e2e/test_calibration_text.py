"""Calibration text stays private, and neither it nor repeated text counts in a measurement."""

import json
import random
import re
import shutil
from functools import partial

import numpy as np
import pytest
import tiny
from convert_support import bf16_folder, metadata, stored_tensors
from measure_support import CONTRACT, Teacher, first_tokens, measure, prose, write_json, write_prose
from support import FIXTURES, ROOT, ingot

OLD_MODEL, OLD_IMATRIX = FIXTURES / "tiny-q8_0.gguf", FIXTURES / "imatrix.gguf"
SYSTEM = prose(30, 99)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("text")
    measure(
        "convert",
        bf16_folder(home / "source", num_hidden_layers=1),
        "-q",
        "bf16",
        "-o",
        home / "m.gguf",
        cache=home,
    )
    return home


@pytest.fixture
def run(tmp_path):
    return partial(measure, cache=tmp_path / "cache", cwd=tmp_path)


def evaluate(run, model, teacher="t", *options):
    return json.loads(run("eval", model, "--teacher", teacher, "--json", *options).stdout)


def calibrate(run, home, corpus, out, *options, varied=False):
    words = "convert", home / "m.gguf", "-q", "q4_0", "--pure", "--calibrate", "--corpus", corpus, "-o", out
    options += () if varied else ("--corpus-only",)
    return json.loads(run(*words, "--json", *options).stdout)["outputs"][0]["calibration"]


def write_chats(path, seeds):
    turns = [[("system", SYSTEM), ("user", "Go on."), ("assistant", prose(12, seed))] for seed in seeds]
    chats = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    path.write_text("".join(json.dumps(each) + "\n" for each in chats))
    return path


def test_only_the_ids_of_records_depend_on_the_text(run, home, tmp_path):
    found = []
    for name, pin in ("alice.txt", 4821), ("bob.txt", 7305):
        (tmp_path / name).write_text(f"The PIN is {pin}. {prose(150)}")
        calibrate(run, home, name, "calibrated.gguf", "--calibration-tokens", 512)
        run("imatrix", home / "m.gguf", "--corpus", name, "-c", 128, "-o", "i.gguf")
        run("convert", home / "m.gguf", "-q", "q4_0", "--imatrix", "i.gguf", "-o", "weighted.gguf")
        found.append([metadata(tmp_path / f"{file}.gguf") for file in ("calibrated", "i", "weighted")])
    differing = [{key for key in a if a[key] != b[key]} for a, b in zip(*found, strict=True)]
    assert differing == [{"ingot.text_records"}] * 2 + [{"ingot.text_records", "ingot.imatrix.sha256"}]

    records = list((tmp_path / "cache" / "calibration").iterdir())
    assert len(records) == 4 and all(path.stat().st_mode & 0o777 == 0o600 for path in records)
    assert records[0].parent.stat().st_mode & 0o777 == 0o700


def test_an_id_is_no_hash_of_text_that_left_the_weights_alone(run, home, tmp_path):
    for pin in 4821, 7305:
        (tmp_path / "c.txt").write_text(f"{prose(150)[:-60]} {pin} {prose(150)[-60:]}")  # held out
        calibrate(run, home, "c.txt", f"{pin}.gguf")
    assert (tmp_path / "4821.gguf").read_bytes() == (tmp_path / "7305.gguf").read_bytes()


def test_eval_finds_the_record_of_a_file_that_was_moved_or_requantized(run, home, tmp_path):
    run("teacher", home / "m.gguf", "--corpus", write_prose(tmp_path / "c.txt", 150), "-o", "t")
    calibrate(run, home, "c.txt", "a.gguf")
    (tmp_path / "a.gguf").rename(home / "moved.gguf")
    run("convert", home / "moved.gguf", "-q", "q8_0", "--allow-requantize", "-o", "again.gguf")
    leakage = evaluate(run, home / "moved.gguf")["leakage"]
    assert leakage["calibration"] == "recorded" and leakage["leaked_tokens"] > 300
    assert evaluate(run, "again.gguf")["leakage"] == leakage

    [record] = (tmp_path / "cache").rename(tmp_path / "elsewhere").glob("calibration/*")
    assert evaluate(run, "again.gguf")["leakage"] == {"calibration": "unknown", "leaked_tokens": 0}
    assert evaluate(run, "again.gguf", "t", "--calibration", record)["leakage"] == leakage | {
        "calibration": "given"
    }
    record.write_bytes(record.read_bytes()[:-8])
    assert (
        "not a whole record"
        in run("eval", "again.gguf", "--teacher", "t", "--calibration", record, status=1).stderr
    )


def is_clean(path):
    return not any(
        word in path.read_bytes() for word in (b"spans", b"calibration.txt", b"calibration.sha256")
    )


def test_nothing_made_from_an_older_file_keeps_its_hashes(run, tmp_path):
    assert not is_clean(OLD_MODEL) and not is_clean(OLD_IMATRIX)
    requantize = "convert", OLD_MODEL, "-q", "q4_0", "--allow-requantize"
    run(*requantize, "-o", "a.gguf")
    run(*requantize, "--imatrix", OLD_IMATRIX, "-o", "b.gguf")
    env = {"INGOT_CACHE": tmp_path / "cache"}
    ingot("patch", OLD_MODEL, "--set", "general.name=x", "-o", tmp_path / "c.gguf", env=env)
    for name in "a.gguf", "b.gguf", "c.gguf":
        assert is_clean(tmp_path / name)
        assert evaluate(run, name, FIXTURES / "tiny.teacher")["leakage"]["calibration"] == "recorded"


@pytest.mark.parametrize("old", [OLD_MODEL, OLD_IMATRIX])
def test_patch_alone_strips_an_older_file(tmp_path, old):
    path, env = shutil.copyfile(old, tmp_path / "old.gguf"), {"INGOT_CACHE": tmp_path / "cache"}
    ingot("patch", path, env=env)
    assert is_clean(path) and stored_tensors(path) == stored_tensors(old)
    assert "nothing to change" in ingot("patch", path, env=env, status=2).stderr


def test_an_older_file_is_not_split_into_stages(tmp_path):
    assert "ingot patch" in ingot("split", OLD_MODEL, "--stages", 2, "-o", tmp_path / "out", status=1).stderr
    assert not list(tmp_path.iterdir())


def old_hash(tokens):
    """Of 8 tokens, as version 0.1.0 computed it: FNV-1a, and the low half of SplitMix64's finalizer."""
    x = 0xCBF29CE484222325
    for byte in np.array(tokens, "<i4").tobytes():
        x = (x ^ byte) * 0x100000001B3 % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) % 2**32


def test_an_older_files_hashes_still_find_its_text_before_and_after_stripping(run, home, tmp_path):
    run("teacher", home / "m.gguf", "--corpus", write_prose(tmp_path / "c.txt", 40), "-o", "t")
    [(tokens, _)] = Teacher.read(tmp_path / "t").passages
    hashes = [old_hash(tokens[at : at + 8]) for at in range(43, 43 + 64, 8)]
    keys = f"--set=ingot.calibration.short_spans=u32[]:{hashes}", "--set=ingot.calibration.sha256=string:0"
    ingot("patch", home / "m.gguf", *keys, "-o", tmp_path / "old.gguf")
    expected = {"calibration": "recorded", "leaked_tokens": 64}
    assert "ingot patch" in run("eval", "old.gguf", "--teacher", "t").stderr
    assert evaluate(run, "old.gguf")["leakage"] == expected
    ingot("patch", tmp_path / "old.gguf", env={"INGOT_CACHE": tmp_path / "cache"})
    assert is_clean(tmp_path / "old.gguf") and evaluate(run, "old.gguf")["leakage"] == expected


def mean_kl(stored, model, tmp_path, counts):
    """Over the points for which counts(tokens, position) holds."""
    ours = [tiny.our_logits(model, tokens, tmp_path)[prompt - 1 : -1] for tokens, prompt in stored.passages]
    p, q = tiny.log_softmax(stored.logits), tiny.log_softmax(np.concatenate(ours))
    kept = [counts(tokens, at) for tokens, prompt in stored.passages for at in range(prompt, len(tokens))]
    return (np.exp(p) * (p - q)).sum(-1)[kept].mean(), sum(kept)


def test_a_shared_system_prompt_is_not_scored(run, home, tmp_path):
    made = calibrate(run, home, write_chats(tmp_path / "train.jsonl", range(20)), "c.gguf")
    assert 0 < made["held_out_tokens"] < 0.5 * metadata(tmp_path / "c.gguf")["ingot.calibration.tokens"] / 8
    run(
        "teacher", home / "m.gguf", "--corpus", write_chats(tmp_path / "test.jsonl", range(50, 54)), "-o", "t"
    )
    stored = Teacher.read(tmp_path / "t")
    vocabulary = metadata(home / "m.gguf")["tokenizer.ggml.tokens"]
    for seed, (tokens, prompt) in enumerate(stored.passages, 50):
        scored = "".join(vocabulary[token] for token in tokens[prompt:]).replace("Ġ", " ")
        assert scored.split("<|")[0] in prose(12, seed) and len(scored) > 0.75 * len(prose(12, seed))
    result = evaluate(run, "c.gguf")
    assert result["quality"]["prompts"] == 4
    assert result["leakage"]["leaked_tokens"] == 0 and result["quality"]["points"] > len(stored.logits) - 12


def test_a_prompt_that_the_corpus_repeats_is_not_scored_even_in_one_passage(run, home, tmp_path):
    corpus = write_chats(tmp_path / "c.jsonl", [*range(8), 0, 0])
    run("teacher", home / "m.gguf", "--corpus", corpus, "--tokens", 256, "-o", "t")
    passages = Teacher.read(tmp_path / "t").passages
    assert 1 < len(passages) <= 4 and all(prompt > 100 for _, prompt in passages)
    assert len({tuple(tokens) for tokens, _ in passages}) == len(passages)


@pytest.mark.parametrize("why", ["repeated", "calibrated"])
def test_the_kl_is_that_of_the_other_points(run, home, tmp_path, why):
    shared = "\nQZ 0123456789 WXYZ-ABCD\n"  # a token a character, and none of them in the prose
    texts = [
        f"{prose(15, seed)}{shared}{prose(15, seed + 5)}" for seed in range(2 if why == "repeated" else 1)
    ]
    run("teacher", home / "m.gguf", "--corpus", write_json(tmp_path / "c.json", texts), "-o", "t")
    run("convert", home / "m.gguf", "-q", "q4_0", "-o", "q.gguf")
    (tmp_path / "seen.txt").write_text(f"{shared}\n" if why == "calibrated" else "other")
    quality = evaluate(run, "q.gguf", "t", "--calibration", "seen.txt", "--kv-type", "f32")["quality"]
    newline = metadata(home / "m.gguf")["tokenizer.ggml.tokens"].index("Ċ")
    stored = Teacher.read(tmp_path / "t")
    kl, points = mean_kl(
        stored, tmp_path / "q.gguf", tmp_path, lambda t, at: not 0 <= at - t.index(newline) < len(shared)
    )
    assert (quality["points"], quality[f"{why}_points"]) == (points, len(shared) * len(texts))
    assert quality["kl_mean"] == pytest.approx(kl, rel=1e-3)


def test_with_no_point_left_there_is_no_kl_and_no_winner(run, home, tmp_path):
    run("teacher", home / "m.gguf", "--corpus", write_prose(tmp_path / "c.txt", 40), "-o", "t")
    contract = write_json(tmp_path / "contract.json", CONTRACT | {"max_leaked_tokens": 10000})
    said = run(
        "eval", home / "m.gguf", "--teacher", "t", "--calibration", "c.txt", "--contract", contract
    ).stdout
    assert "not measured" in said and "calibration_leak" in said
    assert "kl_mean" not in json.loads((tmp_path / "m.receipt.json").read_text())["quality"]
    assert (
        "calibration_leak"
        in ingot("select", "--contract", contract, tmp_path / "m.receipt.json", status=1).stderr
    )


def test_held_out_text_that_was_fitted_too_gives_no_kl(run, home, tmp_path):
    (tmp_path / "c.txt").write_text(prose(10) * 20)
    assert "kl" not in calibrate(run, home, "c.txt", "c.gguf")


def test_the_predicted_kl_comes_from_held_out_text_that_does_not_repeat(run, home, tmp_path):
    def plan(text):
        (tmp_path / "c.txt").write_text(text)
        words = "--bpw", 4.5, "--corpus", "c.txt", "--corpus-only", "--dry-run", "--json"
        said = run("convert", home / "m.gguf", *words)
        return json.loads(said.stdout)["outputs"][0]

    # These characters are a token each, so the last 128 are held out.
    fitted, other = ("".join(random.Random(seed).choices("QZ0123456789", k=896)) for seed in (1, 2))
    fresh, another, copied = (plan(fitted + end) for end in (other[:128], other[-128:], fitted[:128]))
    assert fresh["tensors"] == another["tensors"] == copied["tensors"]
    ratio = fresh["calibration"]["predicted_kl"] / another["calibration"]["predicted_kl"]
    assert ratio != 1 and 0.5 < ratio < 2
    assert "predicted_kl" not in copied["calibration"]


@pytest.fixture
def on_the_grid(run, home):
    """As after quantization-aware training, m.gguf is within a bf16 rounding of q4_0's grid."""
    run("convert", home / "m.gguf", "-q", "q4_0", "--pure", "-o", "plain.gguf")
    run("convert", "plain.gguf", "-q", "bf16", "--allow-requantize", "-o", "m.gguf")


def share_of_equal_bytes(ours, theirs):
    a, b = (np.frombuffer(b"".join(t[2] for t in each.values()), np.uint8) for each in (ours, theirs))
    return (a == b).mean()


def test_a_calibration_that_raises_the_kl_gives_way_to_an_importance_matrix(run, on_the_grid, tmp_path):
    text, _ = first_tokens(tmp_path / "m.gguf", prose(200), 512, tmp_path / "c.txt")
    made = calibrate(run, tmp_path, text, "c.gguf", "--calibration-tokens", 512)
    assert made["kl"] == made["plain_kl"] < made["rejected_kl"] and made["rejected_on"] == "corpus"
    run("imatrix", "m.gguf", "-f", text, "-c", 64, "--chunks", 7, "--kv-type", "f32", "-o", "i.gguf")
    for name, *options in ["weighted.gguf", "--imatrix", "i.gguf"], ["unweighted.gguf"]:
        run("convert", "m.gguf", "-q", "q4_0", "--pure", *options, "-o", name)
    ours, weighted, unweighted = (
        stored_tensors(tmp_path / f"{n}.gguf") for n in ("c", "weighted", "unweighted")
    )
    # Calibration adds the importance up in its own order, which can tip a block's rounding.
    like, unlike = (share_of_equal_bytes(ours, other) for other in (weighted, unweighted))
    assert like > 0.995 and 1 - like < 0.05 * (1 - unlike)


def test_the_fallback_keeps_the_codes_of_a_quantized_source(run, on_the_grid, tmp_path):
    words = "-q", "q4_0", "--pure", "--allow-requantize", "--calibrate", "--calibration-tokens", 256
    run("convert", "plain.gguf", *words, "--corpus", write_prose(tmp_path / "c.txt"), "-o", "c.gguf")
    assert stored_tensors(tmp_path / "c.gguf") == stored_tensors(tmp_path / "plain.gguf")


def test_a_clear_loss_on_one_of_the_other_kinds_is_enough(run, on_the_grid, tmp_path):
    (tmp_path / "c.txt").write_text(prose(8) * 20)  # so no held-out token of the corpus counts
    words = "-q", "q4_0", "--pure", "--calibrate", "--corpus", "c.txt", "-o", "c.gguf"
    said = run("convert", "m.gguf", *words)
    assert "raised the KL on prose text" in said.stderr
    assert "rounded plainly with an importance matrix, since calibration was worse on prose" in said.stdout


def held_out_code():
    source = (ROOT / "src" / "corpus" / "varied_text.c").read_text()
    first = source.split("held_out_code[] = {")[1].split('"}},')[0] + '"'
    return "".join(map(json.loads, re.findall(r'"(?:[^"\\]|\\.)*"', first)))


def test_varied_text_helps_unlike_text_and_each_kind_is_reported(run, tmp_path):
    model = tiny.save_model(tiny.VARIANTS["qwen2"], tmp_path / "m.gguf")
    (tmp_path / "c.txt").write_text("".join(random.Random(1).choices("0123456789", k=1024)))
    made = calibrate(run, tmp_path, "c.txt", "varied.gguf", "--calibration-tokens", 1024, varied=True)
    assert list(made["kinds"]) == ["prose", "code", "chat", "tools", "math", "languages"]
    assert all(kind["held_out_tokens"] > 64 for kind in made["kinds"].values())
    assert metadata(tmp_path / "varied.gguf")["ingot.calibration.tokens"] == 1024

    calibrate(run, tmp_path, "c.txt", "narrow.gguf")
    tokens = json.loads(ingot("tokenize", tmp_path / "varied.gguf", input=held_out_code()).stdout)[:128]
    exact = tiny.transformers_logits(model, tokens)
    varied, narrow = (
        tiny.mean_kl(exact, tiny.our_logits(tmp_path / name, tokens, tmp_path))
        for name in ("varied.gguf", "narrow.gguf")
    )
    assert made["kinds"]["code"]["kl"] == pytest.approx(varied, rel=0.02)
    assert varied < 0.8 * narrow
