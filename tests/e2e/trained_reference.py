"""What transformers gives with a published checkpoint. It is slow, so the result is kept under
~/.cache/ingot-dev. A process of its own computes it, so that it and ingot never hold the weights at once."""

import datetime
import functools
import hashlib
import importlib.metadata
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from support import TOOLS, run

EPOCH = 1_750_000_000  # the date that templates print


def reference(folder, text, questions=(), tools=(), most_tokens=0):
    """The text's `tokens` and `logits`. With questions, each one's greedy reply, without thinking, in
    `replies`, and the length of its prompt in `prompt_tokens`."""
    job = json.dumps([str(folder), text, questions, tools, most_tokens])
    key = hashlib.sha256((job + importlib.metadata.version("transformers")).encode()).hexdigest()
    path = TOOLS / "references" / f"{key[:16]}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        run(sys.executable, __file__, path, input=job, timeout=3600)
    return np.load(path)


def widen_on_use(model):
    """f32 arithmetic on weights that stay in bf16, which takes half the memory."""
    import torch

    pool = ThreadPoolExecutor(os.cpu_count())

    def linear(module, rows):
        flat = rows.flatten(0, -2).numpy()  # numpy's BLAS is several times faster than torch's on AMD
        parts = list(pool.map(lambda part: flat @ part.float().numpy().T, module.weight.detach().split(256)))
        products = torch.from_numpy(np.concatenate(parts, -1)).unflatten(0, rows.shape[:-1])
        return products if module.bias is None else products + module.bias

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = functools.partial(linear, module)
        elif isinstance(module, torch.nn.Embedding):
            module.register_forward_hook(lambda _module, _tokens, rows: rows.float())
        else:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()


def greedy_replies(model, tokenizer, prompts, most_tokens):
    """One batch. The prompts' common start is computed once, so the padding comes after it."""
    import torch
    from transformers import DynamicCache

    shared, longest = len(os.path.commonprefix(prompts)), max(map(len, prompts))
    cache = DynamicCache(config=model.config)
    model(torch.tensor([prompts[0][:shared]]), cache=cache, logits_to_keep=1)
    cache.batch_repeat_interleave(len(prompts))
    rows = torch.tensor([p[:shared] + [-1] * (longest - len(p)) + p[shared:] for p in prompts])
    written = model.generate(
        rows.clamp(min=0),
        attention_mask=(rows >= 0).long(),
        cache=cache,
        do_sample=False,
        max_new_tokens=most_tokens,
    )
    return tokenizer.batch_decode(written[:, longest:], skip_special_tokens=True)


def compute(folder, text, questions, tools, most_tokens):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
    widen_on_use(model)
    torch.set_grad_enabled(False)
    tokens = tokenizer(text)["input_ids"]
    results = {"tokens": tokens, "logits": model(torch.tensor([tokens])).logits[0].numpy()}
    if questions:
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime.datetime.fromtimestamp(EPOCH, datetime.UTC)
            prompts = tokenizer.apply_chat_template(
                [[{"role": "user", "content": question}] for question in questions],
                tools=tools,
                add_generation_prompt=True,
                enable_thinking=False,
            )["input_ids"]
        results["prompt_tokens"] = list(map(len, prompts))
        results["replies"] = greedy_replies(model, tokenizer, prompts, most_tokens)
    return results


if __name__ == "__main__":
    unfinished = Path(sys.argv[1]).with_suffix(".part.npz")
    np.savez(unfinished, **compute(*json.load(sys.stdin)))
    unfinished.rename(sys.argv[1])
