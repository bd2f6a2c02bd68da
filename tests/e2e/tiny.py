"""Tiny random models of every family, saved by transformers, and their logits from each implementation."""

import json
import shutil
from dataclasses import dataclass, field

import numpy as np
from convert_support import make_model
from support import tool

VOCABULARY = 320
LENGTH = 150  # past two cache pages, every window and every original context

DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}

EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "head_dim": 32}

PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
LLAMA3_ROPE = PLAIN_ROPE | {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = PLAIN_ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@dataclass
class Variant:
    """`off` changes config.json, and `flat` names weights to neutralise, so that the feature is gone."""

    model_type: str
    config: dict = field(default_factory=dict)
    off: dict = field(default_factory=dict)
    flat: str = ""
    base: dict = field(default_factory=lambda: DECODER)
    in_llama_cpp: bool = True  # False where llama.cpp does not implement the feature


def rope(parameters, off=PLAIN_ROPE, model_type="llama", **options):
    return Variant(model_type, {"rope_parameters": parameters}, {"rope_parameters": off}, **options)


VARIANTS = {
    "llama": rope(PLAIN_ROPE | {"rope_theta": 500.0}),
    "llama-tied": Variant(
        "llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}, {"rms_norm_eps": 1e-6}
    ),
    "llama-attention-bias": Variant("llama", {"attention_bias": True}, flat="k_proj.bias"),
    "llama-mlp-bias": Variant("llama", {"mlp_bias": True}, flat="gate_proj.bias"),
    "llama-wide-heads": Variant("llama", {"head_dim": 40}, flat="post_attention_layernorm.weight"),
    "llama-linear": rope(PLAIN_ROPE | {"rope_type": "linear", "factor": 2.0}),
    "llama-llama3": rope(LLAMA3_ROPE),
    "llama-yarn": rope(YARN),
    "llama-yarn-factor": rope(YARN | {"attention_factor": 0.9}, YARN),
    "llama-yarn-mscale": rope(YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}, YARN),
    "llama-yarn-betas": rope(YARN | {"beta_fast": 3.0, "beta_slow": 0.2}, YARN, in_llama_cpp=False),
    "llama-yarn-exact": rope(YARN | {"truncate": False}, YARN, in_llama_cpp=False),
    "mistral": Variant("mistral", {"sliding_window": None}, flat="input_layernorm.weight"),
    "mistral-window": Variant(
        "mistral", {"sliding_window": 70}, {"sliding_window": None}, in_llama_cpp=False
    ),
    "qwen2": Variant("qwen2", flat="q_proj.bias"),
    "qwen2-yarn": rope(YARN, model_type="qwen2"),
    "qwen2-window": Variant(
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
        {"use_sliding_window": False},
        in_llama_cpp=False,
    ),
    "qwen3": Variant("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, flat="k_norm.weight"),
    "mixtral": Variant("mixtral", {"num_local_experts": 8}, {"num_experts_per_tok": 1}),
    "qwen3-moe": Variant("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, {"norm_topk_prob": False}),
    "qwen3-moe-plain-shares": Variant("qwen3_moe", EXPERTS, {"norm_topk_prob": True}, in_llama_cpp=False),
    "gpt2": Variant("gpt2", flat="wpe.weight", base=GPT2),
    "gpt2-untied": Variant(
        "gpt2", {"tie_word_embeddings": False, "n_inner": 80}, flat="ln_2.bias", base=GPT2
    ),
}


def save_model(variant, folder):
    """Returns the transformers model too. Norms and biases are random, so that leaving one out shows."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "bos_token_id": VOCABULARY - 4, "eos_token_id": VOCABULARY - 1}
    settings |= {"initializer_range": 0.2, **variant.base, **variant.config}
    config = AutoConfig.for_model(variant.model_type, **json.loads(json.dumps(settings)))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(0.0 if name.endswith("bias") else 1.0, 0.3)
    model.save_pretrained(folder)
    make_model.write_tokenizer(folder, VOCABULARY)
    return model


def copy_with_feature_off(variant, source, folder):
    from safetensors.numpy import load_file, save_file

    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | variant.off))
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        if variant.flat and name.endswith(variant.flat):
            weights[name] = np.full_like(weights[name], 1 if "norm.weight" in name else 0)
    save_file(weights, folder / "model.safetensors")
    return folder


def random_tokens(count=LENGTH):
    return np.random.default_rng(0).integers(0, VOCABULARY, count).tolist()


def transformers_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def our_logits(gguf, tokens, scratch, threads=1, chunk=256, cache="f32", **options):
    out = scratch / "logits.f32"
    tool("logits", gguf, out, threads, chunk, cache, *tokens, **options)
    return np.fromfile(out, np.float32).reshape(len(tokens), -1)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_kl(reference, other):
    p, q = log_softmax(reference), log_softmax(other)
    return float((np.exp(p) * (p - q)).sum(-1).mean())
