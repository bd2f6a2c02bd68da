"""The measuring commands on every family, and on models that take images or give embeddings."""

import json
from functools import partial

import gguf
import numpy as np
import pytest
import test_embeddings
import tiny
import tiny_vision
from convert_support import convert, metadata, stored_tensors
from measure_support import QUICK, Teacher, measure, write_json
from support import ROOT, ingot

CHAT = ROOT / "bench" / "chat.txt"
FAMILIES = [
    "llama", "gpt2", "qwen2-window", "qwen3", "mixtral", "qwen3-vl-moe", "qwen3.5-tower", "qwen3.5-moe",
    "gemma3", "gemma4-small", "gemma4-moe", "phi3-longrope", "gpt-oss", "deepseek-v2", "qwen3-next",
    "granite-moe", "smollm3", "ministral3", "muse-glimmer", "qwen4-exp", "deepseek-v4",
]  # fmt: skip
# An indexer's budget bounds calibration's sequences. These must be long enough that only one is held out.
VARIANTS = tiny.VARIANTS | {
    "deepseek-v4": tiny.Variant("deepseek_v4", {"index_topk": 128}, base=tiny.COMPRESSED)
}


@pytest.fixture
def run(tmp_path):
    return partial(measure, cache=tmp_path / "cache", cwd=tmp_path)


def report(run, *args):
    return json.loads(run(*args, "--json").stdout)


def check_teacher(run, model, tmp_path):
    """Passages outgrow the rings of window layers, and each batch holds parts of two."""
    text = "--corpus", CHAT, "--tokens", 750, "--length", 220
    run("teacher", "f32.gguf", *text, "-o", "t")
    stored = Teacher.read(tmp_path / "t")
    exact = [tiny.transformers_logits(model, tokens)[prompt - 1 : -1] for tokens, prompt in stored.passages]
    assert len(exact) == 3
    np.testing.assert_allclose(stored.logits, np.concatenate(exact), atol=1e-3)
    run("teacher", "f32.gguf", *text, "-o", "staged", "--max-memory", 1)
    assert (tmp_path / "staged").read_bytes() == (tmp_path / "t").read_bytes()


def check_contract(run, tmp_path):
    regimes = {"many_users": QUICK | {"output_tokens": 32, "users": 3, "runs": 2, "warmups": 0}}
    gates = {"max_kl_max": 1e-9, "min_greedy_exact_match": 1}
    write_json(tmp_path / "c.json", {"primary": "many_users", "regimes": regimes, "quality": gates})
    run("eval", "f32.gguf", "--teacher", "t", "--contract", "c.json", "--kv-type", "f32", "-b", 50)
    ingot("select", "--contract", "c.json", "f32.receipt.json", cwd=tmp_path)


def check_imatrix(run, tmp_path):
    run("imatrix", "f32.gguf", "-f", CHAT, "-c", 128, "--chunks", 2, "-o", "i.gguf")
    assert "has nothing for" not in run("convert", "f32.gguf", "--imatrix", "i.gguf", "-o", "i4.gguf").stderr


