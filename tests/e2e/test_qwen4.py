"""What Qwen4 has beyond test_families.py: the n-gram table, pooled keys, MTP and merged matrices."""

import copy
import shutil

import gguf
import numpy as np
import pytest
import tiny
from cluster_support import split
from convert_support import convert, edit_json, metadata, save_weights, tensor_values
from current_llama_cpp import current_llama_cpp
from safetensors.numpy import load_file
from support import ingot, tool
from test_gguf_keys import with_keys
from test_same_bits import Family

TOKENS = tiny.random_tokens()
END = tiny.VOCABULARY - 1
TABLE = "model.layers.2.ple.ple_embedding.ngram_embedding"
MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
}
MERGED = {
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def distance(path, model, scratch, tokens=TOKENS, **options):
    ours = tiny.our_logits(path, tokens, scratch, **options)
    return np.abs(ours - tiny.transformers_logits(model, tokens)).max(-1)


def assert_same_logits(ours, other, scratch):
    assert len({tiny.our_logits(path, TOKENS, scratch).tobytes() for path in (ours, other)}) == 1


@pytest.mark.parametrize(
    "ending",
    ["block_inject_weight.weight", "input_mix_weight_up.weight", "q_layernorm.weight", "ple.key_proj.weight"],
)
def test_each_gate_counts(ending, saved, tmp_path):
    folder, _, model = saved("qwen4-exp")
    without = tiny.copy_with_feature_off(tiny.Variant("", flat=ending), folder, tmp_path / "off")
    assert distance(convert(without, tmp_path / "off.gguf", "f32"), model, tmp_path).max() > 0.02


def test_ngrams_stop_at_the_end_token_also_across_batches(saved, tmp_path):
    _, path, model = saved("qwen4-moe-tower")
    tokens = [END, 5, 6, END, END, 7, END, 8, 9, 10, 11, 0, 0, END, 0, 12]
    assert distance(path, model, tmp_path, tokens, chunk=3).max() < 1e-3


def test_a_selection_longer_than_a_span_matches_transformers(tmp_path):
    """The indexer's work on a row is cut at 2,048 positions, and the attention's at 256."""
    settings = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "indexer_budget": 256}
    variant = tiny.Variant("qwen4_text", settings | {"max_position_embeddings": 4096}, base=tiny.QWEN4)
    model = tiny.save_model(variant, tmp_path / "model")
    path = convert(tmp_path / "model", tmp_path / "f32.gguf", "f32")
    errors = distance(path, model, tmp_path, tiny.random_tokens(2100), threads=2, chunk=101)
    # Among a million scores a few are within rounding of a row's threshold, and so may go either way.
    assert (errors > 1e-3).sum() <= 2


@pytest.mark.parametrize(("cache", "bound"), [("f16", 1e-3), ("q8_0", 0.02), ("q4_0", 0.3)])
def test_a_rounded_cache_is_near_the_exact_one_wherever_a_run_of_keys_is_cut(cache, bound, saved, tmp_path):
    path = saved("qwen4")[1]
    ways = [tiny.our_logits(path, TOKENS, tmp_path, *way, cache) for way in [(1, 256), (1, 1), (3, 17)]]
    assert len({logits.tobytes() for logits in ways}) == 1
    assert 0 < tiny.mean_kl(tiny.our_logits(path, TOKENS, tmp_path), ways[0]) < bound


@pytest.fixture(scope="module")
def with_mtp(saved, tmp_path_factory):
    """A GGUF with an MTP layer, and the logits of transformers' own."""
    import torch
    from transformers.modeling_layers import MtpLayerHC

    source, _, model = saved("qwen4-exp")
    text, config, tokens = model.model, model.config, torch.tensor([TOKENS])
    mixer = text.hyper_connection_mixer
    torch.manual_seed(1)
    head = MtpLayerHC(config, type(text.layers[1]), type(mixer.hc_norm), type(mixer), 1)
    streams, given = [], {}
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.normal_(0, 0.15)
        head.mtp_block = text.layers[1]
        with (
            mixer.register_forward_pre_hook(lambda _, inputs: streams.extend(inputs)),
            head.mtp_block.register_forward_pre_hook(
                lambda _, __, named: given.update(named), with_kwargs=True
            ),
        ):
            text(tokens[:, :-1], use_cache=False)
        hidden = head(
            text.embed_tokens(tokens[:, 1:]),
            streams[0],
            given["position_embeddings"],
            given["attention_mask"],
            None,
            None,
        )
        expected = model.lm_head(hidden)[0].numpy()

    folder = shutil.copytree(source, tmp_path_factory.mktemp("mtp") / "model")
    weights = load_file(folder / "model.safetensors")
    added = {
        n.replace("model.layers.1.", "layers.0."): v.copy() for n, v in weights.items() if "layers.1." in n
    }
    for name, value in head.state_dict().items():
        module, rest = name.split(".", 1)
        if module != "mtp_block":
            added[f"{MTP_NAMES.get(module, module)}.{rest}"] = value.numpy()
    save_weights(folder, weights | {f"mtp.{name}": value for name, value in added.items()})
    return convert(folder, folder.with_name("f32.gguf"), "f32"), expected


def assert_mtp_logits(path, expected, scratch):
    tool("mtp", path, scratch / "out", *TOKENS)
    assert np.abs(np.fromfile(scratch / "out", np.float32).reshape(expected.shape) - expected).max() < 1e-3


def test_the_mtp_layer_matches_transformers(with_mtp, tmp_path):
    assert_mtp_logits(*with_mtp, tmp_path)


