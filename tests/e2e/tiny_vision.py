"""Tiny random models with a vision tower, saved by transformers, and what transformers makes of a chat."""

import json

import numpy as np
from convert_support import make_model
from pictures import as_shown, data_url, resized

PLAIN_TOKENS = 314
ADDED = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDS = dict(zip(ADDED, range(PLAIN_TOKENS, 1000), strict=False))
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

TOWER = {
    "depth": 4,
    "hidden_size": 96,  # heads of 24, which like the real 72 is no multiple of 32
    "num_heads": 4,
    "intermediate_size": 80,
    "patch_size": 16,
    "num_position_embeddings": 100,
    "out_hidden_size": 64,
}
TEXT = {
    "vocab_size": PLAIN_TOKENS + len(ADDED),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "eos_token_id": IDS["<|im_end|>"],
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
HYBRID = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": TEXT["rope_parameters"] | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MODELS = {
    "qwen3_vl": (TEXT, TOWER | {"deepstack_visual_indexes": [0, 2]}),
    "qwen3_vl_moe": (TEXT | EXPERTS, TOWER | {"deepstack_visual_indexes": [3]}),
    "qwen3_5": (TEXT | HYBRID, TOWER),
    "qwen3_5_moe": (TEXT | HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32}, TOWER),
}
PROCESSOR = {
    "patch_size": 16,
    "size": {"shortest_edge": 8 * 32 * 32, "longest_edge": 80 * 32 * 32},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
}


def write_tokenizer(folder):
    make_model.write_tokenizer(folder, PLAIN_TOKENS)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    like = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [like | {"id": id, "content": text} for text, id in IDS.items()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "add_bos_token": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATE}))


def user(*parts):
    """A message of texts and of image files, as the chat API takes it."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


class Reference:
    def __init__(self, model_type, folder):
        import torch
        from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        torch.manual_seed(0)
        text, tower = json.loads(json.dumps(MODELS[model_type]))
        names = {
            "image": "image_pad",
            "video": "video_pad",
            "vision_start": "vision_start",
            "vision_end": "vision_end",
        }
        ids = {f"{key}_token_id": IDS[f"<|{name}|>"] for key, name in names.items()}
        config = AutoConfig.for_model(model_type, text_config=text, vision_config=tower, **ids)
        self.model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        with torch.no_grad():
            for name, parameter in self.model.named_parameters():
                if parameter.ndim == 1:
                    parameter.add_(torch.randn_like(parameter), alpha=0.3)
                elif "embed." in name and "patch" not in name or "embed_tokens" in name:
                    parameter.normal_()
                else:
                    parameter.normal_(0, 1.5 / parameter[0].numel() ** 0.5 if parameter.ndim != 3 else 0.2)
        self.model.save_pretrained(folder)
        self.processor = Qwen2VLImageProcessorPil(**PROCESSOR)
        self.processor.save_pretrained(folder)
        write_tokenizer(folder)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.folder = folder

    def pixels(self, files):
        images = [as_shown(data) for data in files]
        grids = self.processor(images=images)["image_grid_thw"]
        images = [
            resized(image, 16 * int(w), 16 * int(h)) for image, (_, h, w) in zip(images, grids, strict=True)
        ]
        return self.processor(images=images, do_resize=False, return_tensors="pt")

    def vectors(self, data):
        """height x width x (1 + deepstack layers) x the text model's width."""
        import torch

        pixels = self.pixels([data])
        with torch.no_grad():
            out = self.model.model.visual(pixels["pixel_values"], pixels["image_grid_thw"])
        stacked = np.stack([out.pooler_output, *(getattr(out, "deepstack_features", None) or [])], 1)
        return stacked.reshape(*(pixels["image_grid_thw"][0, 1:] // 2), *stacked.shape[1:])

    def prompt(self, messages, files):
        sizes = iter(self.pixels(files)["image_grid_thw"].prod(-1) // 4)
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return [
            t
            for token in tokens
            for t in [token] * (int(next(sizes)) if token == IDS["<|image_pad|>"] else 1)
        ]

    def logprobs(self, prompt, reply, files, **options):
        """One row for each token of the reply."""
        import torch

        tokens = torch.tensor([prompt + reply])
        kinds = (tokens == IDS["<|image_pad|>"]).int()
        with torch.no_grad():
            logits = self.model(tokens, mm_token_type_ids=kinds, **self.pixels(files), **options).logits[0]
        return logits[len(prompt) - 1 : -1].log_softmax(-1).numpy()
