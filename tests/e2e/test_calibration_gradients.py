"""Calibration's own forward and backward passes, against transformers and torch's autograd."""

import copy
import re

import numpy as np
import pytest
import tiny
from support import tool
from test_gpu import needs_gpu

# Each has an op or a setting that the others lack.
VARIANTS = [
    "llama-yarn", "gpt2", "qwen2-window", "qwen3-moe-plain-shares", "qwen3.5-moe", "qwen3-next",
    "gemma4-small", "gemma4-moe", "phi3-longrope", "granite4-moe", "ministral3", "muse-glimmer", "gpt-oss",
    "minimax-m2", "deepseek-v2-groups", "deepseek-v32", "qwen4-exp", "deepseek-v4",
]  # fmt: skip
# In a longer sequence, these models' indexers would leave positions out.
LENGTHS = {"deepseek-v32": 70, "qwen4-exp": 68, "deepseek-v4": 35}
NAMES = {
    "attn_q": "self_attn.q_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_down": "mlp.down_proj",
}


def torch_passes(model, tokens, monkeypatch):
    """The logits, and the gradients of the embedding's rows. The parameters keep theirs."""
    import torch

    look_up, found = torch.nn.functional.embedding, []

    def keep(ids, table, *rest):
        rows = look_up(ids, table, *rest)
        if table is model.get_input_embeddings().weight:
            rows.retain_grad()
            found.append(rows)
        return rows

    monkeypatch.setattr(torch.nn.functional, "embedding", keep)
    logits = model(torch.tensor(tokens), use_cache=False).logits
    (logits.square().sum() / 2).backward()
    return logits.detach().numpy(), found[0].grad.numpy()


def relative_error(ours, theirs):
    return np.linalg.norm(ours - theirs.ravel()) / np.linalg.norm(theirs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", VARIANTS)
def test_logits_and_gradients_are_torchs(name, device, saved, tmp_path, monkeypatch):
    folder, _, model = saved(name)
    model, length = copy.deepcopy(model), LENGTHS.get(name, 75)
    tokens = np.reshape(tiny.random_tokens(2 * length), (2, length))
    said = tool("calibration_gradients", folder, device, tmp_path / "out", length, *tokens.ravel()).stdout
    logits, gradients = torch_passes(model, tokens, monkeypatch)
    ours = np.fromfile(tmp_path / "out", np.float32)
    assert relative_error(ours[: logits.size], logits) < 2e-4
    assert relative_error(ours[logits.size :], gradients) < 2e-3

    parameters, checked = dict(model.named_parameters()), 0
    for layer, short, value in re.findall(r"blk\.(\d+)\.(\w+)\.weight (\S+)", said):
        theirs = parameters.get(f"model.layers.{layer}.{NAMES.get(short)}.weight")
        if theirs is not None and name in ("llama-yarn", "qwen3-moe-plain-shares"):
            terms = (theirs * theirs.grad).detach()
            assert float(value) == pytest.approx(float(terms.sum()), abs=1e-4 * float(terms.abs().sum()))
            checked += 1
    assert checked >= 10 or name not in ("llama-yarn", "qwen3-moe-plain-shares")
