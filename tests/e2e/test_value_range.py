"""On the CPU, NaN or a value past the KV cache's range makes the logits NaN, which fails the request."""

import shutil

import numpy as np
import pytest
import tiny
from convert_support import convert, f32_folder, save_weights
from gguf import GGUFReader
from serving import COMPLETIONS, Server

TOKENS = list(range(10, 50))
LATE = 33  # the position of the only token that overflows
CACHES = ["f16", "q8_0", "q4_0", "f32"]
TIERS = [{}, {"INGOT_ISA": "c"}]


@pytest.mark.parametrize("quant", ["f32", "q8_0"])
def test_nan_in_any_matrix_reaches_the_logits(tmp_path, quant):
    f32_folder(tmp_path / "model", num_hidden_layers=1)
    sound = convert(tmp_path / "model", tmp_path / "sound.gguf", quant)
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        damaged = shutil.copy(sound, tmp_path / "damaged.gguf")
        matrix = next(t for t in GGUFReader(damaged, "r+").tensors if t.name == f"blk.0.{name}.weight")
        matrix.data.view(np.uint8)[5, :4] = 255
        for cache in CACHES:
            for tier in TIERS:
                logits = tiny.our_logits(damaged, TOKENS[:3], tmp_path, cache=cache, env=tier)
                assert np.isnan(logits).all(), (name, cache, tier)


@pytest.mark.parametrize("part", ["k", "v"])
def test_a_value_past_the_caches_range_fails_the_rows_that_see_it(tmp_path, part):
    weights = f32_folder(tmp_path / "model", num_hidden_layers=1)
    embedding = weights["model.embed_tokens.weight"]
    embedding[:, 0] = np.arange(len(embedding)) == TOKENS[LATE]
    weights["model.layers.0.input_layernorm.weight"][0] = 1
    weights[f"model.layers.0.self_attn.{part}_proj.weight"][5, 0] = 1e8
    save_weights(tmp_path / "model", weights)
    model = convert(tmp_path / "model", tmp_path / "m.gguf", "f32")
    assert np.isfinite(tiny.our_logits(model, TOKENS, tmp_path, cache="f32")).all()
    for cache in CACHES[:-1]:
        for tier in TIERS:
            before = tiny.our_logits(model, TOKENS[:LATE], tmp_path, cache=cache, env=tier)
            for chunk in (1, 256):
                logits = tiny.our_logits(model, TOKENS, tmp_path, chunk=chunk, cache=cache, env=tier)
                assert np.array_equal(logits[:LATE], before) and np.isnan(logits[LATE:]).all(), (cache, tier)
    with Server(model, "--device", "cpu") as server:
        reply = server.post(COMPLETIONS, {"prompt": TOKENS, "max_tokens": 1})
        assert reply.status == 500 and b"--kv-type f32" in reply.data
        server.complete(prompt=TOKENS[:LATE], max_tokens=1)
