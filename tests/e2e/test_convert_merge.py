"""FP8 sources and LoRA adapters, against what PyTorch and PEFT compute."""

import json

import numpy as np
import pytest
from convert_support import (
    bf16_folder,
    convert,
    edit_json,
    f32_folder,
    hand_made_adapter,
    metadata,
    save_weights,
    tensor_values,
)
from support import ingot


def assert_close(ours, expected, tolerance):
    ours, expected = tensor_values(ours), tensor_values(expected)
    assert ours.keys() == expected.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


FP8_FORMS = {
    "blocks": ("weight_scale_inv", (128, 128), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "rows": ("weight_scale", (1, 4096), {"quant_method": "compressed-tensors", "format": "float-quantized"}),
    "whole": ("weight_scale", (4096, 4096), {"quant_method": "fp8"}),
}


@pytest.mark.parametrize(
    "form, dtype", [(form, "float8_e4m3fn") for form in FP8_FORMS] + [("blocks", "float8_e5m2")]
)
def test_fp8(form, dtype, tmp_path):
    import torch
    from safetensors.torch import save_file

    scale_name, (height, width), settings = FP8_FORMS[form]
    folder = tmp_path / "m"
    weights = f32_folder(folder, intermediate_size=800)  # the last block is partial
    stored = {name: torch.from_numpy(values) for name, values in weights.items()}
    torch.manual_seed(0)
    for name in [name for name in weights if "proj" in name]:
        rows, columns = weights[name].shape
        codes = torch.randint(256, (rows, columns), dtype=torch.uint8)
        codes[~codes.view(getattr(torch, dtype)).float().isfinite()] = 0
        stored[name] = codes.view(getattr(torch, dtype))
        scales = torch.rand(-(-rows // height), -(-columns // width)) / 100
        stored[name.replace("weight", scale_name)] = scales.reshape(()) if form == "whole" else scales
        stored[name.replace("weight", "input_scale")] = torch.tensor(1.0)
        spread = scales[torch.arange(rows) // height][:, torch.arange(columns) // width]
        weights[name] = (stored[name].float() * spread).contiguous().numpy()
    save_weights(folder, weights)
    expected = convert(folder, tmp_path / "expected.gguf", "f32")
    save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    assert_close(convert(folder, tmp_path / "ours.gguf", "f32"), expected, 0)


def train(base, adapter, **settings):
    """Saves a random adapter for the model in `base`, and returns the two together."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(adapter)
    return model


def gpt2_folder(path):
    from transformers import GPT2Config, GPT2LMHeadModel

    ids = json.loads((bf16_folder(path) / "config.json").read_text())
    ids = {key: ids[key] for key in ["vocab_size", "bos_token_id", "eos_token_id"]}
    GPT2LMHeadModel(GPT2Config(n_embd=64, n_layer=1, n_head=2, n_positions=32, **ids)).save_pretrained(path)


ADAPTERS = {
    "attention": {"target_modules": ["q_proj", "k_proj", "v_proj"]},
    "patterns": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"up_proj": 9},
        "alpha_pattern": {r"layers\.1\.mlp\..*": 5},
    },
    "embedding": {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head", "norm"]},
    "transposed": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "lora_only"},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_lora(kind, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    gpt2_folder(base) if kind == "transposed" else f32_folder(base, tie_word_embeddings=False)
    trained = train(base, adapter, **ADAPTERS[kind])
    from_folder = convert(base, tmp_path / "a.gguf", "f32", "--lora", adapter)
    from_gguf = convert(
        convert(base, tmp_path / "base.gguf", "f32"), tmp_path / "b.gguf", "f32", "--lora", adapter
    )
    trained.merge_and_unload().save_pretrained(base)
    expected = convert(base, tmp_path / "expected.gguf", "f32")
    assert_close(from_folder, expected, 1e-6)
    assert_close(from_gguf, expected, 1e-6)
    assert metadata(from_folder)["ingot.lora.files"] == ["adapter_model.safetensors", "adapter_config.json"]


def test_an_adapter_on_a_shared_matrix_unties_it(tmp_path):
    embedding = f32_folder(tmp_path / "m")["model.embed_tokens.weight"]
    adapter = hand_made_adapter(tmp_path / "adapter", "lm_head", *embedding.shape)
    values = tensor_values(convert(tmp_path / "m", tmp_path / "m.gguf", "f32", "--lora", adapter))
    assert np.array_equal(values["token_embd.weight"], embedding)
    assert np.allclose(values["output.weight"], embedding + 2)


@pytest.mark.parametrize(
    "module, columns, settings, words",
    [
        ("model.layers.0.mlp.up_proj", 128, {}, "up_proj.lora_A.weight is 2 by 128"),
        ("model.layers.9.mlp.up_proj", 256, {}, "layers.9.mlp.up_proj.lora_A.weight has no place"),
        ("model.layers.0.mlp.up_proj", 256, {"use_dora": True}, "use_dora"),
        ("model.layers.0.mlp.up_proj", 256, {"init_lora_weights": "pissa"}, "init_lora_weights"),
    ],
)
def test_an_adapter_that_does_not_fit(module, columns, settings, words, tmp_path):
    adapter = hand_made_adapter(tmp_path / "adapter", module, 256, columns, **settings)
    result = ingot(
        "convert", bf16_folder(tmp_path / "m"), "--lora", adapter, "-o", tmp_path / "m.gguf", status=1
    )
    assert words in result.stderr and str(adapter) in result.stderr
