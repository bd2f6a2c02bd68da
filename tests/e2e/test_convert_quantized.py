"""Checkpoints that are published already quantized, against the values that their makers' code gives."""

import dataclasses
import json

import gguf
import numpy as np
import pytest
import tiny
from convert_support import bf16_folder, convert, edit_json, hand_made_adapter, metadata, tensor_values
from current_llama_cpp import current_llama_cpp
from support import ingot

TOKENS = tiny.random_tokens(40)
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
QUERIES, DOWN = "blk.0.attn_q.weight", "blk.0.ffn_down.weight"
AUTO_ROUND = {"quant_method": "auto-round", "group_size": 32}
REROUNDED = None

# Each form, and the type that holds its codes. `q` is the quantizers module, which is slow to import.
FORMS = {
    "gptq-4-symmetric": (lambda q: q.gptq(4, symmetric=True), "q4_0"),
    "gptq-4": (lambda q: q.gptq(4, 64), "q5_0"),
    "gptq-4-short-last-group": (lambda q: q.gptq(4, 128), "q5_0"),
    "gptq-4-v2": (lambda q: q.gptq(4, version="gptq_v2"), "q5_0"),
    "gptq-4-act-order": (lambda q: q.gptq(4, act_order=True), REROUNDED),
    "gptq-4-groups-of-16": (lambda q: q.gptq(4, 16), REROUNDED),
    "gptq-2-symmetric": (lambda q: q.gptq(2, 64, symmetric=True), "q2_0"),
    "gptq-2": (lambda q: q.gptq(2), "q4_0"),
    "gptq-3": (lambda q: q.gptq(3), "q4_0"),
    "gptq-8-symmetric": (lambda q: q.gptq(8, symmetric=True), "q8_0"),
    "gptq-8": (lambda q: q.gptq(8), REROUNDED),
    "auto-round": (lambda q: q.gptq(4, version="gptq_v2", packing_format="auto_round", **AUTO_ROUND), "q5_0"),
    "auto-round-gptq": (lambda q: q.gptq(4, packing_format="auto_round:auto_gptq", **AUTO_ROUND), "q5_0"),
    "awq": (lambda q: q.awq(), "q5_0"),
    "w4a16": (lambda q: q.compressed("W4A16", group_size=64), "q4_0"),
    "w4a16-asymmetric": (lambda q: q.compressed("W4A16_ASYM", group_size=32), "q5_0"),
    "w3a16-asymmetric": (lambda q: q.compressed("W3A16", group_size=32, symmetric=False), "q4_0"),
    "w5a16": (lambda q: q.compressed("W5A16", group_size=32), "q5_0"),
    "w6a16-asymmetric": (lambda q: q.compressed("W6A16", group_size=32, symmetric=False), "q8_0"),
    "w8a16": (lambda q: q.compressed("W8A16", group_size=32), "q8_0"),
    "w8a8": (lambda q: q.compressed("W8A8"), "q8_0"),
    "w8a8-asymmetric": (lambda q: q.compressed("W8A8", symmetric=False), REROUNDED),
    "fp8": (lambda q: q.compressed("FP8"), "f8_e4m3"),
    "fp8-rows": (lambda q: q.compressed("FP8_DYNAMIC"), REROUNDED),
    "fp8-ragged-blocks": (lambda q: q.compressed("FP8_BLOCK", block_structure=[80, 64]), REROUNDED),
    "mxfp8": (lambda q: q.compressed("MXFP8A16"), REROUNDED),
    "mxfp4": (lambda q: q.compressed("MXFP4A16"), "mxfp4"),
    "nvfp4": (lambda q: q.compressed("NVFP4A16"), "nvfp4"),
    "nvfp4-modelopt": (lambda q: q.modelopt_nvfp4(), "nvfp4"),
    "by-gptqmodel-2": (lambda q: q.by_gptqmodel(2, symmetric=False), "q4_0"),
    "by-gptqmodel-3": (lambda q: q.by_gptqmodel(3, symmetric=False), "q4_0"),
    "by-gptqmodel-4": (lambda q: q.by_gptqmodel(4, symmetric=False), "q5_0"),
    "by-gptqmodel-4-v2": (lambda q: q.by_gptqmodel(4, "gptq_v2", symmetric=True), "q4_0"),
    "by-gptqmodel-8-act-order": (lambda q: q.by_gptqmodel(8, symmetric=False, act_order=True), REROUNDED),
    "by-autoawq": (lambda q: q.by_autoawq(), "q5_0"),
    "by-modelopt-nvfp4": (lambda q: q.by_modelopt("NVFP4"), "nvfp4"),
    "by-modelopt-mxfp4": (lambda q: q.by_modelopt("MXFP4"), "mxfp4"),
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return bf16_folder(tmp_path_factory.mktemp("dense") / "model", **SIZES)


@pytest.fixture
def quantized(dense, tmp_path):
    """The quantized folder in one of FORMS, and an f32 GGUF of the values that it stands for."""
    import quantizers

    def build(name, source=dense, **options):
        packed, plain = quantizers.quantize_folder(source, tmp_path, FORMS[name][0](quantizers), **options)
        return packed, convert(plain, tmp_path / "plain.gguf", "f32")

    return build


def convert_and_report(folder, out, *options):
    """Each tensor's type, and the log."""
    result = ingot("convert", folder, "-o", out, "--json", *options)
    return {t["name"]: t["type"] for t in json.loads(result.stdout)["outputs"][0]["tensors"]}, result.stderr


def held_values(path):
    """The gguf package lacks q2_0 and f8_e4m3, so ingot decodes a file that has those."""
    try:
        values = tensor_values(path)
    except ValueError:
        values = tensor_values(convert(path, path.with_suffix(".f32.gguf"), "f32"))
    for name in [name for name in values if name.endswith(".scale") and "ffn_gate_inp" not in name]:
        weight = name.removesuffix("scale") + "weight"
        values[weight] = values[weight] * values.pop(name).reshape(-1, *[1] * (values[weight].ndim - 1))
    return values


def assert_same_matrices(ours, theirs, names, form):
    """NVFP4's two scales are multiplied in another order here than by its makers."""
    assert names
    for name in names:
        np.testing.assert_allclose(ours[name], theirs[name], 3e-7 if "nvfp4" in form else 0, err_msg=name)


def layer_matrices(types):
    return [name for name, kind in types.items() if name.startswith("blk.") and kind != "f32"]


@pytest.mark.parametrize("form", FORMS)
def test_values_are_the_makers_and_codes_are_kept_where_a_type_holds_them(form, quantized, tmp_path):
    packed, plain = quantized(form)
    expected, holder = tensor_values(plain), FORMS[form][1]
    assert_same_matrices(
        tensor_values(convert(packed, tmp_path / "f32.gguf", "f32")), expected, expected, form
    )
    types, log = convert_and_report(packed, tmp_path / "native.gguf", "-q", "native")
    names = layer_matrices(types)
    assert {types[name] for name in names} == {holder or "q8_0"} and types["token_embd.weight"] == "q8_0"
    assert len(names) == 7 and "7 quantized tensors" in log
    if holder:
        assert "keep their codes" in log and "decoded" not in log
        assert_same_matrices(held_values(tmp_path / "native.gguf"), expected, names, form)
    else:
        assert "rounded again, because " + ("act-order" if "act-order" in form else "no GGUF type") in log
        rounded = tensor_values(convert(plain, tmp_path / "q8_0.gguf", "q8_0"))
        assert_same_matrices(held_values(tmp_path / "native.gguf"), rounded, names, form)


@pytest.mark.parametrize(
    "variant, form",
    [
        ("mixtral", "awq"),
        ("qwen3-moe", "gptq-8-symmetric"),
        ("qwen3-moe", "mxfp4"),
        ("qwen3.5-moe", "w4a16-asymmetric"),
        ("qwen3.5", "fp8"),
        ("qwen3-next", "gptq-4"),
        ("gemma4-moe", "nvfp4-modelopt"),
        ("gpt2", "gptq-4"),
    ],
)
def test_experts_and_rearranged_matrices_keep_their_codes(variant, form, saved, quantized, tmp_path):
    source = saved(variant)[0]
    if variant == "gemma4-moe":  # NVFP4's blocks are wider than the usual experts
        wider = tiny.VARIANTS[variant].config | {"moe_intermediate_size": 64, "intermediate_size": 64}
        tiny.save_model(
            dataclasses.replace(tiny.VARIANTS[variant], config=wider), source := tmp_path / "wide"
        )
    packed, plain = quantized(form, source, transposed=variant == "gpt2")
    ours = tmp_path / "native.gguf"
    types, log = convert_and_report(
        packed, ours, "-q", "native", "--tensor-type", "embd|^output|alpha|beta|ssm_ba=f32"
    )
    names = layer_matrices(types)
    assert {types[name] for name in names} == {FORMS[form][1]} and "decoded" not in log
    assert_same_matrices(held_values(ours), held_values(plain), names, form)
    # As f32, with its scales still apart, the file has no rounded activations to change the routing.
    widened = tiny.our_logits(convert(ours, tmp_path / "widened.gguf", "f32"), TOKENS, tmp_path)
    np.testing.assert_allclose(widened, tiny.our_logits(plain, TOKENS, tmp_path), atol=1e-3)


def test_heads_of_latent_attention_are_cut_from_packed_codes(saved, quantized, tmp_path):
    packed, plain = quantized("awq", saved("deepseek-v3")[0])
    expected = tensor_values(plain)
    assert_same_matrices(
        tensor_values(convert(packed, tmp_path / "f32.gguf", "f32")), expected, expected, "awq"
    )
    types, _ = convert_and_report(packed, tmp_path / "native.gguf")
    # The keys' matrix is transposed, so its groups run across the rows.
    assert (types["blk.0.attn_v_b.weight"], types["blk.0.attn_k_b.weight"]) == ("q5_0", "q8_0")
    assert_same_matrices(tensor_values(tmp_path / "native.gguf"), expected, ["blk.0.attn_v_b.weight"], "awq")


@pytest.mark.parametrize("form", ["gptq-2-symmetric", "gptq-8-symmetric", "awq", "mxfp4", "nvfp4", "fp8"])
def test_current_llama_cpp_runs_the_kept_codes(form, quantized, tmp_path):
    program = current_llama_cpp("bin", "llama-debug")
    tiny.assert_llama_cpp_agrees(
        convert(quantized(form)[0], tmp_path / "native.gguf", "native"), tmp_path, program
    )


def test_mxfp4_blocks_of_stacked_experts_decode_as_in_transformers(saved, tmp_path):
    import quantizers
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, _, model = saved("qwen3-moe")
    torch.manual_seed(0)
    plain = model.state_dict()
    stored = dict(plain)
    for name in [name for name in plain if ".experts." in name]:
        shape = stored.pop(name).unflatten(-1, (-1, 32)).shape[:-1]
        blocks = stored[name + "_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = stored[name + "_scales"] = torch.randint(118, 124, shape, dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    settings = {"quant_method": "mxfp4"}
    packed = quantizers.save_copy(source, tmp_path / "packed", stored, quantization_config=settings)
    expected = convert(
        quantizers.save_copy(source, tmp_path / "plain", plain), tmp_path / "plain.gguf", "f32"
    )
    experts = [name for name in tensor_values(expected) if "_exps" in name]
    for quant, kind in [("native", "mxfp4"), ("mxfp4_moe", "mxfp4"), ("q8_0", "q8_0"), ("bf16", "bf16")]:
        types, _ = convert_and_report(packed, tmp_path / "out.gguf", "-q", quant)
        assert {types[name] for name in experts} == {kind}
        assert_same_matrices(tensor_values(tmp_path / "out.gguf"), tensor_values(expected), experts, "mxfp4")


@pytest.mark.parametrize("form, file_type", [("awq", "Q5_0"), ("nvfp4", "NVFP4"), ("fp8-rows", "Q8_0")])
def test_without_a_quant_codes_are_kept_and_llama_cpp_agrees(form, file_type, quantized, tmp_path):
    packed, plain = quantized(form)
    ingot("convert", packed, "-o", f"{tmp_path}/out/")
    (ours,) = (tmp_path / "out").iterdir()
    assert ours.name == ("packed-q8_0.gguf" if form == "fp8-rows" else "packed-native.gguf")
    assert metadata(ours)["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    assert tiny.mean_kl(*(tiny.our_logits(file, TOKENS, tmp_path) for file in (plain, ours))) < 3e-3
    tiny.assert_llama_cpp_agrees(convert(ours, tmp_path / "widened.gguf", "f32"), tmp_path)
    on_demand = ingot("run", packed, "-p", "hi", "-n", 1).stderr
    assert f"to {ours.stem.removeprefix('packed-')}, once" in on_demand


def test_a_named_quant_keeps_the_codes_that_it_can_and_says_when_it_cannot(quantized, tmp_path):
    packed, plain = quantized("awq")
    expected, out = tensor_values(plain)[QUERIES], tmp_path / "out.gguf"
    assert "keep their codes" in convert_and_report(packed, out, "-q", "q8_0")[1]
    assert np.array_equal(tensor_values(out)[QUERIES], expected)
    # Only the offset is rounded, and it is at most 15 steps.
    assert "keep their codes" in convert_and_report(packed, out, "-q", "q4_1")[1]
    assert 0 < np.abs(tensor_values(out)[QUERIES] - expected).max() < np.abs(expected).max() * 2**-10
    log = convert_and_report(packed, out, "-q", "q4_0")[1]
    assert "warning" in log and "rounded again; -q native keeps" in log
    assert "name another quant" in ingot("convert", packed, "-o", out, "--calibrate", status=2).stderr


def test_an_adapter_is_merged_into_decoded_values(quantized, tmp_path):
    packed, plain = quantized("gptq-4-symmetric")
    adapter = hand_made_adapter(tmp_path / "lora", "model.layers.0.mlp.down_proj", 128, 192, r=2)
    types, log = convert_and_report(packed, tmp_path / "out.gguf", "--lora", adapter)
    assert (types[QUERIES], types[DOWN]) == ("q4_0", "q8_0") and "the adapter changes them" in log
    np.testing.assert_allclose(
        tensor_values(tmp_path / "out.gguf")[DOWN], tensor_values(plain)[DOWN] + 2, 0.01
    )


def change_tensor(folder, ending, change, module="self_attn.q_proj"):
    """Replaces a part of the first layer's module by change(it), or removes it if that is None."""
    from safetensors.torch import load_file, save_file

    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    name = f"model.layers.0.{module}.{ending}"
    weights[name] = change(weights.get(name))
    save_file(
        {name: t.contiguous() for name, t in weights.items() if t is not None}, folder / "model.safetensors"
    )


def test_the_empty_biases_that_autogptq_saves_are_dropped(saved, quantized, tmp_path):
    import torch

    packed, plain = quantized("gptq-4", saved("mixtral")[0])
    expert, out = "block_sparse_moe.experts.0.w1", tmp_path / "out.gguf"
    change_tensor(packed, "bias", lambda _: torch.zeros(64))
    change_tensor(packed, "bias", lambda _: torch.zeros(96), expert)
    assert tensor_values(convert(packed, out, "native")).keys() == tensor_values(plain).keys()
    change_tensor(packed, "bias", lambda _: torch.ones(96), expert)
    assert "w1.bias has no place" in ingot("convert", packed, "-o", out, status=1).stderr


@pytest.mark.parametrize(
    "form, ending, change, words",
    [
        ("gptq-4", "qzeros", lambda t: None, "has no model.layers.0.self_attn.q_proj.qzeros"),
        ("gptq-4", "qzeros", lambda t: t[:1], "shape of model.layers.0.self_attn.q_proj.qzeros"),
        ("gptq-4", "qzeros", lambda t: t.repeat(1, 2)[:, :20], "5-bit GPTQ"),
        ("gptq-4", "g_idx", lambda t: t + 1, "names group 2 of 2"),
        ("gptq-4", "scales", lambda t: t / 0, "NaN or infinity"),
        ("awq", "qweight", lambda t: t[:64], "is 128 by 64"),
        ("w4a16", "weight_shape", lambda t: t * 2**40, "does not fit"),
        ("w4a16", "weight_scale", lambda t: t * 1e9, "too large for q4_0"),
        (
            "nvfp4",
            "weight_global_scale",
            lambda t: None,
            "has no model.layers.0.self_attn.q_proj.weight_global",
        ),
        ("mxfp4", "weight_scale", lambda t: t * 0 + 255, "NaN or infinity"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(form, ending, change, words, quantized, tmp_path):
    packed, _ = quantized(form)
    change_tensor(packed, ending, change)
    message = ingot("convert", packed, "-o", tmp_path / "out.gguf", status=1).stderr
    assert words in message and "q_proj" in message and not (tmp_path / "out.gguf").exists()


def test_variants_that_would_be_misread_are_refused(quantized, tmp_path):
    packed, _ = quantized("gptq-4")
    compressed = {"quant_method": "compressed-tensors"}
    online = {"config_groups": {"r4": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}
    for settings, words in [
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ({"quant_method": "gptq", "format": "gptq_p"}, "format gptq_p"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "with rotation"),
        ({"quant_method": "awq", "version": "gemv"}, "version gemv"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (compressed | {"config_groups": {"a": {"format": "lut-b"}}}, "format lut-b"),
        (compressed | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed | {"transform_config": online}, "rotates activations"),
        (None, "has no quantization_config"),
    ]:
        edit_json(packed / "config.json", quantization_config=settings)
        assert words in ingot("convert", packed, "-o", tmp_path / "out.gguf", status=1).stderr
