"""A model that gives the replies that a test wrote for it."""

import json
import sys

import numpy as np
from support import ROOT, outside_data

CONTEXT = 65536


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def scripted_model(folder, template, script):
    """`script` maps cues to replies. The model gives the reply of the last cue that its prompt holds.

    The template ends the prompt with a token for that cue, and each reply is one token. The layers are
    zero, so the model is a table from a token to the next.
    """
    sys.path.insert(0, str(ROOT / "bench"))
    from make_model import CHAT_TEMPLATE, make_model, tensor_shapes
    from safetensors.numpy import save_file

    known, width, steps = 2048, 32, len(script)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "vocab_size": known}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": CONTEXT}
    make_model(folder, "smollm2-135m", **sizes, **heads, tie_word_embeddings=False)

    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": known + 2 * steps}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: np.zeros(shape, np.float32) for name, shape in tensor_shapes(config).items()}
    weights["model.norm.weight"][:] = 1
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = head[config["eos_token_id"], 0] = 10
    for step in range(steps):
        embedding[known + step] = head[known + steps + step] = 10 * np.eye(width)[1 + step]
    save_file(weights, folder / "model.safetensors")

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    texts = [*(f"<|cue{step}|>" for step in range(steps)), *script.values()]
    tokenizer["added_tokens"] += [
        tokenizer["added_tokens"][0] | {"id": known + index, "content": text, "special": index < steps}
        for index, text in enumerate(texts)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    source = (
        CHAT_TEMPLATE if template == "generic" else outside_data("templates", f"{template}.jinja").read_text()
    )
    choice = " else ".join(
        f"'<|cue{step}|>' if {cue!r} in prompt" for step, cue in reversed([*enumerate(script)])
    )
    (folder / "chat_template.jinja").write_text(
        "{% set prompt %}" + source + "{% endset %}{{ prompt }}{{ " + choice + " }}"
    )
    return folder
