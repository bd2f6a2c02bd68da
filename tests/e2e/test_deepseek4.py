"""What DeepSeek V4 has beyond test_families.py: compressors, hash routing, the released form and prompts."""

import copy
import json
import shutil

import gguf
import numpy as np
import pytest
import template_cases
import tiny
from convert_support import (
    assert_same_tensors,
    convert,
    edit_json,
    metadata,
    save_weights,
    stored_tensors,
    supplied_template,
)
from current_llama_cpp import current_llama_cpp
from safetensors.numpy import load_file
from serving import Server
from support import ROOT, ingot, outside_data, tool
from test_gguf_keys import with_keys
from test_same_bits import Family
from test_template import SPECIAL_TOKENS, prompt_or_none

TOKENS = tiny.random_tokens()
RELEASED_NAMES = {"embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}


def distance(path, model, scratch, tokens=TOKENS, **options):
    ours = tiny.our_logits(path, tokens, scratch, **options)
    return np.abs(ours - tiny.transformers_logits(model, tokens)).max()


def released_name(name):
    for saved_part, released_part in RELEASED_NAMES.items():
        name = name.replace(saved_part, released_part)
    return name.removeprefix("model.")


def stored_values(path):
    return {t.name: t.data for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    "change",
    [
        {"flat": "attn.compressor.ape"},
        {"flat": "indexer.compressor.ape"},
        {"flat": "2.attn.compressor.wgate.weight"},
        {"flat": "attn_sink"},
        {"flat": "tid2eid"},
        {"flat": "gate.bias"},
        {"flat": "hc_ffn_fn"},
        {"flat": "hc_head.hc_base"},
        {"off": {"sliding_window": 21}},
        {"off": {"rope_parameters": None}},
    ],
    ids=str,
)
def test_each_feature_counts(change, saved, tmp_path):
    folder, _, model = saved("deepseek-v4")
    without = tiny.copy_with_feature_off(tiny.Variant("", **change), folder, tmp_path / "off")
    assert distance(convert(without, tmp_path / "off.gguf", "f32"), model, tmp_path) > 0.02


@pytest.mark.parametrize("part", ["experts", "shared_experts"])
def test_the_swiglu_reaches_its_limit(part, saved, tmp_path):
    _, path, model = saved("deepseek-v4")
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        getattr(layer.mlp, part).limit = 100
    assert distance(path, model, tmp_path) > 0.02


def test_several_heavy_runs_and_turns_of_both_rings_however_they_are_cut(saved, tmp_path):
    """One batch is longer than either ring."""
    _, path, model = saved("deepseek-v4")
    tokens = tiny.random_tokens(530)
    assert distance(path, model, tmp_path, tokens, chunk=400) < 1e-3
    ways = [(1, 400), (1, 1), (3, 67)]
    assert len({tiny.our_logits(path, tokens, tmp_path, *way).tobytes() for way in ways}) == 1


def test_a_position_caches_a_quarter_of_an_entry_or_less(saved):
    """A page has 16 entries in a layer with an indexer, and room for one in a heavily compressed layer."""
    sizes = [
        json.loads(ingot("info", saved("deepseek-v4")[1], "-c", context, "--json").stdout)["memory"]
        for context in (256, 256 + 640)
    ]
    assert sizes[1]["cache_bytes"] - sizes[0]["cache_bytes"] == 10 * 2 * (2 * 16 * (96 + 64) + 96)


def test_the_released_form_is_read_and_keeps_its_mxfp4_codes(saved, tmp_path):
    """It has DeepSeek's own names, the older config keys, FP8 blocks with E8M0 scales, and FP4 experts."""
    import torch
    from safetensors.torch import load_file, save_file

    source = saved("deepseek-v4")[0]
    plain, packed = (shutil.copytree(source, tmp_path / name) for name in ("plain", "packed"))
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels, values, stored = torch.cat([levels, -levels]), load_file(source / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, value in values.items():
        stored[released_name(name)] = value
        if ".experts." in name:
            codes = torch.randint(16, value.shape, dtype=torch.uint8)
            scales = torch.randint(121, 124, (len(value), value.shape[1] // 32), dtype=torch.uint8)
            values[name] = levels[codes.long()] * (2.0 ** (scales - 127.0)).repeat_interleave(32, 1)
            codes = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
        elif any(part in name for part in (".wq_", ".wo_", "attn.wkv", "shared_experts")):
            scales = torch.randint(119, 122, [-(-size // 48) for size in value.shape], dtype=torch.uint8)
            spread = (2.0 ** (scales - 127.0)).repeat_interleave(48, 0).repeat_interleave(48, 1)
            spread = spread[: len(value), : value.shape[1]]
            codes = (value / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            values[name] = codes.float() * spread
        else:
            continue
        stem = released_name(name).removesuffix("weight")
        stored |= {f"{stem}weight": codes, f"{stem}scale": scales.view(torch.float8_e8m0fnu)}
    save_file(values, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    config = {key: value for key, value in tiny.COMPRESSED.items() if key != "rope_parameters"}
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    config |= {"model_type": "deepseek_v4", "vocab_size": tiny.VOCABULARY, "rope_scaling": scaling}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    (packed / "config.json").write_text(json.dumps(config))

    paths = [convert(folder, folder / "f32.gguf", "f32") for folder in (plain, packed)]
    assert len({tiny.our_logits(path, TOKENS, tmp_path).tobytes() for path in paths}) == 1
    ingot("convert", packed, "-o", tmp_path / "default.gguf")
    experts = [t for t in gguf.GGUFReader(tmp_path / "default.gguf").tensors if "_exps.weight" in t.name]
    assert [t.tensor_type.name for t in experts] == ["MXFP4"] * 12
    exact = stored_values(paths[0])
    for t in experts:
        np.testing.assert_array_equal(gguf.dequantize(t.data, t.tensor_type), exact[t.name])


def test_llama_cpps_form_of_the_output_groups_and_limits_changes_nothing(saved, tmp_path):
    ours = saved("deepseek-v4")[1]
    tensors = stored_values(ours)
    tensors |= {name: v.reshape(-1, v.shape[-1]) for name, v in tensors.items() if "attn_output_a" in name}
    keys = {".swiglu_clamp_exp": [10.0] * 4, ".swiglu_clamp_shexp": [10.0] * 4, ".feed_forward_length": None}
    theirs = with_keys(ours, tmp_path / "theirs.gguf", keys | {".rope.scaling.attn_factor": None}, tensors)
    assert len({tiny.our_logits(path, TOKENS, tmp_path).tobytes() for path in (ours, theirs)}) == 1
    ingot(
        "imatrix",
        theirs,
        "-f",
        ROOT / "bench" / "chat.txt",
        "-c",
        128,
        "--chunks",
        1,
        "-o",
        tmp_path / "i.gguf",
    )
    quantized = (
        convert(p, tmp_path / f"q-{p.name}", "q4_0", "--imatrix", tmp_path / "i.gguf") for p in (ours, theirs)
    )
    assert_same_tensors(*map(stored_tensors, quantized))


@pytest.fixture(scope="module")
def with_mtp(saved, tmp_path_factory):
    """A checkpoint with an MTP layer, and that layer's logits. transformers' own layer and norms are the
    reference, joined as in llama.cpp."""
    import torch

    source, _, model = saved("deepseek-v4")
    text, width, rows = model.model, model.config.hidden_size, len(TOKENS) - 1
    torch.manual_seed(1)
    parts = {key: type(text.norm)(width, model.config.rms_norm_eps) for key in ["enorm", "hnorm", "norm"]}
    parts |= {key: torch.nn.Linear(width, width, bias=False) for key in ["e_proj", "h_proj"]}
    head = torch.nn.ModuleDict(parts | {"hc_head": type(text.hc_head)(model.config)})
    layer = copy.deepcopy(text.layers[0])  # one without a compressor, and with a later one's router
    layer.mlp = text.layers[3].mlp
    streams, tokens, positions = [], torch.tensor([TOKENS]), torch.arange(rows)[None]
    with torch.no_grad(), text.hc_head.register_forward_pre_hook(lambda _, given: streams.extend(given)):
        for parameter in head.parameters():
            parameter.normal_(parameter.ndim == 1, 0.15)
        text(tokens[:, :-1])
        embedded = head.e_proj(head.enorm(text.embed_tokens(tokens[:, 1:])))
        hidden = head.h_proj(head.hnorm(streams[0])) + embedded[:, :, None]
        unseen = torch.full((rows, rows), -1e9)
        hidden = layer(
            hidden,
            attention_mask={"sliding_attention": unseen.triu(1) + unseen.tril(-model.config.sliding_window)},
            position_embeddings={"main": text.rotary_emb(hidden, positions, "main")},
        )
        expected = model.lm_head(head.norm(head.hc_head(hidden)))[0].numpy()

    folder = shutil.copytree(source, tmp_path_factory.mktemp("mtp") / "model")
    weights = {released_name(name): value for name, value in load_file(folder / "model.safetensors").items()}
    added = {released_name(name): value.numpy() for name, value in head.state_dict().items()}
    for name, value in weights.items():
        if name.startswith("layers.3." if ".ffn." in name else "layers.0."):
            added[name.split(".", 2)[2]] = value.copy()
    save_weights(folder, weights | {f"mtp.0.{name}": value for name, value in added.items()})
    return folder, convert(folder, folder.with_name("f32.gguf"), "f32"), expected


def test_the_mtp_layer_reads_every_stream(with_mtp, tmp_path):
    _, path, expected = with_mtp
    tool("mtp", path, tmp_path / "out", *TOKENS)
    assert np.abs(np.fromfile(tmp_path / "out", np.float32).reshape(expected.shape) - expected).max() < 1e-3
    damaged = with_keys(
        path,
        tmp_path / "bad.gguf",
        {"ingot.tensor.blk.4.nextn.hc_head_base.weight": [1.0]},
        stored_values(path),
    )
    assert "hc_head_base" in ingot("run", damaged, "--raw", "-p", "a", status=1).stderr


def test_current_llama_cpp_loads_a_file_with_the_mtp_layer(with_mtp, tmp_path):
    tiny.assert_llama_cpp_agrees(with_mtp[1], tmp_path, current_llama_cpp("bin", "llama-debug"))


def test_drafts_of_the_mtp_layer_change_nothing(with_mtp):
    Family.of(with_mtp[0]).check_mtp_drafts()


def test_a_dspark_drafter_is_left_out_with_a_note(saved, tmp_path):
    folder = shutil.copytree(saved("deepseek-v4")[0], tmp_path / "model")
    drafter = {f"mtp.{n}.main_proj.weight": np.ones((64, 64), np.float32) for n in range(3)}
    save_weights(folder, load_file(folder / "model.safetensors") | drafter)
    edit_json(folder / "config.json", dspark_block_size=5)
    assert "left out" in ingot("convert", folder, "-q", "f32", "-o", tmp_path / "out.gguf").stderr
    assert "deepseek4.nextn_predict_layers" not in metadata(tmp_path / "out.gguf")


def test_a_route_to_an_expert_that_does_not_exist_is_refused(saved, tmp_path):
    source, ours, _ = saved("deepseek-v4")
    folder = shutil.copytree(source, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.ffn.gate.tid2eid"][7, 2] = 12
    save_weights(folder, weights)
    assert "names expert 12 of 12" in ingot("convert", folder, "--dry-run", status=1).stderr
    tensors = stored_values(ours) | {"blk.0.ffn_gate_tid2eid.weight": np.full((320, 3), -1, np.int32)}
    path = with_keys(ours, tmp_path / "bad.gguf", {}, tensors)
    assert "names expert -1 of 12" in ingot("run", path, "--raw", "-p", "a", status=1).stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "deepseek_v41"}, "'deepseek_v41' is not supported"),
        ({"vision_n_layers": 32}, "vision_n_layers"),
        ({"swiglu_limit": 7}, "swiglu_limit"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"layer_types": None, "compress_ratios": [0, 4, 2, 4]}, "for layer 2"),
        ({"compress_rates": {"heavily_compressed_attention": 64}}, "compress_rates"),
        ({"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]}, "only the first may be hash_moe"),
        ({"rope_parameters": {"main": {}, "compress": tiny.YARN}}, "attention_factor"),
        ({"o_groups": 3}, "output groups"),
        ({"num_key_value_heads": 2}, "key-value heads"),
        ({"index_head_dim": 8}, "rotated part"),
        ({"hc_sinkhorn_iters": 0}, "Sinkhorn"),
    ],
)
def test_a_variant_that_we_lack_is_refused_from_its_config_alone(changes, words, saved, tmp_path):
    shutil.copy(saved("deepseek-v4")[0] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert words in ingot("convert", tmp_path, "-o", tmp_path / "out.gguf", status=1).stderr


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        (".swiglu_clamp_shexp", [10.0, 10.0, 0.0, 10.0], "swiglu_clamp_shexp"),
        (".attention.compress_ratios", [0, 4, 64, 4], "compress ratio of 64"),
        (".attention.output_group_count", 0, "output groups"),
        (".attention.compress_rope_freq_base", 0.5, "rope settings"),
    ],
)
def test_a_file_with_impossible_keys_is_refused(key, value, words, saved, tmp_path):
    ours = saved("deepseek-v4")[1]
    path = with_keys(ours, tmp_path / "bad.gguf", {key: value}, stored_values(ours))
    assert words in ingot("run", path, "--raw", "-p", "a", status=1).stderr


@pytest.mark.parametrize("name", ["deepseek-v4", "deepseek-v32"])
def test_a_checkpoint_without_a_template_gets_the_prompts_of_llama_cpps(name, saved, tmp_path):
    """llama.cpp's V3.2 opens a thought before it closes it, which DeepSeek's encoder does not."""
    if name == "deepseek-v4":
        theirs = outside_data("templates", "deepseek-ai-DeepSeek-V4.jinja")
    else:
        theirs = current_llama_cpp("templates", "deepseek-ai-DeepSeek-V3.2.jinja")
    ours, compared = supplied_template(saved(name)[0], tmp_path), 0
    for index, (label, request) in enumerate(template_cases.requests()):
        request = {
            "enable_thinking": index % 3 > 0,
            "reasoning_effort": ["max", "high"][index % 2],
            **request,
        }
        expected = prompt_or_none(theirs, request | SPECIAL_TOKENS)
        # V3.2's also leaves out a blank line in a call without arguments. Both drop unknown roles' messages.
        if expected is None or "unknown role" in label or (name == "deepseek-v32" and "two calls" in label):
            continue
        if expected.endswith("<think></think>") and request["add_generation_prompt"]:
            expected = expected.removesuffix("<think></think>") + "</think>"
        assert prompt_or_none(ours, request | SPECIAL_TOKENS) == expected, label
        compared += 1
    assert compared > 40


def test_the_server_finds_thinking_and_effort_in_the_supplied_template(saved, tmp_path):
    template = supplied_template(saved("deepseek-v4")[0], tmp_path)
    with Server(saved("deepseek-v4")[1], "--chat-template-file", template) as server:
        replies = [
            server.chat([{"role": "user", "content": "Hi"}], max_tokens=3, seed=1, reasoning_effort=effort)
            for effort in ("none", "high", "max")
        ]
    assert [bool(r["choices"][0]["message"].get("reasoning_content")) for r in replies] == [False, True, True]
    assert replies[2]["usage"]["prompt_tokens"] > replies[1]["usage"]["prompt_tokens"] + 100
