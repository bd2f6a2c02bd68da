"""What the large mixtures have beyond test_families.py: their released storage, MTP layers and caches."""

import copy
import json
import shutil

import gguf
import numpy as np
import pytest
import tiny
from cluster_support import split
from convert_support import convert, edit_json, save_weights
from safetensors.numpy import load_file
from serving import Server, random_tokens
from support import ROOT, ingot, tool
from test_same_bits import Family

TOKENS = tiny.random_tokens()


def test_gpt_oss_keeps_its_mxfp4_codes_and_clamps_its_gate(saved, tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, _, model = saved("gpt-oss")
    folder, model = shutil.copytree(source, tmp_path / "model"), copy.deepcopy(model)
    weights, dice = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = dice.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        least = 124 if "gate_up" in name else 116  # so that many gates pass the limit
        scales = dice.integers(least, least + 2, blocks.shape[:3], np.uint8)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
        model.get_parameter(name).data = decoded
    save_weights(folder, weights)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})

    exact = convert(folder, tmp_path / "f32.gguf", "f32")
    ours = tiny.our_logits(exact, TOKENS, tmp_path)
    assert np.abs(ours - tiny.transformers_logits(model, TOKENS)).max() < 1e-3
    for layer in model.model.layers:
        layer.mlp.experts.limit = 100
    assert np.abs(ours - tiny.transformers_logits(model, TOKENS)).max() > 0.02

    ingot("convert", folder, "-o", tmp_path / "default.gguf")
    values = {t.name: t.data for t in gguf.GGUFReader(exact).tensors}
    experts = [t for t in gguf.GGUFReader(tmp_path / "default.gguf").tensors if "_exps.weight" in t.name]
    assert [t.tensor_type.name for t in experts] == ["MXFP4"] * 6
    for t in experts:
        np.testing.assert_array_equal(gguf.dequantize(t.data, t.tensor_type), values[t.name])


