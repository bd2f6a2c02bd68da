"""From the same f16 GGUF, every tensor has llama-quantize's bytes."""

import json
import os
import re

import gguf
import numpy as np
import pytest
from convert_support import (
    CODEBOOK_QUANTS,
    QUANTS,
    assert_same_tensors,
    bf16_folder,
    convert,
    finish_gguf,
    random_importance,
    save_dat,
    save_imatrix,
    stored_tensors,
)
from support import ROOT, SMOLLM2, hub_folder, ingot, llama_cpp

# Neither quantizer checks shapes against the hyperparameters, so matrices of a few rows are enough
# to exercise a deep model's mix.
ROWS = 3
MODELS = {
    "dense": {},
    "tied, narrow groups": {"layers": 9, "key_heads": 4, "tied": True},
    "fused attention": {"layers": 8, "key_heads": 8, "fused": True},
    "short rows": {"layers": 8, "columns": 288},
    "4 experts": {"layers": 8, "experts": 4},
    "8 experts": {"layers": 3, "experts": 8},
    "8 experts, deep": {"layers": 9, "experts": 8, "only": ["ffn_down_exps"]},
    "80 layers": {"layers": 80, "only": ["attn_v"]},
}


def random_gguf(path, layers=17, key_heads=2, columns=512, experts=0, tied=False, fused=False, only=None):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(128)
    writer.add_embedding_length(512)
    writer.add_feed_forward_length(512)
    writer.add_block_count(layers)
    writer.add_head_count(8)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(ROWS)
    matrix = (ROWS, columns)
    attention = ["attn_qkv"] if fused else ["attn_q", "attn_k", "attn_v"]
    layer = dict.fromkeys([*attention, "attn_output"], matrix) | {"attn_norm": (columns,)}
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
        layer |= dict.fromkeys(["ffn_up_exps", "ffn_down_exps"], (experts, *matrix))
        layer |= dict.fromkeys(["ffn_gate_inp", "ffn_down_shexp"], matrix)
    else:
        layer |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], matrix)
    shapes = dict.fromkeys(["token_embd", "position_embd"] + ([] if tied else ["output"]), matrix)
    shapes |= {f"blk.{n}.{name}": layer[name] for n in range(layers) for name in only or layer}
    rng = np.random.default_rng(0)
    tensors = {}
    for name in sorted(shapes):  # blk.10 comes before blk.2, as it does in many real files
        values = rng.standard_t(4, shapes[name]) * 0.02
        tensors[f"{name}.weight"] = values.astype(np.float16 if values.ndim > 1 else np.float32)
    finish_gguf(writer, tensors)
    return path


def compare(source, folder, quants, *options):
    convert(source, folder / "ours-{quant}.gguf", ",".join(quants), *options)
    for quant in quants:
        ours, theirs = folder / f"ours-{quant}.gguf", folder / f"theirs-{quant}.gguf"
        llama_cpp("llama-quantize", *options, source, theirs, quant, 2)
        assert_same_tensors(stored_tensors(ours), stored_tensors(theirs))
        ingot("diff", ours, theirs)
        ours.unlink()
        theirs.unlink()


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
@pytest.mark.parametrize("model", MODELS)
def test_every_mix_on_a_random_model(model, weighted, tmp_path):
    source = random_gguf(tmp_path / "f16.gguf", **MODELS[model])
    options = ["--imatrix", random_imatrix(source)] if weighted else []
    ignore_importance = ["tq1_0", "tq2_0", "mxfp4_moe"] if weighted else []
    compare(source, tmp_path, [quant for quant in QUANTS if quant not in ignore_importance], *options)


def skip_unless_slow():
    if not os.environ.get("INGOT_TEST_SLOW"):
        pytest.skip("opt-in: the whole set takes minutes: set INGOT_TEST_SLOW=1")


def random_imatrix(source):
    return save_imatrix(source.with_name("im.gguf"), random_importance(source))


@pytest.mark.parametrize("model", MODELS)
def test_codebook_mixes_choose_llama_cpps_types(model, tmp_path):
    source = random_gguf(tmp_path / "f16.gguf", **MODELS[model])
    options = ["--dry-run", "--imatrix", random_imatrix(source)]
    plan = ingot("convert", source, "-q", ",".join(CODEBOOK_QUANTS), "-o", tmp_path, "--json", *options)
    for quant, output in zip(CODEBOOK_QUANTS, json.loads(plan.stdout)["outputs"], strict=True):
        log = llama_cpp("llama-quantize", *options, source, quant).stderr
        theirs = dict(re.findall(r"\] (\S+) +- \[.*-> +[\d.]+ MiB \((\w+)\)", log))
        ours = {t["name"]: t["type"] for t in output["tensors"] if t["type"] not in ["f16", "f32"]}
        assert ours == {name: type_name.lower() for name, type_name in theirs.items()}, quant


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
def test_iq3_files(weighted, tmp_path):
    source = random_gguf(tmp_path / "f16.gguf", layers=2, experts=4)
    options = ["--imatrix", random_imatrix(source)] if weighted else []
    compare(source, tmp_path, ["iq3_xs" if weighted else "iq3_m"], *options)


