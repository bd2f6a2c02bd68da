"""Contracts, receipts and ingot select: a real receipt, edited to show each rejection and tie-break."""

import hashlib
import json
import math
import re
import shutil

import pytest
from convert_support import bf16_folder, convert
from measure_support import QUICK, hashed, measure, write_json, write_prose
from support import ROOT, ingot

OTHER = "0" * 64
CASES = [{"prompt": "one two", "matches": "", "max_tokens": 4}]
CONTRACT = {
    "primary": "decode",
    "regimes": {
        "prefill": QUICK,
        "decode": QUICK,
        "many_users": QUICK | {"users": 3},
        "long_context": QUICK | {"prompt_tokens": 200, "warmups": 0, "runs": 2},
    },
    "suites": [{"name": "mine", "cases": CASES}],
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("select")
    convert(bf16_folder(home / "model", tie_word_embeddings=False), home / "m.gguf", "q8_0")
    text = write_prose(home / "text.txt", 40)
    measure("teacher", home / "model", "--corpus", text, "-o", home / "t", cache=home)
    assert "m.receipt.json: meets the contract" in evaluate(home, home, CONTRACT).stdout
    return home


def evaluate(home, folder, contract, *options, model=None, **run_options):
    given = "--teacher", home / "t", "--contract", write_json(folder / "contract.json", contract)
    return measure("eval", model or home / "m.gguf", *given, *options, cache=home, cwd=folder, **run_options)


@pytest.fixture
def receipt(home, tmp_path):
    shutil.copy(home / "m.gguf", tmp_path)
    return json.loads((home / "m.receipt.json").read_text())


def edited(value, changes):
    """A copy with changes by dotted path. None removes a member; a function maps it."""
    value = json.loads(json.dumps(value))  # unlike deepcopy, this parts members that share an object
    for path, new in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
        inner = value
        for key in parents:
            inner = inner[key] if isinstance(key, int) else inner.setdefault(key, {})
        if new is None:
            del inner[last]
        else:
            inner[last] = new(inner[last]) if callable(new) else new
    return value


def select(folder, contract, *receipts, status):
    paths = [write_json(folder / f"{i}.json", receipt) for i, receipt in enumerate(receipts)]
    result = ingot(
        "select", "--contract", write_json(folder / "c.json", contract), *paths, "--json", status=status
    )
    return json.loads(result.stdout or "null"), result.stderr


def codes(candidate):
    return [reason["code"] for reason in candidate["reasons"]]


def test_a_receipt_is_bound_to_what_was_measured(home, receipt):
    assert receipt == hashed(receipt)
    data = (home / "m.gguf").read_bytes()
    assert receipt["artifact"] == {
        "path": "m.gguf",
        "bytes": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
    }
    assert receipt["teacher"]["sha256"] == (home / "t").read_bytes()[-32:].hex()
    assert (
        receipt["source"]["sha256"]
        == hashlib.sha256("".join(receipt["recipe"]["inputs"]).encode()).hexdigest()
    )
    assert receipt["recipe"]["options"] == "-q q8_0" and receipt["hardware"]["threads"] == 1
    for part in "recipe", "hardware":
        assert receipt[part] == hashed(receipt[part])
    counts = [
        [b[key] for key in ("regime", "warmups", "runs", "tokens", "checks_passed")]
        for b in receipt["benchmarks"]
    ]
    assert counts == [
        ["prefill", 1, 3, 16, 9],
        ["decode", 1, 3, 8, 9],
        ["many_users", 1, 3, 24, 27],
        ["long_context", 0, 2, 8, 6],
    ]
    assert len({b["workload"]["sha256"] for b in receipt["benchmarks"]}) == 4
    for b in receipt["benchmarks"]:
        assert b["tokens_per_second"] > 0 and b["first_token_seconds"] > 0 and b["peak_memory"] > len(data)


# Each is a code, changes to the contract, and changes to the receipt. benchmarks.1 is decode.
REJECTIONS = [
    ("artifact_changed", {}, {"artifact.path": "gone.gguf"}),
    ("artifact_changed", {}, {"artifact.bytes": 1}),
    ("wrong_source", {"source": OTHER}, {}),
    ("wrong_teacher", {"teacher": OTHER}, {}),
    ("wrong_build", {"build": OTHER}, {}),
    ("wrong_hardware", {"hardware": OTHER}, {}),
    *[("quality_gate", {f"quality.max_{key}": 0.5}, {f"quality.{key}": 0.51})
      for key in ("kl_mean", "kl_p95", "kl_max", "perplexity_ratio")],
    *[("quality_gate", {f"quality.min_{key}": 0.5}, {f"quality.{key}": 0.49})
      for key in ("top1_agreement", "hidden_cosine", "greedy_exact_match", "greedy_prefix_ratio")],
    ("calibration_leak", {}, {"leakage.leaked_tokens": 32}),
    ("calibration_unknown", {"require_known_calibration": True}, {"leakage.calibration": "unknown"}),
    ("suite_failed", {}, {"suites.0.passed": 0}),
    ("suite_missing", {"suites.0.cases.0.prompt": "three"}, {}),
    ("duplicate_regime", {}, {"benchmarks": lambda entries: entries + entries[:1]}),
    ("invalid_measurement", {}, {"benchmarks.1.tokens_per_second": -1}),
    ("invalid_measurement", {}, {"benchmarks.1.first_token_seconds": None}),
    ("invalid_measurement", {}, {"benchmarks.1.peak_memory": 0}),
    ("invalid_measurement", {}, {"benchmarks.1.tokens": 0}),
    ("invalid_measurement", {}, {"benchmarks.1.checks_passed": 8}),
    ("invalid_measurement", {}, {"benchmarks.1.checks": 0, "benchmarks.1.checks_passed": 0}),
    ("invalid_measurement", {"regimes.prefill": None}, {"benchmarks.0.runs": 0}),
    ("invalid_measurement", {"regimes.prefill": None}, {"benchmarks.0.workload.sha256": "abc"}),
    ("invalid_measurement", {"regimes.prefill": None}, {"benchmarks.0.regime": "sprint"}),
    ("invalid_measurement", {}, {"quality.kl_mean": -0.1}),
    ("invalid_measurement", {}, {"build.sha256": "Z" * 64}),
    ("missing_regime", {}, {"benchmarks.0": None}),
    ("low_throughput", {"regimes.decode.min_tokens_per_second": 10}, {"benchmarks.1.tokens_per_second": 9.9}),
    ("wrong_workload", {"regimes.decode.prompt_tokens": 17}, {}),
    ("slow_first_token", {"regimes.decode.max_first_token_seconds": 1},
     {"benchmarks.1.first_token_seconds": 1.1}),
    ("too_much_memory", {"regimes.decode.max_memory": 1000}, {}),
    ("too_much_memory", {"max_memory": "100G"}, {"benchmarks.2.peak_memory": 10**11 + 1}),
    ("too_few_warmups", {"regimes.decode.warmups": 2}, {}),
    ("too_few_runs", {"regimes.decode.runs": 4}, {}),
    ("too_few_tokens", {"regimes.decode.min_tokens": 9}, {}),
]  # fmt: skip


@pytest.mark.parametrize("code, in_contract, in_receipt", REJECTIONS)
def test_each_rejection_alone(tmp_path, receipt, code, in_contract, in_receipt):
    verdict, errors = select(
        tmp_path, edited(CONTRACT, in_contract), hashed(edited(receipt, in_receipt)), status=1
    )
    assert verdict["winner"] is None and codes(verdict["nearest_miss"]) == [code]
    assert code in errors


def test_every_code_is_tested_and_documented():
    source = set(re.findall(r'\] = "(\w+)"', (ROOT / "src/eval/contract/judge.c").read_text()))
    assert source == {code for code, _, _ in REJECTIONS} | {"receipt_changed"}
    manual = (ROOT / "docs/measuring.md").read_text()
    assert [code for code in source if f"`{code}`" not in manual] == []


def test_an_edited_receipt_is_refused_but_not_a_reordered_one(tmp_path, receipt):
    select(tmp_path, CONTRACT, dict(reversed(receipt.items())), status=0)
    verdict, _ = select(
        tmp_path, CONTRACT, edited(receipt, {"benchmarks.1.tokens_per_second": 1e9}), status=1
    )
    assert codes(verdict["nearest_miss"]) == ["receipt_changed"]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, "fast"])
