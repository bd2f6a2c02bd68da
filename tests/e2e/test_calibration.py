"""convert --size, --bpw and --calibrate."""

import json
import re
import signal
import subprocess

import numpy as np
import pytest
import tiny
from convert_support import bf16_folder, convert, f32_folder, metadata, save_weights, stored_tensors
from measure_support import first_tokens
from support import INGOT, ROOT, ingot, llama_cpp, llama_cpp_says
from test_gpu import needs_gpu

CHAT = ROOT / "bench" / "chat.txt"
TOKENS = 1024  # eight sequences


def calibrate(model, out, *options, corpus=CHAT, tokens=TOKENS, threads=1, **run_options):
    text = ["--corpus", corpus] if corpus else []
    words = ["-o", out, "--calibration-tokens", tokens, "-t", threads, "--json"]
    result = ingot("convert", model, *options, *text, *words, **run_options)
    return result.stderr if result.returncode else json.loads(result.stdout)["outputs"]


def types_of(output):
    return {t["name"]: t["type"] for t in output["tensors"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return bf16_folder(tmp_path_factory.mktemp("calibration") / "model", num_hidden_layers=1)


@pytest.mark.parametrize("variant", ["gpt2", "gpt2-untied", "qwen2", "qwen3", "mixtral", "granite4-moe"])
def test_the_reported_kl_is_the_files_kl_from_transformers(variant, tmp_path):
    model = tiny.save_model(tiny.VARIANTS[variant], tmp_path / "model")
    text, tokens = first_tokens(tmp_path / "model", CHAT.read_text(), TOKENS, tmp_path / "text.txt")
    fitted = "-f", text, "-c", TOKENS // 8, "--chunks", 7, "--kv-type", "f32", "-t", 1
    ingot(
        "imatrix",
        convert(tmp_path / "model", tmp_path / "f32.gguf", "f32"),
        *fitted,
        "-o",
        tmp_path / "i.gguf",
    )
    types = "q4_0", "--pure"
    plain = convert(tmp_path / "model", tmp_path / "plain.gguf", *types, "--imatrix", tmp_path / "i.gguf")
    out = tmp_path / "out.gguf"
    [made] = calibrate(tmp_path / "model", out, "-q", *types, "--calibrate", "--corpus-only", corpus=text)
    assert types_of(made) == {name: t[0].lower() for name, t in stored_tensors(plain).items()}

    held_out = tokens[TOKENS // 8 * 7 : TOKENS]
    if metadata(plain).get("tokenizer.ggml.add_bos_token"):
        held_out[0] = tokens[0]
    exact = tiny.transformers_logits(model, held_out)
    kl, plain_kl = (tiny.mean_kl(exact, tiny.our_logits(path, held_out, tmp_path)) for path in (out, plain))
    assert ("experts" in made["calibration"]) == (variant in ("mixtral", "granite4-moe"))
    assert made["calibration"]["kl"] == pytest.approx(kl, rel=0.02)
    assert made["calibration"]["plain_kl"] == pytest.approx(plain_kl, rel=0.02)
    assert kl < 0.85 * plain_kl and "kinds" not in made["calibration"]


@pytest.mark.parametrize("quant", ["q3_k_m", "iq2_xxs"])
def test_llama_cpp_finds_the_file_better_than_its_own_of_that_size(quant, folder, tmp_path):
    def perplexity(model, *options):
        words = [
            "-f",
            tmp_path / "unseen.txt",
            "--kl-divergence-base",
            tmp_path / "logits",
            "-c",
            128,
            "-t",
            1,
        ]
        return ["llama-perplexity", "-m", model, *words, "--chunks", 4, *options]

    text = CHAT.read_text()
    (tmp_path / "seen.txt").write_text(text[:3000])
    (tmp_path / "unseen.txt").write_text(text[3000:])
    source = convert(folder, tmp_path / "source.gguf", "f32")
    imatrix, theirs, ours = (tmp_path / name for name in ("imatrix.gguf", "theirs.gguf", "ours.gguf"))
    llama_cpp("llama-imatrix", "-m", source, "-f", tmp_path / "seen.txt", "-o", imatrix, "-c", 128, "-t", 1)
    llama_cpp("llama-quantize", "--imatrix", imatrix, source, theirs, quant, 1)
    calibrate(folder, ours, "--size", theirs.stat().st_size, corpus=tmp_path / "seen.txt", tokens=2048)
    assert ours.stat().st_size <= theirs.stat().st_size
    llama_cpp(*perplexity(source))
    kls = [
        llama_cpp_says(r"Mean\s+KLD:\s+(\S+) ", *perplexity(path, "--kl-divergence"))
        for path in (ours, theirs)
    ]
    assert float(kls[0]) < 0.75 * float(kls[1])


def test_calibration_stands_in_for_an_importance_matrix(folder, tmp_path):
    [made] = calibrate(folder, tmp_path / "m.gguf", "-q", "iq3_xxs", "--calibrate", tokens=256)
    ingot("imatrix", folder, "--corpus", CHAT, "-c", 32, "--chunks", 1, "-o", tmp_path / "im.gguf")
    plain = convert(folder, tmp_path / "plain.gguf", "iq3_xxs", "--imatrix", tmp_path / "im.gguf")
    assert types_of(made) == {name: t[0].lower() for name, t in stored_tensors(plain).items()}
    assert "--imatrix" in calibrate(folder, tmp_path / "m.gguf", "-q", "iq1_s", "--calibrate", status=2)


def test_each_size_is_kept_to_and_buys_quality(folder, tmp_path):
    sizes = [220_000, 300_000, 400_000]
    outputs = calibrate(folder, tmp_path / "m.gguf", *(word for size in sizes for word in ("--size", size)))
    for size, output in zip(sizes, outputs, strict=True):
        assert 0.97 * size < (tmp_path / f"m-{size}.gguf").stat().st_size == output["bytes"] <= size
        assert 0.3 < output["calibration"]["kl"] / output["calibration"]["predicted_kl"] < 3
    kls = [output["calibration"]["kl"] for output in outputs]
    assert kls[0] > 2 * kls[1] > 4 * kls[2]
    keys = metadata(tmp_path / "m-300000.gguf")
    assert (keys["ingot.recipe"], keys["ingot.calibration.tokens"]) == ("--size 300000", TOKENS)
    again = convert(tmp_path / "m-300000.gguf", tmp_path / "again.gguf", "f16")
    assert not [key for key in metadata(again) if key.startswith("ingot.calibration")]


def test_bits_go_where_they_matter(tmp_path):
    weights = f32_folder(tmp_path / "model")
    weights["model.layers.1.mlp.down_proj.weight"] *= 0.01
    for name in weights:
        if weights[name].ndim == 1:
            weights[name][:] = 1
    save_weights(tmp_path / "model", weights)
    [planned] = calibrate(tmp_path / "model", tmp_path / "m.gguf", "--bpw", 4.5, "--dry-run", tokens=512)
    assert 4.4 < planned["bits_per_weight"] <= 4.5
    assert not (tmp_path / "m.gguf").exists()
    types = types_of(planned)
    assert {types[f"blk.1.ffn_{part}.weight"] for part in ("gate", "up", "down")} == {"iq2_xxs"}
    assert not re.match("i?q[23]", types["blk.0.ffn_down.weight"])


def test_huge_inputs_get_no_type_that_overflows_in_llama_cpp(tmp_path):
    """It narrows them to f16 for f16 weights, and sums of them for q4_1 and q5_1."""
    weights = f32_folder(tmp_path / "model", intermediate_size=96)
    weights["model.layers.1.post_attention_layernorm.weight"][:] = 1
    weights["model.layers.1.mlp.up_proj.weight"] *= 2**14
    weights["model.layers.1.mlp.down_proj.weight"] /= 2**14
    save_weights(tmp_path / "model", weights)
    sizes = [
        convert(tmp_path / "model", tmp_path / "p.gguf", q).stat().st_size for q in ("q4_1", "q5_1", "f32")
    ]
    words = [word for size in sizes for word in ("--size", size)]
    types = [
        types_of(each)
        for each in calibrate(tmp_path / "model", tmp_path / "m.gguf", *words, "--dry-run", tokens=256)
    ]
    assert not {each["blk.1.ffn_down.weight"] for each in types} & {"q4_1", "q5_1", "f16"}
    assert types[-1]["blk.0.ffn_down.weight"] == "f16"


def unseen_kl(model, path, tmp_path):
    """On the part of the chat that calibrate_on_start() leaves."""
    tokens = json.loads(ingot("tokenize", path, input=CHAT.read_text()[3000:]).stdout)
    pieces = [tokens[at : at + 200] for at in range(0, 1200, 200)]
    kls = [
        tiny.mean_kl(tiny.transformers_logits(model, p), tiny.our_logits(path, p, tmp_path)) for p in pieces
    ]
    return np.mean(kls)


def calibrate_on_start(tmp_path, *options):
    (tmp_path / "seen.txt").write_text(CHAT.read_text()[:3000])
    out = tmp_path / "out.gguf"
    return out, calibrate(tmp_path / "model", out, *options, corpus=tmp_path / "seen.txt", tokens=2048)[0]


@pytest.mark.parametrize("experts", [12, 128])
def test_a_mixture_beats_the_plain_mix_of_its_size(experts, tmp_path):
    settings = tiny.EXPERTS | {"num_experts": experts, "norm_topk_prob": True, "initializer_range": 0.1}
    model = tiny.save_model(tiny.Variant("qwen3_moe", settings), tmp_path / "model")
    plain = convert(tmp_path / "model", tmp_path / "plain.gguf", "q5_0")
    out, made = calibrate_on_start(tmp_path, "--size", plain.stat().st_size)
    assert out.stat().st_size <= plain.stat().st_size
    routers = {name: t for name, t in stored_tensors(out).items() if "ffn_gate_inp" in name}
    assert len(routers) == 2 and routers.items() <= stored_tensors(plain).items()
    assert unseen_kl(model, out, tmp_path) < 0.8 * unseen_kl(model, plain, tmp_path)


def test_an_expert_that_is_never_reached_is_reported_and_still_rounded_well(tmp_path):
    import gguf
    import torch

    model = tiny.save_model(tiny.VARIANTS["qwen3-moe"], tmp_path / "model")
    block = model.model.layers[1].mlp
    with torch.no_grad():
        block.gate.weight[7:11] = block.gate.weight[7]  # ties go to the first three
    model.save_pretrained(tmp_path / "model")
    out, made = calibrate_on_start(tmp_path, "-q", "q4_0", "--pure", "--calibrate")
    unreached = [{"layer": 1, "experts": [10]}]
    assert made["calibration"]["experts"] == {"count": 24, "unreached": 1, "unreached_by_layer": unreached}
    words = ["--calibrate", "--corpus", tmp_path / "seen.txt", "-o", tmp_path / "again.gguf", "-t", 3]
    said = ingot("convert", tmp_path / "model", "-q", "q4_0", "--pure", *words, "--calibration-tokens", 2048)
    assert "layer 1: 10\n" in said.stdout and "never reached 1 of 24 experts" in said.stderr
    assert stored_tensors(tmp_path / "again.gguf") == stored_tensors(out)

    inputs = []
    block.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0].numpy()))
    tiny.transformers_logits(
        model, json.loads(ingot("tokenize", out, input=CHAT.read_text()[3000:3200]).stdout)
    )

    def outputs(path):
        found = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
        gate, up, down = (found[f"blk.1.ffn_{part}_exps.weight"][10].T for part in ("gate", "up", "down"))
        gates = inputs[0] @ gate
        return (gates / (1 + np.exp(-gates)) * (inputs[0] @ up)) @ down

    exact, plain = (outputs(convert(tmp_path / "model", tmp_path / q, q, "--pure")) for q in ("f32", "q4_0"))
    assert np.square(outputs(out) - exact).sum() < np.square(plain - exact).sum()


