"""Families whose residual or attention is unusual keep their bits when they are split into stages."""

import pytest
import tiny
from cluster_support import Job, needs_mpi, split
from convert_support import convert
from serving import Server, answers, random_tokens

pytestmark = needs_mpi

REQUEST = {"prompt": random_tokens(0, 100), "seed": 1, "max_tokens": 8, "ignore_eos": True, "logprobs": 5}


@pytest.mark.parametrize(
    "name",
    [
        "granite4-moe",
        "smollm3",
        "ministral3",
        "muse-glimmer",
        "gpt-oss",
        "glm-dsa",
        "qwen4-exp",
        "deepseek-v4-odd",
    ],
)
def test_two_stages_give_the_same_bits(name, tmp_path):
    tiny.save_model(tiny.VARIANTS[name], tmp_path / "source")
    model = convert(tmp_path / "source", tmp_path / "model.gguf", "q8_0")
    split(model, tmp_path / "stages", 2)
    with Server(model) as whole, Job(2, tmp_path / "stages") as job:
        assert answers(job.complete(**REQUEST)) == answers(whole.complete(**REQUEST))