def test_deepseek_is_read_from_fp8_blocks_that_cut_across_its_heads(saved, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    source, _, model = saved("deepseek-v32")
    folder, model = shutil.copytree(source, tmp_path / "model"), copy.deepcopy(model)
    weights, block = load_file(folder / "model.safetensors"), 48
    torch.manual_seed(0)
    for name in [name for name, value in weights.items() if "self_attn" in name and value.ndim == 2]:
        rows, columns = weights[name].shape
        scales = torch.rand(-(-rows // block), -(-columns // block)) / 100 + 0.01
        spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
        codes = (weights[name] / spread).to(torch.float8_e4m3fn)
        weights |= {name: codes, f"{name}_scale_inv": scales}
        model.get_parameter(name).data = codes.float() * spread
    save_file(weights, folder / "model.safetensors")
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [block, block]}
    edit_json(folder / "config.json", quantization_config=method)
    ours = tiny.our_logits(convert(folder, tmp_path / "f32.gguf", "f32"), TOKENS, tmp_path)
    assert np.abs(ours - tiny.transformers_logits(model, TOKENS)).max() < 1e-3


def test_kimis_text_model_is_read_from_its_wrapper(saved, tmp_path):
    source, path, _ = saved("deepseek-v3")
    folder = shutil.copytree(source, tmp_path / "model")
    weights = {f"language_model.{key}": v for key, v in load_file(folder / "model.safetensors").items()}
    towers = "vision_tower.patch_embed.proj.bias", "mm_projector.pre_norm.weight"
    save_weights(folder, weights | {name: np.ones(8, np.float32) for name in towers})
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    wrapper = {"model_type": "kimi_k25", "text_config": text, "vision_config": {"patch_size": 14}}
    (folder / "config.json").write_text(json.dumps(wrapper))
    ours = tiny.our_logits(convert(folder, tmp_path / "f32.gguf", "f32"), TOKENS, tmp_path)
    assert ours.tobytes() == tiny.our_logits(path, TOKENS, tmp_path).tobytes()
    edit_json(folder / "config.json", text_config=text | {"quantization_config": {"quant_method": "hqq"}})
    assert "hqq" in ingot("convert", folder, "--dry-run", status=1).stderr


def test_a_stack_of_heads_is_not_taken_for_experts(saved, tmp_path):
    tensors = gguf.GGUFReader(convert(saved("deepseek-v3")[0], tmp_path / "out.gguf", "mxfp4_moe")).tensors
    stacks = {t.name.split(".")[2]: t.tensor_type.name for t in tensors if len(t.shape) == 3}
    experts = {f"ffn_{part}_exps": "MXFP4" for part in ["gate", "up", "down"]}
    assert stacks == experts | {"attn_k_b": "Q8_0", "attn_v_b": "Q8_0"}


def test_a_split_for_speed_counts_every_head(tmp_path):
    """The output matrix is less work than a layer, but more than a layer without its stacks of heads."""
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 5400}
    tiny.save_model(tiny.Variant("deepseek_v3", sizes, base=tiny.LATENT), tmp_path / "model")
    path = convert(tmp_path / "model", tmp_path / "f32.gguf", "f32")
    stages = split(path, tmp_path / "stages", 2, "--balance", "speed")
    assert [stage["layer_range"] for stage in stages] == [[0, 2], [2, 4]]


@pytest.mark.parametrize("name", ["glm4-moe", "deepseek-v3", "deepseek-v32"])
def test_the_layer_after_the_last_predicts_the_token_after_the_next(name, saved, tmp_path):
    """transformers' own layer and norms are the reference, joined as the DeepSeek-V3 report describes."""
    import torch

    source, _, model = saved(name)
    text, width, count = model.model, model.config.hidden_size, model.config.num_hidden_layers
    torch.manual_seed(1)
    norms = {key: type(text.norm)(width, model.config.rms_norm_eps) for key in ["enorm", "hnorm", "norm"]}
    head = torch.nn.ModuleDict(norms | {"eh_proj": torch.nn.Linear(2 * width, width, bias=False)})
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.normal_(parameter.ndim == 1, 0.15)
        tokens, rows = torch.tensor([TOKENS]), len(TOKENS) - 1
        embedded = head.enorm(text.embed_tokens(tokens[:, 1:]))
        given = {}  # the mask and the angles, whose form depends on the family
        with text.layers[1].register_forward_pre_hook(
            lambda _, __, named: given.update(named), with_kwargs=True
        ):
            before = text(tokens[:, :-1], use_cache=False)[0]
        hidden = text.layers[1](head.eh_proj(torch.cat([embedded, head.hnorm(before)], -1)), **given)
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        expected = model.lm_head(head.norm(hidden))[0].numpy()

    folder = shutil.copytree(source, tmp_path / "model")
    weights, prefix = load_file(folder / "model.safetensors"), "model.layers.1."
    added = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    added |= {key: value.numpy() for key, value in head.state_dict().items()}
    added["shared_head.norm.weight"] = added.pop("norm.weight")
    added["shared_head.head.weight"] = weights["lm_head.weight"]
    added["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    save_weights(folder, weights | {f"model.layers.{count}.{key}": v.copy() for key, v in added.items()})
    tool("mtp", convert(folder, tmp_path / "f32.gguf", "f32"), tmp_path / "out", *TOKENS)
    assert np.abs(np.fromfile(tmp_path / "out", np.float32).reshape(rows, -1) - expected).max() < 1e-3
    if name == "deepseek-v32":
        Family.of(folder).check_mtp_drafts()
    if name == "glm4-moe":  # 9222 knows no such layer in DeepSeek's architecture
        tiny.assert_llama_cpp_agrees(tmp_path / "f32.gguf", tmp_path)


def test_an_mtp_layer_that_no_importance_matrix_covers_gets_a_type_that_needs_none(tmp_path):
    folder, settings = tmp_path / "model", {"hidden_size": 256, "num_hidden_layers": 1, "head_dim": 32}
    tiny.save_model(
        tiny.Variant("glm4_moe", settings | {"first_k_dense_replace": 0}, base=tiny.DEEPSEEK_MOE), folder
    )
    weights = load_file(folder / "model.safetensors")
    added = {
        name.replace("layers.0.", "layers.1."): value.copy()
        for name, value in weights.items()
        if "layers.0." in name
    }
    added |= {
        f"model.layers.1.{name}.weight": np.ones(256, np.float32)
        for name in ["enorm", "hnorm", "shared_head.norm"]
    }
    added["model.layers.1.eh_proj.weight"] = np.eye(256, 512, dtype=np.float32)
    save_weights(folder, weights | added)
    ingot(
        "imatrix",
        folder,
        "-f",
        ROOT / "bench" / "chat.txt",
        "-c",
        128,
        "--chunks",
        2,
        "-o",
        tmp_path / "i.gguf",
    )
    path = convert(folder, tmp_path / "out.gguf", "iq2_xs", "--imatrix", tmp_path / "i.gguf")
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(path).tensors}
    assert [types[f"blk.{layer}.ffn_up_exps.weight"] for layer in (0, 1)] == ["IQ2_XS", "Q2_K"]


def test_a_selection_longer_than_a_span_matches_transformers(tmp_path):
    """The indexer's work on a row is cut at 2,048 positions, and the attention's at 256."""
    settings = {"num_hidden_layers": 1, "index_topk": 300, "max_position_embeddings": 4096}
    model = tiny.save_model(tiny.Variant("glm_moe_dsa", settings, base=tiny.INDEXED), tmp_path / "model")
    path, tokens = convert(tmp_path / "model", tmp_path / "f32.gguf", "f32"), tiny.random_tokens(2200)
    ours = tiny.our_logits(path, tokens, tmp_path, threads=2, chunk=100)
    errors = np.abs(ours - tiny.transformers_logits(model, tokens)).max(-1)
    # Among millions of scores a few are within rounding of a row's threshold, and so may go either way.
    assert (errors > 1e-3).sum() <= 2


@pytest.mark.parametrize("cache", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3", "glm-dsa", "deepseek-v4"])
def test_a_rounded_cache_is_near_the_exact_one_and_has_the_same_bits_however_it_is_cut(
    name, cache, saved, tmp_path
):
    path, tokens = saved(name)[1], tiny.random_tokens(256)
    ways = [tiny.our_logits(path, tokens, tmp_path, *way, cache) for way in [(1, 256), (1, 1), (3, 17)]]
    assert len({logits.tobytes() for logits in ways}) == 1
    bound = {"f16": 1e-3, "q8_0": 0.02, "q4_0": 0.3}[cache]
    assert 0 < tiny.mean_kl(tiny.our_logits(path, tokens, tmp_path), ways[0]) < bound


@pytest.mark.parametrize(("name", "indexers"), [("deepseek-v3", 0), ("deepseek-v32", 3), ("glm-dsa", 2)])
def test_a_position_caches_one_latent_key_a_layer(name, indexers, saved):
    """A key of 64 + 16 values is padded to 96. DeepSeek's own 512 + 64 need no padding."""
    report = json.loads(ingot("info", saved(name)[1], "-c", 256, "--json").stdout)
    assert report["memory"]["cache_bytes"] == 256 * 2 * (3 * 96 + indexers * 64)


def test_calibration_spares_the_indexer_that_its_passages_never_use(tmp_path):
    tiny.save_model(tiny.Variant("glm_moe_dsa", {"index_topk": 2048}, base=tiny.INDEXED), tmp_path / "model")
    size = convert(tmp_path / "model", tmp_path / "plain.gguf", "q8_0").stat().st_size * 9 // 10
    corpus = "--corpus", ROOT / "bench" / "chat.txt", "--calibration-tokens", 1024
    ingot("convert", tmp_path / "model", "--size", size, *corpus, "-o", tmp_path / "out.gguf")
    tensors = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    assert {t.tensor_type.name for t in tensors if "indexer" in t.name and "norm" not in t.name} == {"Q8_0"}


@pytest.mark.parametrize("cache", ["f16", "q4_0"])
@pytest.mark.parametrize("name", ["glm-dsa", "qwen4-exp", "deepseek-v4"])
def test_a_saved_indexed_page_holds_nothing_of_another_salt(name, cache, saved, tmp_path):
    def states(folder, *requests):
        flags = "-c", 128, "--pool-tokens", 128, "--kv-type", cache, "--cache-dir", tmp_path / folder
        with Server(saved(name)[1], *flags, "--no-speculation") as server:
            for salt, size in requests:
                server.complete(random_tokens(size, size), max_tokens=1, cache_salt=salt)
        return {path.name: path.read_bytes() for path in (tmp_path / folder).glob("states/*.state")}

    by_itself = states("alone", ("ours", 70))
    assert by_itself and by_itself.items() < states("after", ("theirs", 127), ("ours", 70)).items()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gpt-oss", {"swiglu_limit": 10}, "swiglu_limit"),
        ("glm4-moe", {"n_group": 5}, "12 experts cannot form 5"),
        ("glm4-moe", {"topk_group": 5}, "expert groups a token"),
        ("glm4-moe", {"topk_group": 1, "num_experts_per_tok": 4}, "experts a token"),
        ("glm4-moe", {"n_shared_experts": 10**9}, "shared experts"),
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek-v3", {"kv_lora_rank": 48}, "multiple of 32"),
        ("deepseek-v3", {"qk_nope_head_dim": 2**31 - 1}, "qk_nope_head_dim"),
        ("glm4-moe-lite", {"mlp_layer_types": ["sparse", "dense", "sparse"]}, "sparse for layer 1"),
        ("deepseek-v32", {"q_lora_rank": None}, "rank of the queries"),
        ("deepseek-v32", {"index_head_dim": 8}, "rotated part"),
        ("glm-dsa", {"indexer_types": ["shared"] * 3}, "first layer must have an indexer"),
        ("glm-dsa", {"indexer_types": ["full"]}, "for layer 1"),
        ("qwen3-next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3-next", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_variant_that_we_lack_is_refused_from_its_config_alone(name, changes, words, saved, tmp_path):
    shutil.copy(saved(name)[0] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert words in ingot("convert", tmp_path, "-o", tmp_path / "out.gguf", status=1).stderr


@pytest.mark.parametrize(
    "spelling", [{"index_topk_pattern": "FSF"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}]
)
def test_each_spelling_of_the_shared_indexers_gives_the_same_model(spelling, saved, tmp_path):
    source, path, _ = saved("glm-dsa")
    folder = shutil.copytree(source, tmp_path / "model")
    edit_json(folder / "config.json", indexer_types=None, **spelling)
    ours = tiny.our_logits(convert(folder, tmp_path / "f32.gguf", "f32"), TOKENS, tmp_path)
    assert ours.tobytes() == tiny.our_logits(path, TOKENS, tmp_path).tobytes()