def test_a_rough_file_is_refined_and_a_fine_one_is_not(tmp_path):
    """Rounding to three levels changes the scale of the logits, which the last norm can take back."""
    model = tiny.save_model(tiny.Variant("llama", {"hidden_size": 256}), tmp_path / "model")
    text, tokens = first_tokens(tmp_path / "model", CHAT.read_text(), TOKENS, tmp_path / "text.txt")
    source = stored_tensors(convert(tmp_path / "model", tmp_path / "f32.gguf", "f32"))
    out, words = tmp_path / "out.gguf", ("--pure", "--calibrate", "--corpus-only")
    [made] = calibrate(
        tmp_path / "model", out, "-q", "q4_0", "--output-tensor-type", "tq2_0", *words, corpus=text
    )
    assert made["calibration"]["kl"] < 0.995 * made["calibration"]["unrefined_kl"]
    assert stored_tensors(out)["output_norm.weight"] != source["output_norm.weight"]
    held_out = tokens[TOKENS // 8 * 7 : TOKENS]
    held_out[0] = tokens[0] if metadata(out).get("tokenizer.ggml.add_bos_token") else held_out[0]
    kl = tiny.mean_kl(tiny.transformers_logits(model, held_out), tiny.our_logits(out, held_out, tmp_path))
    assert made["calibration"]["kl"] == pytest.approx(kl, rel=0.003)

    [made] = calibrate(tmp_path / "model", out, "-q", "q8_0", *words, corpus=text)
    assert "unrefined_kl" not in made["calibration"]
    assert stored_tensors(out)["output_norm.weight"] == source["output_norm.weight"]


@needs_gpu
@pytest.mark.parametrize("bits", [2.3, 4.5])
def test_a_gpu_gives_a_file_as_good_as_the_cpus(bits, folder, tmp_path):
    cpu, gpu = (
        calibrate(folder, tmp_path / "m.gguf", "--bpw", bits, "--device", device, tokens=2048)[0][
            "calibration"
        ]
        for device in ("cpu", "cuda")
    )
    assert abs(gpu["kl"] - cpu["kl"]) < 3 * np.hypot(gpu["kl_error"], cpu["kl_error"])


@needs_gpu
def test_too_little_gpu_memory_is_named(folder, tmp_path):
    words = "--bpw", 4, "--device", "cuda", "--gpu-memory", "1M"
    assert "raise --gpu-memory" in calibrate(folder, tmp_path / "m.gguf", *words, status=1)


def test_named_types_stay_and_parts_fit_the_size(folder, tmp_path):
    pins = ["--tensor-type", "attn_k=f16", "--output-tensor-type", "q5_1", "--split-max-size", "100k"]
    [made] = calibrate(folder, tmp_path / "m.gguf", "--size", "350k", *pins, tokens=256)
    assert [types_of(made)[name] for name in ("blk.0.attn_k.weight", "token_embd.weight")] == ["f16", "q5_1"]
    parts = list(tmp_path.glob("m-*.gguf"))
    assert len(parts) > 2
    assert sum(part.stat().st_size for part in parts) == made["bytes"] <= 350_000


def test_neither_threads_nor_the_sources_form_change_the_weights(folder, tmp_path):
    source = convert(folder, tmp_path / "source.gguf", "bf16")
    calibrate(folder, tmp_path / "a.gguf", "--bpw", 4, tokens=256)
    calibrate(source, tmp_path / "b.gguf", "--bpw", 4, tokens=256, threads=3)
    assert stored_tensors(tmp_path / "a.gguf") == stored_tensors(tmp_path / "b.gguf")


def test_without_a_corpus_the_model_writes_one(folder, tmp_path):
    env = {"INGOT_CACHE": tmp_path / "cache"}
    words = "--bpw", 4, "-o", tmp_path / "m.gguf", "--calibration-tokens", TOKENS, "-t", 1, "--json"
    said = ingot("convert", folder, *words, env=env)
    [made] = json.loads(said.stdout)["outputs"]
    assert made["calibration"]["kl"] < made["calibration"]["plain_kl"]
    [copy] = tmp_path.glob("cache/models/*/*.gguf")
    size, unit = re.search(r"GGUF of about (\S+) ([kM])B, which stays", said.stderr).groups()
    assert float(size) * {"k": 1e3, "M": 1e6}[unit] == pytest.approx(copy.stat().st_size, rel=0.1)


@pytest.mark.parametrize("options", [("--size", "600k", "--size", "1k"), ("--bpw", 1)])
def test_a_size_that_is_too_small_is_refused_before_any_work(options, folder, tmp_path):
    env = {"INGOT_CACHE": tmp_path / "cache"}
    message = calibrate(folder, tmp_path / "{quant}.gguf", *options, corpus=None, env=env, status=2)
    assert "smallest file" in message and len(message.splitlines()) <= 2 and not list(tmp_path.iterdir())


def test_no_kl_is_predicted_with_a_type_that_is_not_measured(folder, tmp_path):
    [made] = calibrate(folder, tmp_path / "m.gguf", "--bpw", 4, "--tensor-type", "ffn_up=tq2_0", tokens=256)
    assert "kl" in made["calibration"] and "predicted_kl" not in made["calibration"]


def test_a_size_that_is_too_small_names_one_that_works(folder, tmp_path):
    message = calibrate(folder, tmp_path / "m.gguf", "--size", "10k", tokens=256, status=2)
    least = int(re.search(r"smallest file of this model is (\d+) bytes", message)[1])
    [made] = calibrate(folder, tmp_path / "m.gguf", "--size", least + 32, tokens=256)
    assert set(types_of(made).values()) == {"iq2_xxs", "f32"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--size", "1M", "-q", "q4_0"], "--calibrate instead"),
        (["--size", "1M", "--bpw", "4"], "give one"),
        (["--size", "0"], "more than 0"),
        (["--size", "big"], "--size"),
        (["--size", "1M", "--size", "1M"], "twice"),
        (["--bpw", "1.5"], "bits a weight"),
        (["--calibrate", "--imatrix", "x"], "leave out --imatrix"),
        (["--calibrate", "--format", "mlx"], "leave out --format mlx"),
        ([], "need --size"),
    ],
)
def test_wrong_usage(folder, tmp_path, options, words):
    assert words in calibrate(folder, tmp_path / "m.gguf", *options, status=2)