def test_a_figure_that_is_not_finite_is_invalid(tmp_path, receipt, value):
    bad = hashed(edited(receipt, {"benchmarks.1.tokens_per_second": value}))
    assert "invalid_measurement" in codes(select(tmp_path, CONTRACT, bad, status=1)[0]["nearest_miss"])


def test_a_receipt_whose_artifact_has_changed_is_refused(tmp_path, receipt):
    select(tmp_path, CONTRACT, receipt, status=0)
    data = bytearray((tmp_path / "m.gguf").read_bytes())
    data[-100] ^= 1
    (tmp_path / "m.gguf").write_bytes(data)
    assert codes(select(tmp_path, CONTRACT, receipt, status=1)[0]["nearest_miss"]) == ["artifact_changed"]


def test_a_text_model_is_not_timed_on_images(home, tmp_path):
    contract = edited(CONTRACT, {"regimes.multimodal_prefill": QUICK})
    assert "takes only text" in evaluate(home, tmp_path, contract, status=2).stderr


def test_a_file_from_another_source_is_rejected_whatever_its_teacher(home, tmp_path, receipt):
    contract = CONTRACT | {"source": receipt["source"]["sha256"]}
    other = bf16_folder(tmp_path / "other", tie_word_embeddings=False, rms_norm_eps=1e-4)
    said = evaluate(home, tmp_path, contract, model=convert(other, tmp_path / "o.gguf", "q8_0")).stdout
    assert "wrong_source" in said and "was converted from" in said
    select(tmp_path, contract, hashed(edited(receipt, {"recipe.inputs": []})), status=0)  # not ingot's


