"""GGUFs whose matrices have `.scale` tensors, as llama.cpp's converter writes NVFP4 and FP8 checkpoints."""

import re

import gguf
import numpy as np
import pytest
import tiny
from cluster_support import split
from convert_support import convert, finish_gguf, hand_made_adapter, tensor_values
from support import ROOT, ingot

TOKENS = tiny.random_tokens(70)
SCALABLE = re.compile(r"(attn_\w+|ssm_(alpha|beta|out)|ffn_(gate|up|down)(_exps|_shexp)?|^output)\.weight")
NVFP4, I8 = gguf.GGMLQuantizationType.NVFP4, gguf.GGMLQuantizationType.I8
F8_E4M3 = 43
FP4_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def to_e4m3(values):
    """The bytes, and the values that they stand for."""
    import torch

    rounded = torch.from_numpy(values.clip(-448, 448)).to(torch.float8_e4m3fn)
    return rounded.view(torch.uint8).numpy(), rounded.float().numpy()


def as_f32(values):
    return values, None, values


def as_fp8(values):
    """Written as i8, since the gguf package does not know the type."""
    codes, rounded = to_e4m3(values)
    return codes.view(np.int8), None, rounded


def as_nvfp4(values):
    if values.shape[-1] % 64:
        return as_f32(values)
    groups = values.reshape(*values.shape[:-1], -1, 4, 16)
    scale_codes, scales = to_e4m3(np.abs(groups).max(-1) / 6)
    sizes = np.abs(groups / scales[..., None])
    codes = (np.abs(sizes[..., None] - FP4_LEVELS).argmin(-1) + 8 * (groups < 0)).astype(np.uint8)
    pairs = (codes[..., :8] | codes[..., 8:] << 4).reshape(*codes.shape[:-2], 32)
    blocks = np.concatenate([scale_codes, pairs], -1).reshape(*values.shape[:-1], -1)
    return blocks, NVFP4, gguf.dequantize(blocks, NVFP4)


def write(source, out, tensors, types=None):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if key != "general.architecture" and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for name, values in tensors.items():
        writer.add_tensor(name, values, raw_dtype=(types or {}).get(name))
    finish_gguf(writer, {})
    for t in gguf.GGUFReader(out, "r+").tensors:
        if t.tensor_type == I8:
            t.field.parts[4][0] = F8_E4M3
    return out


def with_scales(source, folder, encode):
    """A file with scales, and one that holds the same weights as plain f32."""
    rng, plain = np.random.default_rng(0), tensor_values(source)
    stored, types = dict(plain), {}
    for name in [name for name, values in plain.items() if values.ndim > 1 and SCALABLE.search(name)]:
        largest = np.abs(plain[name]).max((-1, -2), keepdims=True)
        scale = (largest / rng.uniform(100, 448, largest.shape)).astype(np.float32)
        stored[name], types[name], rounded = encode(plain[name] / scale)
        plain[name] = rounded * scale
        module = name.removesuffix(".weight")
        # Gemma 4 has a scale of its own for each expert, and the converter multiplies the two.
        stored[f"{module}.scale"] = scale.ravel() * plain.get(f"{module}.scale", 1)
        stored[f"{module}.input_scale"] = np.full(scale.size, 0.02, np.float32)
    return write(source, folder / "scaled.gguf", stored, types), write(source, folder / "plain.gguf", plain)


@pytest.mark.parametrize(
    "name", ["llama-attention-bias", "llama-mlp-bias", "phi3", "qwen3-moe", "qwen3.5-moe", "gemma4-moe"]
)
def test_a_scale_multiplies_its_matrix_before_the_bias(name, saved, tmp_path):
    _, source, model = saved(name)
    scaled, _ = with_scales(source, tmp_path, as_f32)
    logits = tiny.our_logits(scaled, TOKENS, tmp_path)
    assert np.abs(logits - tiny.transformers_logits(model, TOKENS)).max() < 1e-3
    assert logits.tobytes() == tiny.our_logits(scaled, TOKENS, tmp_path, threads=2, chunk=3).tobytes()


@pytest.mark.parametrize("encode", [as_nvfp4, as_fp8])
@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_nvfp4_and_fp8_give_the_logits_of_the_weights_that_they_hold(name, encode, saved, tmp_path):
    source = saved(name)[1]
    scaled, plain = with_scales(source, tmp_path, encode)
    expected = tiny.our_logits(plain, TOKENS, tmp_path)
    rounding = tiny.mean_kl(expected, tiny.our_logits(source, TOKENS, tmp_path))
    assert tiny.mean_kl(expected, tiny.our_logits(scaled, TOKENS, tmp_path)) < rounding / 10


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_llama_cpp_applies_the_scales_alike(name, saved, tmp_path):
    source = saved(name)[1]
    scaled, plain = with_scales(source, tmp_path, as_f32)
    # llama.cpp 9222 refuses a scale beside an f32 output matrix.
    tensors = {
        name: values for name, values in tensor_values(scaled).items() if not name.startswith("output.")
    }
    tensors["output.weight"] = tensor_values(plain)["output.weight"]
    tiny.assert_llama_cpp_agrees(write(source, tmp_path / "both.gguf", tensors), tmp_path)


def test_scales_stay_with_their_matrices_in_a_conversion_and_a_split(saved, tmp_path):
    scaled, _ = with_scales(saved("llama")[1], tmp_path, as_nvfp4)
    expected = tiny.our_logits(scaled, TOKENS, tmp_path)
    widened = convert(scaled, tmp_path / "f16.gguf", "f16")
    assert tiny.mean_kl(expected, tiny.our_logits(widened, TOKENS, tmp_path)) < 2e-3
    last = {t.name for t in gguf.GGUFReader(split(scaled, tmp_path / "stages", 2)[-1]["path"]).tensors}
    assert {"blk.1.ffn_up.scale", "output.scale"} <= last


def test_what_would_leave_a_scale_out_is_refused(saved, tmp_path):
    scaled, _ = with_scales(saved("llama")[1], tmp_path, as_f32)
    adapter = hand_made_adapter(tmp_path / "adapter", "model.layers.0.mlp.up_proj", 96, 64, r=2)
    for flags in ["--lora", adapter], ["--calibrate", "--corpus", ROOT / "bench" / "chat.txt"]:
        message = ingot("convert", scaled, "-q", "q8_0", "-o", tmp_path / "o.gguf", *flags, status=2).stderr
        assert "has a .scale beside it" in message


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("token_embd.scale", [2], "has no place"),
        ("blk.0.attn_norm.scale", [2], "has no place"),
        ("blk.0.attn_q.scale", [2] * 64, "must hold 1 f32"),
        ("blk.0.attn_q.scale", [np.inf], "infinity"),
    ],
)
def test_a_scale_that_we_cannot_apply_is_refused_by_name(name, values, words, saved, tmp_path):
    source = saved("llama")[1]
    bad = write(source, tmp_path / "bad.gguf", tensor_values(source) | {name: np.array(values, np.float32)})
    message = ingot("run", bad, "--raw", "-p", "a", "-n", 1, status=1).stderr
    assert name in message and words in message