def test_bad_input_is_named_and_nothing_is_written(folder, tmp_path):
    out = tmp_path / "m.gguf"
    (tmp_path / "short.txt").write_text("Too short.")
    assert "give more text" in calibrate(folder, out, "--bpw", 4, corpus=tmp_path / "short.txt", status=1)
    nowhere = tmp_path / "short.txt" / "m.gguf"
    assert "short.txt/m.gguf" in calibrate(folder, nowhere, "--bpw", 4, corpus=tmp_path / "unread", status=1)
    quantized = convert(folder, tmp_path / "q8.gguf", "q8_0")
    assert "--allow-requantize" in calibrate(quantized, out, "--bpw", 4, status=1)
    weights = f32_folder(tmp_path / "damaged")
    weights["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    save_weights(tmp_path / "damaged", weights)
    for options in (["--bpw", 4], ["--calibrate"]):
        message = calibrate(tmp_path / "damaged", out, *options, tokens=256, status=1)
        assert re.search("up_proj.*NaN", message)
    assert not out.exists()


def test_an_interrupt_leaves_nothing(folder, tmp_path):
    words = ["convert", folder, "--bpw", "4", "--corpus", "-", "-o", tmp_path / "m.gguf", "-t", "1"]
    with subprocess.Popen([INGOT, *words], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(CHAT.read_bytes() * 40)  # more than a pipe holds, so ingot is running by now
        process.stdin.close()
        process.send_signal(signal.SIGINT)
        assert b"interrupted" in process.stderr.read()
    assert process.returncode != 0
    assert not list(tmp_path.iterdir())