def test_drafts_of_the_mtp_layer_change_nothing(with_mtp):
    Family.of(with_mtp[0].with_name("model")).check_mtp_drafts()


def test_current_llama_cpp_loads_a_file_with_the_mtp_layer(with_mtp, tmp_path):
    tiny.assert_llama_cpp_agrees(with_mtp[0], tmp_path, current_llama_cpp("bin", "llama-debug"))


def test_llama_cpps_merged_matrices_change_nothing(with_mtp, tmp_path):
    ours, expected = with_mtp
    tensors = tensor_values(ours)
    for both, (first, second) in MERGED.items():
        for name in [name for name in tensors if name.endswith(f".{second}.weight")]:
            parts = tensors.pop(name.replace(second, first)), tensors.pop(name)
            tensors[name.replace(second, both)] = np.concatenate(parts)
    theirs = with_keys(ours, tmp_path / "theirs.gguf", {".ssm.sigmoid_gate": None}, tensors)
    assert_same_logits(ours, theirs, tmp_path)
    assert_mtp_logits(theirs, expected, tmp_path)


def test_older_forms_convert_and_several_mtp_layers_are_left_out_with_a_note(saved, tmp_path):
    source, ours, model = saved("qwen4-exp")
    folder = shutil.copytree(source, tmp_path / "model")
    weights = {n: v for n, v in load_file(folder / "model.safetensors").items() if ".shard_" not in n}
    weights[f"{TABLE}.weight"] = model.get_parameter(f"{TABLE}.weight").detach().numpy()
    save_weights(folder, weights | {"mtp.fc_hidden.weight": np.ones((64, 64), np.float32)})
    types = ["linear_attention", "qwen_sparse_attention", "linear_attention"]
    edit_json(folder / "config.json", layer_types=types, mtp_num_hidden_layers=2)
    assert "left out" in ingot("convert", folder, "-q", "f32", "-o", tmp_path / "out.gguf").stderr
    assert "qwen4exp.nextn_predict_layers" not in metadata(tmp_path / "out.gguf")
    assert_same_logits(ours, tmp_path / "out.gguf", tmp_path)


def test_fp8_shards_share_one_scale(saved, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    source, _, model = saved("qwen4-exp")
    folder, model = shutil.copytree(source, tmp_path / "model"), copy.deepcopy(model)
    weights, scale = load_file(folder / "model.safetensors"), 0.01
    shards = [name for name in weights if ".shard_" in name]
    assert len(shards) == 11
    weights |= {name: (weights[name] / scale).to(torch.float8_e4m3fn) for name in shards}
    save_file(weights | {f"{TABLE}.weight_scale": torch.tensor([scale])}, folder / "model.safetensors")
    table = model.get_parameter(f"{TABLE}.weight")
    table.data = (table.data / scale).to(torch.float8_e4m3fn).float() * scale
    assert distance(convert(folder, tmp_path / "f32.gguf", "f32"), model, tmp_path).max() < 1e-3


@pytest.mark.parametrize(
    ("missing", "words"),
    [("shard_4.weight", "not within the table"), ("ngram_heads_offsets", "ngram_heads_offsets, of 2 I64")],
)
def test_a_checkpoint_without_part_of_its_table_is_refused(missing, words, saved, tmp_path):
    folder = shutil.copytree(saved("qwen4-exp")[0], tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_weights(folder, {name: value for name, value in weights.items() if not name.endswith(missing)})
    assert words in ingot("convert", folder, "-o", tmp_path / "out.gguf", status=1).stderr


def test_only_the_stage_with_its_layer_holds_the_table(saved, tmp_path):
    split(saved("qwen4-exp")[1], tmp_path / "stages", 2)
    stages = [{t.name for t in gguf.GGUFReader(p).tensors} for p in sorted(tmp_path.glob("**/stage-*.gguf"))]
    assert ["per_layer_token_embd.weight" in names for names in stages] == [False, True]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ple_layer_ids": [1, 3]}, "ple_layer_ids"),
        ({"ple_embed_dim": 63}, "ple_embed_dim"),
        ({"ngram_size": 17}, "tokens in an n-gram"),
        ({"eos_token_id": None}, "eos_token_id"),
        ({"hc_count": 10**9}, "residual streams"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_compress_ratio": 17}, "compress ratio"),
        ({"indexer_head_dim": 16}, "rotated part"),
        ({"output_gate_type": "tanh"}, "output_gate_type"),
    ],
)
def test_a_variant_that_we_lack_is_refused_from_its_config_alone(changes, words, saved, tmp_path):
    shutil.copy(saved("qwen4-exp")[0] / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    assert words in ingot("convert", tmp_path, "-o", tmp_path / "out.gguf", status=1).stderr


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        (".ple.layers", [0, 2], "ple.layers"),
        (".ple.ngram_size", 9, "tokens in an n-gram"),
        (".ple.head_offsets", [0], "ple.head_offsets"),
        (".ple.head_offsets", [0, 1000], "not within the table"),
        (".ple.head_vocab_sizes", [0, 5], "not within the table"),
        (".attention.compress_ratios", [0, 0, 0], "compress ratio"),
        (".pooling_type", 3, "embeddings and scores are not supported"),
    ],
)
def test_a_file_with_impossible_keys_is_refused(key, value, words, saved, tmp_path):
    path = with_keys(saved("qwen4-exp")[1], tmp_path / "bad.gguf", {key: value})
    assert words in ingot("run", path, "--raw", "-p", "a", status=1).stderr