def test_a_figure_at_its_limit_passes(tmp_path, receipt):
    decode = receipt["benchmarks"][1]
    limits = {name: receipt[name]["sha256"] for name in ("source", "teacher", "build", "hardware")} | {
        "quality.max_kl_mean": receipt["quality"]["kl_mean"],
        "quality.min_top1_agreement": receipt["quality"]["top1_agreement"],
        "regimes.decode.min_tokens_per_second": decode["tokens_per_second"],
        "regimes.decode.max_first_token_seconds": decode["first_token_seconds"],
        "regimes.decode.max_memory": decode["peak_memory"],
        "regimes.decode.min_tokens": decode["tokens"],
    }
    assert select(tmp_path, edited(CONTRACT, limits), receipt, status=0)[0]["winner"]["rank"] == 1


def test_every_reason_is_listed(tmp_path, receipt):
    strict = {
        "teacher": OTHER,
        "quality.max_kl_mean": 0,
        "regimes.decode.runs": 9,
        "regimes.decode.max_memory": 9,
    }
    verdict, _ = select(tmp_path, edited(CONTRACT, strict), receipt, status=1)
    assert codes(verdict["nearest_miss"]) == [
        "wrong_teacher",
        "quality_gate",
        "too_few_runs",
        "too_much_memory",
    ]


def variant(receipt, rate, wait=1.0, changes=None):
    speed = {"benchmarks.1.tokens_per_second": rate, "benchmarks.1.first_token_seconds": wait}
    return hashed(edited(receipt, speed | (changes or {})))