@pytest.mark.parametrize("quant", CODEBOOK_QUANTS)
def test_every_codebook_file(quant, tmp_path):
    skip_unless_slow()
    source = random_gguf(tmp_path / "f16.gguf", layers=8, experts=4)
    compare(source, tmp_path, [quant], "--imatrix", random_imatrix(source))


@pytest.mark.parametrize("quant", CODEBOOK_QUANTS[:-2])
def test_the_smallest_quants_need_an_importance_matrix(quant, tmp_path):
    source, out = random_gguf(tmp_path / "f16.gguf", layers=1), tmp_path / "out.gguf"
    assert "will require an imatrix" in llama_cpp("llama-quantize", "--dry-run", source, quant).stderr
    assert "ingot imatrix" in ingot("convert", source, "-q", quant, "-o", out, status=2).stderr
    entries = random_importance(source)
    del entries["blk.0.attn_q.weight"]
    partial = save_imatrix(tmp_path / "im.gguf", entries)
    message = ingot("convert", source, "-q", quant, "-o", out, "--imatrix", partial, status=1).stderr
    assert "nothing for blk.0.attn_q.weight" in message
    assert not out.exists()


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        "--pure",
        r"--tensor-type blk\.\d\.attn_v=q8_0 --tensor-type attn_[qv]=q5_1 --tensor-type 1.ffn_down=f16",
        "--output-tensor-type q5_K",
        "--token-embedding-type iq4_xs --output-tensor-type f16",
    ],
)
def test_type_options(options, tied, tmp_path):
    compare(random_gguf(tmp_path / "f16.gguf", tied=tied), tmp_path, ["q4_k_m"], *options.split())


def test_float_types(tmp_path):
    compare(random_gguf(tmp_path / "f16.gguf", layers=1), tmp_path, ["f32", "f16", "bf16"])


def test_old_imatrix_format(tmp_path):
    source = random_gguf(tmp_path / "f16.gguf", layers=2, experts=4)
    compare(
        source, tmp_path, ["q4_k_m"], "--imatrix", save_dat(tmp_path / "im.dat", random_importance(source))
    )


def llama_imatrix(source, out, *options):
    text = ROOT / "LICENSE"
    llama_cpp("llama-imatrix", "-m", source, "-f", text, "-o", out, "-c", 32, "-b", 32, "--chunks", 1,
              "--no-ppl", "-t", 2, *options)  # fmt: skip
    return out


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_imatrix_that_llama_cpp_computed(form, tmp_path):
    source = convert(bf16_folder(tmp_path / "model"), tmp_path / "f16.gguf", "f16")
    matrix = llama_imatrix(source, tmp_path / f"im.{form}", "--output-format", form)
    compare(source, tmp_path, ["q3_k_m"], "--imatrix", matrix)


def test_one_step_equals_two_steps_through_bf16(tmp_path):
    folder = bf16_folder(tmp_path / "model")
    convert(folder, tmp_path / "m.gguf", "bf16,q4_k_m")
    llama_cpp("llama-quantize", tmp_path / "m-bf16.gguf", tmp_path / "theirs.gguf", "q4_k_m", 2)
    assert_same_tensors(stored_tensors(tmp_path / "m-q4_k_m.gguf"), stored_tensors(tmp_path / "theirs.gguf"))


@pytest.fixture(scope="module")
def real_f16(tmp_path_factory):
    return convert(hub_folder(SMOLLM2), tmp_path_factory.mktemp("real") / "f16.gguf", "f16")


@pytest.fixture(scope="module")
def real_weights(real_f16):
    """Without the tokenizer, which the gguf package takes seconds to read."""
    reader, path = gguf.GGUFReader(real_f16), real_f16.with_name("weights.gguf")
    writer = gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if key.startswith("llama."):
            writer.add_key_value(key, field.contents(), field.types[0])
    finish_gguf(writer, {t.name: t.data for t in reader.tensors})
    return path


@pytest.fixture(scope="module")
def real_imatrix(real_f16):
    return llama_imatrix(real_f16, real_f16.with_name("im.gguf"))


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "imatrix"])
@pytest.mark.parametrize("quant", QUANTS)
def test_every_mix_on_a_real_model(quant, weighted, request, tmp_path):
    if weighted or quant not in ["q4_0", "q4_k_m"]:
        skip_unless_slow()
    options = ["--imatrix", request.getfixturevalue("real_imatrix")] if weighted else []
    compare(request.getfixturevalue("real_weights"), tmp_path, [quant], *options)