def check_calibration(run, model, tmp_path):
    plain = convert(tmp_path / "f32.gguf", tmp_path / "plain.gguf", "q5_0")
    words = "--size", plain.stat().st_size, "--corpus", CHAT, "--calibration-tokens", 1024, "-o", "out.gguf"
    [made] = report(run, "convert", "model", *words)["outputs"]
    tokens = json.loads(ingot("tokenize", plain, input=CHAT.read_text()).stdout)
    length = min(getattr(model.config, "indexer_budget", 128), 128)  # so that an indexer leaves nothing out
    own = 1024 // length - 512 // length  # the varied text takes half of the sequences
    held_out = tokens[len(tokens) // own * (own - 1) :][:length]
    if metadata(plain).get("tokenizer.ggml.add_bos_token"):
        held_out[0] = tokens[0]
    exact = tiny.transformers_logits(model, held_out)
    kl, plain_kl = (
        tiny.mean_kl(exact, tiny.our_logits(path, held_out, tmp_path))
        for path in (tmp_path / "out.gguf", plain)
    )
    assert made["calibration"]["kl"] == pytest.approx(kl, rel=0.02)
    assert kl < plain_kl


@pytest.mark.parametrize("name", FAMILIES)
def test_every_command_measures_the_family(name, run, tmp_path):
    model = tiny.save_model(VARIANTS[name], tmp_path / "model")
    convert(tmp_path / "model", tmp_path / "f32.gguf", "f32")
    check_teacher(run, model, tmp_path)
    check_contract(run, tmp_path)
    check_imatrix(run, tmp_path)
    check_calibration(run, model, tmp_path)
    timed = report(run, "bench", "f32.gguf", "-p", 70, "-n", 2, "-d", 200, "--users", 3, "--no-ceilings")
    assert [result["tokens_per_second"] > 0 for result in timed["results"]] == [True, True]


# The bytes that the 101st token of a sequence reads and writes, with an f16 cache.
STATE_BYTES = {
    "qwen3.5-moe": 101 * 2 * 2 * 64 * 2 + 3 * 2 * 4 * (6 * 32 * 32 + 3 * (2 + 2 + 6) * 32),
    "gemma3": (5 * 20 + 101) * 2 * 2 * 32 * 2,
}


@pytest.mark.parametrize("name", STATE_BYTES)
def test_bench_counts_the_bytes_that_a_token_needs(name, run, tmp_path):
    tiny.save_model(tiny.VARIANTS[name], tmp_path / "model")
    tensors = gguf.GGUFReader(convert(tmp_path / "model", tmp_path / "m.gguf", "q8_0")).tensors
    sizes = {
        t.name: t.n_bytes for t in tensors if len(t.shape) > 1 and t.shape[1] > 1 and "conv" not in t.name
    }
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    routed = sum(size for name, size in sizes.items() if "_exps" in name)
    dense = sum(sizes.values()) - routed
    words = "-p", 0, "-n", 1, "-d", 100, "--users", "1,2", "--no-ceilings"
    one, two = (result["bytes_per_token"] for result in report(run, "bench", "m.gguf", *words)["results"])
    assert one == pytest.approx(dense + routed * 3 / 12 + STATE_BYTES[name])
    assert two == pytest.approx((dense + routed * (1 - (9 / 12) ** 2)) / 2 + STATE_BYTES[name])


@pytest.mark.parametrize("memory", [[], ["--weight-memory", 1]], ids=["packed", "mapped"])
def test_bench_gives_each_workload_a_share_of_a_ceiling(run, tmp_path, memory):
    tiny.save_model(tiny.VARIANTS["llama"], tmp_path / "model")
    convert(tmp_path / "model", tmp_path / "m.gguf", "q8_0")
    timed = report(run, "bench", "m.gguf", "-p", 0, "-n", 2, "-r", 1, "-t", 1, *memory)
    [result], top = timed["results"], timed["ceilings"]
    shares = {
        "bandwidth": result["tokens_per_second"] * result["bytes_per_token"] / top["bytes_per_second"],
        "int8": result["tokens_per_second"] * result["operations_per_token"] / top["operations_per_second"],
    }
    assert result["share"] == pytest.approx(shares[result["ceiling"]]) == max(shares.values())
    assert 0 < result["share"] <= 1


def test_auto_times_images_and_gives_the_winner_its_tower(run, tmp_path):
    tiny_vision.Reference("qwen3_5", tmp_path / "model")
    regime = QUICK | {"image_width": 160, "image_height": 96, "runs": 2, "warmups": 0}
    contract = {"primary": "multimodal_prefill", "regimes": {"multimodal_prefill": regime}}
    write_json(tmp_path / "c.json", contract | {"quality": {"max_kl_mean": 0.002}})
    words = "--contract", "c.json", "--tokens", 128, "--calibration-tokens", 256, "--calibrated", 1
    verdict = report(run, "auto", "model", *words, "-o", "w.gguf")
    assert all("left out: a larger quant already has" in note for note in verdict["notes"])
    assert len(list(tmp_path.glob("w.auto/calibrated*.gguf"))) == 1

    given = "w.gguf", "--teacher", "w.auto/teacher", "--contract", "c.json"
    receipt = report(run, "eval", *given)
    [timed] = receipt["benchmarks"]
    assert receipt["mmproj"]["path"] == verdict["mmproj"]
    assert timed["tokens"] == 16 + 5 * 3 + 2 and timed["checks_passed"] == timed["checks"]

    def codes(contract):
        path = write_json(tmp_path / "other.json", contract)
        said = ingot("select", "--contract", path, tmp_path / "w.receipt.json", "--json", status=1).stdout
        return [reason["code"] for reason in json.loads(said)["nearest_miss"]["reasons"]]

    assert codes(contract | {"regimes": {"multimodal_prefill": regime | {"image_width": 64}}}) == [
        "wrong_workload"
    ]
    (tmp_path / verdict["mmproj"]).rename(tmp_path / "tower")
    assert codes(contract) == ["artifact_changed"]
    assert "--mmproj" in run("eval", *given, status=2).stderr
    run("eval", *given, "--mmproj", "tower")


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_an_embedding_model_is_timed_and_has_an_imatrix_but_no_predictions(name, run, tmp_path):
    test_embeddings.save_model(test_embeddings.VARIANTS[name], tmp_path / "model")
    plain = convert(tmp_path / "model", tmp_path / "m.gguf", "q4_0")
    [timed] = report(run, "bench", "m.gguf", "-p", 100, "--no-ceilings")["results"]
    assert timed["workload"] == "prefill" and timed["tokens_per_second"] > 0
    run("imatrix", "m.gguf", "-f", CHAT, "--chunks", 2, "-o", "i.gguf")
    weighted = convert(tmp_path / "model", tmp_path / "w.gguf", "q4_0", "--imatrix", tmp_path / "i.gguf")
    assert stored_tensors(weighted) != stored_tensors(plain)
    for words in ["teacher"], ["auto"], ["convert", "--bpw", 5], ["convert", "--calibrate", "--corpus", CHAT]:
        assert "no predictions of text" in run(*words, "model", "-o", "out", status=2).stderr