def test_each_tie_break(tmp_path, receipt):
    data = (tmp_path / "m.gguf").read_bytes() + bytes(32)
    (tmp_path / "big.gguf").write_bytes(data)
    big = {"artifact": {"path": "big.gguf", "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}}
    twins = [variant(receipt, 100.0, 1.0, {"quality.kl_mean": kl / 100}) for kl in range(40)]
    twins.sort(key=lambda twin: twin["sha256"])
    larger = (variant(twin, 100.0, 1.0, big) for twin in twins)
    pairs = {  # the loser of each is the better one in what comes later
        "it is slower": (variant(receipt, 101.0, 9.0, big), twins[0]),
        "its first token comes later": (variant(receipt, 100.0, 0.5, big), twins[0]),
        "it is larger": (twins[-1], min(larger, key=lambda twin: twin["sha256"])),
        "its id is higher": (twins[0], twins[1]),
    }
    for why, (winner, loser) in pairs.items():
        for order in (winner, loser), (loser, winner):
            verdict, _ = select(tmp_path, CONTRACT, *order, status=0)
            assert verdict["winner"]["id"] == winner["sha256"]
            assert verdict["candidates"][1]["lost_because"] == why


def test_only_the_primary_regime_ranks_and_quality_only_gates(tmp_path, receipt):
    contract = edited(CONTRACT, {"quality.max_kl_mean": 0.1})
    careful = variant(receipt, 100.0, changes={"quality.kl_mean": 0.0, "benchmarks.0.tokens_per_second": 1e9})
    quick = variant(receipt, 101.0, changes={"quality.kl_mean": 0.1})
    rough = variant(receipt, 1e9, changes={"quality.kl_mean": 0.1001})
    verdict, _ = select(tmp_path, contract, careful, rough, quick, status=0)
    assert [c["id"] for c in verdict["candidates"]] == [r["sha256"] for r in (quick, careful, rough)]
    verdict, _ = select(tmp_path, contract | {"primary": "prefill"}, careful, rough, quick, status=0)
    assert verdict["winner"]["id"] == careful["sha256"]


def test_the_nearest_miss_is_named(tmp_path, receipt):
    contract = edited(CONTRACT, {"quality.max_kl_mean": 0.1, "regimes.decode.min_tokens_per_second": 100})
    far = variant(receipt, 500.0, changes={"quality.kl_mean": 0.3})
    unsound = variant(receipt, 500.0, changes={"benchmarks.0": None})
    verdict, errors = select(tmp_path, contract, far, unsound, variant(receipt, 90.0), status=1)
    assert [codes(c) for c in verdict["candidates"]] == [
        ["low_throughput"],
        ["quality_gate"],
        ["missing_regime"],
    ]
    assert "nearest miss is " + str(tmp_path / "2.json") in errors


def test_receipts_from_two_machines_need_the_contract_to_choose(tmp_path, receipt):
    elsewhere = variant(receipt, 1e9, changes={"hardware.sha256": OTHER})
    assert "differ in their hardware" in select(tmp_path, CONTRACT, receipt, elsewhere, status=1)[1]
    contract = CONTRACT | {"hardware": receipt["hardware"]["sha256"]}
    assert select(tmp_path, contract, receipt, elsewhere, status=0)[0]["winner"]["id"] == receipt["sha256"]


def test_suites_check_what_the_model_says(home, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}
    said = ingot("run", home / "m.gguf", "-p", "Hi", "-n", 6, "--temp", 0).stdout.strip()
    wanted = [{"equals": said}, {"contains": said[1:]}, {"equals": said + "!"}, {"matches": "^never$"}]
    (tmp_path / "cases.jsonl").write_text("\n\n".join(json.dumps(chat | each) for each in wanted))
    result = evaluate(home, tmp_path, CONTRACT | {"suites": [{"name": "s", "file": "cases.jsonl"}]}, "--json")
    assert json.loads(result.stdout)["suites"][0]["failures"] == [{"case": n, "answer": said} for n in (3, 4)]
    verdict = ingot("select", "--contract", "contract.json", "m.receipt.json", cwd=tmp_path, status=1)
    assert "suite_failed: suite s: 2 of 4 cases failed" in verdict.stdout


def test_a_split_file_is_bound_in_every_part(home, tmp_path):
    convert(home / "model", tmp_path / "s.gguf", "q8_0", "--split-max-tensors", 12)
    first, second = sorted(tmp_path.glob("*.gguf"))
    evaluate(home, tmp_path, CONTRACT, "-o", "r.json", model=first)
    ingot("select", "--contract", "contract.json", "r.json", cwd=tmp_path)
    second.write_bytes(second.read_bytes()[:-4] + b"ruin")
    assert (
        "artifact_changed"
        in ingot("select", "--contract", "contract.json", "r.json", cwd=tmp_path, status=1).stdout
    )


def test_a_suite_is_the_same_however_a_count_is_written(receipt, tmp_path):
    real = edited(CONTRACT, {"suites.0.cases.0.max_tokens": 4.0})
    select(tmp_path, real, receipt, status=0)
    select(tmp_path, edited(CONTRACT, {"suites.0.cases.0.max_tokens": 5.0}), receipt, status=1)
    as_written = json.dumps(real["suites"][0]["cases"], separators=(",", ":"), sort_keys=True)
    older = edited(receipt, {"suites.0.sha256": hashlib.sha256(as_written.encode()).hexdigest()})
    select(tmp_path, real, hashed(older), status=0)


def test_a_default_name_spares_the_receipt_of_another_model(home, receipt, tmp_path):
    before = write_json(tmp_path / "m.receipt.json", receipt).read_bytes()
    assert "receipt of another model" in evaluate(home, tmp_path, CONTRACT, status=1).stderr
    assert (tmp_path / "m.receipt.json").read_bytes() == before
    evaluate(home, tmp_path, CONTRACT, model=tmp_path / "m.gguf")


def test_a_receipt_replaces_nothing_else(home, tmp_path):
    assert "not a receipt" in evaluate(home, tmp_path, CONTRACT, "-o", "contract.json", status=1).stderr


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"primary": None}, '"primary" must name'),
        ({"regimes.decode": None}, "not a required one"),
        ({"quality.max_kl_maen": 1}, 'did you mean "max_kl_mean"'),
        ({"quality.min_top1_agreement": 90}, "from 0 to 1"),
        ({"regimes.decode.runs": 0}, "regimes: decode: runs: must be a whole number"),
        ({"regimes.decode.users": 2}, "users"),
        ({"regimes.decode.image_width": 64}, 'unknown key "image_width"'),
        ({"regimes.multimodal_prefill.image_height": 0}, "image_height: must be a whole number"),
        ({"max_memory": "lots"}, "max_memory"),
        ({"source": "abc"}, "SHA-256"),
        ({"version": 2}, "version"),
        ({"suites.0.cases.0.matches": None}, "expects nothing"),
        ({"suites.0.cases.0.matches": "("}, "regular expression"),
        ({"regimes.long_context.prompt_tokens": 100000}, "needs a context of 100008"),
    ],
)
def test_a_bad_contract_is_one_clear_error(home, tmp_path, changes, words):
    errors = evaluate(home, tmp_path, edited(CONTRACT, changes), status=2).stderr
    assert words in errors and errors.count("\n") == 1


def test_the_example_contract_is_valid(home):
    result = ingot("select", "--contract", ROOT / "examples/contract.json", home / "m.receipt.json", status=1)
    assert "wrong_workload" in result.stdout
