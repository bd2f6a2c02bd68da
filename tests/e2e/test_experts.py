"""What is particular to mixtures of experts; test_families.py checks their logits."""

import json

import numpy as np
import pytest
import tiny
from convert_support import assert_same_tensors, convert, stored_tensors, tensor_values
from support import ingot, llama_cpp

WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "initializer_range": 0.05}
TEXT = "The quick brown fox jumps over the lazy dog, 1234567890 times; pack my box with five dozen jugs! " * 2


@pytest.fixture(scope="module", params=["mixtral", "qwen3-moe"])
def folder(request, tmp_path_factory):
    variant = tiny.VARIANTS[request.param]
    path = tmp_path_factory.mktemp(request.param) / "source"
    tiny.save_model(tiny.Variant(variant.model_type, variant.config | WIDE), path)
    (path.parent / "text.txt").write_text(TEXT)
    convert(path, path.parent / "f32.gguf", "f32")
    return path


def test_importance_and_quantized_bytes_are_llama_cpps(folder, tmp_path):
    model, text = folder.parent / "f32.gguf", folder.parent / "text.txt"
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    ingot("imatrix", model, "--corpus", text, "-c", 32, "-o", ours, "--kv-type", "f32")
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1]
    llama_cpp("llama-imatrix", "-m", model, "-f", text, "-c", 32, "-b", 32, "-o", theirs, *exact)
    expected, measured = tensor_values(theirs), tensor_values(ours)
    assert measured.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(measured[name], values, rtol=0.01, atol=1e-9, err_msg=name)

    llama_cpp("llama-quantize", "--imatrix", ours, model, tmp_path / "q.gguf", "q4_k_m", 1)
    quantized = convert(folder, tmp_path / "our-q.gguf", "q4_k_m", "--imatrix", ours)
    assert_same_tensors(stored_tensors(quantized), stored_tensors(tmp_path / "q.gguf"))


def test_experts_that_the_text_never_reached_are_reported(folder, tmp_path):
    flags = ["--corpus", folder.parent / "text.txt", "-c", 2, "--chunks", 1, "-o", tmp_path / "out.gguf"]
    assert "never reached" in ingot("imatrix", folder.parent / "f32.gguf", *flags).stderr


def test_info_counts_every_expert(folder):
    expected = sum(values.size for values in tensor_values(folder.parent / "f32.gguf").values())
    assert json.loads(ingot("info", folder, "--json").stdout)["parameters"] == expected


def test_mlx_is_refused(folder, tmp_path):
    assert "experts" in ingot("convert", folder, "--format", "mlx", "-o", tmp_path / "mlx", status=1).stderr
    assert not list(tmp_path.iterdir())
