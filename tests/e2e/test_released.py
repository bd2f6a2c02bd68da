"""The large families at their released sizes, without their weights."""

import json
import math
import os

import pytest
from released import RELEASES, VALUE_BYTES, write_hollow_checkpoint
from support import ingot

QUICK = "gpt-oss-20b", "GLM-4.7-Flash", "Qwen3.8-Flash-Next"


@pytest.mark.parametrize("name", RELEASES)
def test_a_released_config_gives_the_published_size(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RELEASES[name].config))
    report = json.loads(ingot("info", tmp_path, "--json").stdout)
    assert report["parameters"] / 1e9 == pytest.approx(RELEASES[name].billions, rel=RELEASES[name].rounded)


@pytest.mark.parametrize("name", [name for name, release in RELEASES.items() if release.tensors])
def test_every_released_tensor_has_a_place_in_the_plan(name, tmp_path):
    if name not in QUICK and os.environ.get("INGOT_TRAINED") != "1":
        pytest.skip("opt-in: INGOT_TRAINED=1 plans checkpoints of up to 208,000 tensors")
    release = RELEASES[name]
    tensors = release.tensors()
    if release.listed:
        assert (len(tensors), sum(math.prod(tensor[1]) for tensor in tensors.values())) == release.listed
    if release.listed_bytes:
        stored = sum(VALUE_BYTES[dtype] * math.prod(shape) for dtype, shape in tensors.values())
        assert (len(tensors), stored) == release.listed_bytes
    write_hollow_checkpoint(tmp_path, release.config, tensors)
    try:
        plan = ingot("convert", tmp_path, "--dry-run", timeout=600).stdout
    finally:
        (tmp_path / "model.safetensors").unlink()  # a tool that copies it would fill the hole
    kinds = {"gpt-oss-20b": "mxfp4", "Kimi-K2.5": "q4_0", "DeepSeek-V4-Flash": "mxfp4"}
    lines = [line.lower().split() for line in plan.splitlines() if "ffn_up_exps.weight" in line]
    assert lines and all(kinds.get(name, "q4_k") in line for line in lines)
