"""ingot convert --format mlx, against mlx and mlx-lm."""

import json

import numpy as np
import pytest
import tiny
from convert_support import bf16_folder, convert, f32_folder, hand_made_adapter, save_weights
from safetensors import safe_open
from support import SMOLLM2, hub_folder, ingot

mx = pytest.importorskip("mlx.core")


def to_mlx(model, out, *options):
    ingot("convert", model, "--format", "mlx", "-o", out, *options)
    return out


def load(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in mx.load(str(path)).items()}


def assert_quantized_as_mlx_does(source, ours, bits, group_size):
    expected = {}
    for name, values in source.items():
        if values.ndim == 2 and values.shape[1] % group_size == 0:
            names = [name.removesuffix("weight") + part for part in ("weight", "scales", "biases")]
            expected |= zip(names, mx.quantize(values, group_size=group_size, bits=bits), strict=True)
        else:
            expected[name] = values
    assert {name: t.dtype for name, t in ours.items()} == {name: t.dtype for name, t in expected.items()}
    assert [name for name in ours if not mx.array_equal(ours[name], expected[name])] == []


@pytest.mark.parametrize(
    ("bits", "group_size", "dtype"),
    [(2, 32, "float32"), (3, 64, "float16"), (4, 64, "bfloat16"), (5, 128, "float32"), (6, 32, "bfloat16"),
     (8, 128, "float16")],
)  # fmt: skip
def test_tensors_equal_mlx_quantize(tmp_path, bits, group_size, dtype):
    weights = f32_folder(tmp_path / "in", intermediate_size=192, vocab_size=600)
    rows = weights["model.layers.0.self_attn.q_proj.weight"]
    rows[0], rows[1], rows[2], rows[3], rows[4] = 0, 0.5, abs(rows[2]) + 1, -abs(rows[3]), rows[4] * 1e-7
    rows[5] = np.arange(256) % 31 / 2  # ties
    source = {name: mx.array(values).astype(getattr(mx, dtype)) for name, values in weights.items()}
    mx.save_safetensors(str(tmp_path / "in" / "model.safetensors"), source)
    out = to_mlx(tmp_path / "in", tmp_path / "out", "--bits", bits, "--group-size", group_size)
    assert_quantized_as_mlx_does(source, load(out), bits, group_size)


@pytest.mark.parametrize("module", ["model.layers.1.self_attn.q_proj", "lm_head"])
def test_an_adapter_is_merged_before_quantizing(tmp_path, module):
    weights = f32_folder(tmp_path / "in")
    base = weights.get(f"{module}.weight", weights["model.embed_tokens.weight"])
    adapter = hand_made_adapter(tmp_path / "adapter", module, *base.shape)
    out = to_mlx(tmp_path / "in", tmp_path / "out", "--lora", adapter)
    weights[f"{module}.weight"] = base + 1 + 1  # rounded after each rank
    assert_quantized_as_mlx_does({name: mx.array(t) for name, t in weights.items()}, load(out), 4, 64)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (module != "lm_head")


def test_shards_index_and_threads(tmp_path):
    model = bf16_folder(tmp_path / "in")
    one = tmp_path / "one"
    one.mkdir()
    to_mlx(model, f"{one}/", "--split-max-size", "100k", "-t", 1)
    three = to_mlx(model, tmp_path / "three", "--split-max-size", "100k", "-t", 3)
    assert {p.name: p.read_bytes() for p in one.iterdir()} == {
        p.name: p.read_bytes() for p in three.iterdir()
    }
    assert_quantized_as_mlx_does(load(model), load(one), 4, 64)
    shards = sorted(one.glob("*.safetensors"))
    assert len(shards) > 3 and shards[1].name == f"model-00002-of-{len(shards):05}.safetensors"
    index = json.loads((one / "model.safetensors.index.json").read_text())
    homes = {name: path.name for path in shards for name in safe_open(path, "np").keys()}  # noqa: SIM118
    assert index["weight_map"] == homes
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in load(one).values())
    plan = ingot(
        "convert", model, "--format=mlx", "--split-max-size=100k", "--dry-run", "--json", cwd=tmp_path
    )
    assert json.loads(plan.stdout)["bytes"] == sum(path.stat().st_size for path in shards)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "one", "three"]
    assert (one / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    "name", ["llama", "llama-attention-bias", "llama-llama3", "mistral", "qwen2", "qwen3", "gpt2"]
)
def test_mlx_lm_gives_the_logits_of_transformers(tmp_path, name):
    from mlx_lm.utils import load_model

    tokens = tiny.random_tokens(40)
    expected = tiny.transformers_logits(tiny.save_model(tiny.VARIANTS[name], tmp_path / "in"), tokens)
    model, _ = load_model(to_mlx(tmp_path / "in", tmp_path / "out", "--bits", 8, "--group-size", 32))
    assert tiny.mean_kl(expected, np.array(model(mx.array([tokens]))[0])) < 0.01


def test_mlx_lm_answers_with_a_real_model(tmp_path):
    import mlx_lm

    source = hub_folder(SMOLLM2)
    out = to_mlx(source, tmp_path / "out")
    assert_quantized_as_mlx_does(load(source), load(out), 4, 64)
    model, tokenizer = mlx_lm.load(out)
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    answer = mlx_lm.generate(model, tokenizer, prompt, max_tokens=7)
    print(answer)
    assert "capital of France is Paris" in answer


def test_a_failure_leaves_nothing(tmp_path):
    model = tmp_path / "in"
    weights = f32_folder(model)
    weights["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    save_weights(model, weights)
    result = ingot("convert", model, "--format", "mlx", "-o", tmp_path / "out", status=1)
    assert "model.layers.1.mlp.up_proj.weight: holds NaN" in result.stderr
    assert "already exists" in ingot("convert", model, "--format", "mlx", "-o", model, status=1).stderr
    assert list(tmp_path.iterdir()) == [model]


def test_refusals(tmp_path):
    model = bf16_folder(tmp_path / "in")
    for options, words in [
        (["--format=mlx", "--bits=7"], "choose 2, 3, 4, 5, 6 or 8"),
        (["--format=mlx", "--group-size=48"], "choose 32, 64 or 128"),
        (["--format=mlx", "-q", "q4_0"], "use --bits"),
        (["--bits=4"], "need --format mlx"),
    ]:
        assert words in ingot("convert", model, *options, status=2, cwd=tmp_path).stderr
    source = convert(model, tmp_path / "in.gguf", "f16")
    assert "is a GGUF" in ingot("convert", source, "--format=mlx", status=1, cwd=tmp_path).stderr
