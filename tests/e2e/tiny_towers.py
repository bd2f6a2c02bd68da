"""Tiny random models with a SigLIP or Gemma 4 tower, and what transformers makes of a chat with them."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from convert_support import make_model
from pictures import as_shown, resized

PLAIN_TOKENS = 314
LINE_BREAKS = {"ĊĊ": "Ċ Ċ", "ĊĊĊ": "ĊĊ Ċ"}  # so that an image's line breaks join the prompt's
ADDED = [
    *("<pad>", "<end>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_1_col_{i}>" for i in (1, 2, 3)),  # the other rows are spelled out, as in SmolVLM-Instruct
    *("<start_of_image>", "<end_of_image>", "<|image>", "<image|>"),
]
IDS = dict(zip(ADDED, range(PLAIN_TOKENS + len(LINE_BREAKS), 1000), strict=False))

# These treat the text beside an image as the published templates do. The first takes only lists of parts.
SMOL_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image_url' else ': ' }}"
    "{% for part in m.content %}{{ part.text }}{{ '<image>' if part.type == 'image_url' }}{% endfor %}"
    "{{ '<end>\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role + '\\n' }}"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}"
    "{% for part in m.content %}{{ part.text | trim if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}{{ '<end>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ 'model\\n' }}{% endif %}"
)

TEXT = {
    "vocab_size": max(IDS.values()) + 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "eos_token_id": IDS["<end>"],
    "pad_token_id": IDS["<pad>"],
}
# A window that is shorter than an image, and so short that its keys and values lie in a ring.
WINDOWS = {"sliding_window": 40}
GEMMA4 = (
    TEXT
    | WINDOWS
    | {
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 0,
    }
)
GEMMA4_LARGE = GEMMA4 | {"use_bidirectional_attention": "vision"}
GEMMA4_SMALL = GEMMA4 | {
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": TEXT["vocab_size"],
    "num_kv_shared_layers": 2,
}
VIT = {"hidden_size": 48, "num_attention_heads": 2, "intermediate_size": 80, "num_hidden_layers": 2}
GEMMA4_VIT = VIT | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 4, "position_embedding_size": 900}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}


def write_tokenizer(folder, template):
    make_model.write_tokenizer(folder, PLAIN_TOKENS)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    like = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [like | {"id": id, "content": text} for text, id in IDS.items()]
    tokenizer["model"]["vocab"] |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokenizer["model"]["vocab"] |= {text: id for id, text in enumerate(LINE_BREAKS, PLAIN_TOKENS)}
    tokenizer["model"]["merges"] += LINE_BREAKS.values()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": make_model.BOS,
        "eos_token": "<end>",
        "add_bos_token": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


def resize_across_first(monkeypatch):
    """Makes transformers' Pillow processors take their passes in the order of its default, torchvision."""
    from PIL import Image

    original = Image.Image.resize

    def resize(image, size, resample=None, **options):
        with monkeypatch.context() as plain:
            plain.setattr(Image.Image, "resize", original)
            return resized(image, *size, resample)

    monkeypatch.setattr(Image.Image, "resize", resize)


@dataclass
class Reference:
    """A subclass says how transformers' processor turns pictures and a rendered prompt into inputs."""

    model_type: str
    text: dict
    vision: dict
    outer: dict
    template = GEMMA_TEMPLATE

    def save(self, folder):
        import torch
        from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

        torch.manual_seed(0)
        settings = json.loads(
            json.dumps({"text_config": self.text, "vision_config": self.vision, **self.outer})
        )
        config = AutoConfig.for_model(self.model_type, **settings)
        self.model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
        with torch.no_grad():
            for name, values in self.model.state_dict().items():
                if name.endswith(("_min", "_max")):
                    values.uniform_(1.5, 2.5).mul_(-1 if name.endswith("_min") else 1)
                elif "std_" in name:
                    values.uniform_(0.5, 2)
                elif values.ndim == 1:
                    values.add_(torch.randn_like(values), alpha=0.3)
                    values.mul_(0.5 if self.model_type.startswith("gemma4") and "self_attn" in name else 1)
                else:
                    values.normal_(0, 0.5 if "pos" in name else 1.5 / values[0].numel() ** 0.5)
        self.model.save_pretrained(folder)
        self.images = self.make_image_processor()
        self.images.save_pretrained(folder)
        write_tokenizer(folder, self.template)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.folder = folder

    def inputs(self, messages, files, **options):
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.process(text, [as_shown(data) for data in files], **options)

    def expand(self, text, replacements):
        first, *rest = text.split("<image>")
        text = first + "".join(image + after for image, after in zip(replacements, rest, strict=True))
        return self.tokenizer.encode(text, add_special_tokens=False)

    def logprobs(self, prompt, reply, pixels, causal=False):
        """One row for each token of the reply."""
        import torch

        tokens = torch.tensor([prompt + reply])
        kinds = (tokens == IDS["<image>"]).int() * (not causal)
        with torch.no_grad():
            logits = self.model(tokens, **pixels, **self.attention(kinds), use_cache=False).logits[0]
        return logits[len(prompt) - 1 : -1].log_softmax(-1).numpy()


class Idefics3(Reference):
    template = SMOL_TEMPLATE

    def make_image_processor(self):
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        tile = {"longest_edge": self.vision["image_size"]}
        return Idefics3ImageProcessorPil(size={"longest_edge": 140}, max_image_size=tile, **COLOURS)

    def process(self, text, images, **options):
        from transformers import Idefics3Processor

        processor = Idefics3Processor(self.images, self.tokenizer, image_seq_len=16)
        inputs = processor(
            text=text, images=[images], add_special_tokens=False, return_tensors="pt", **options
        )
        return inputs["input_ids"][0].tolist(), {"pixel_values": inputs["pixel_values"]}

    def attention(self, kinds):
        return {}


class Gemma3(Reference):
    def make_image_processor(self):
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        return Gemma3ImageProcessorPil(
            size=dict.fromkeys(["height", "width"], self.vision["image_size"]), **COLOURS
        )

    def process(self, text, images):
        from transformers import Gemma3Processor

        names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image>"}
        tokenizer = type(self.tokenizer).from_pretrained(self.folder, extra_special_tokens=names)
        processor = Gemma3Processor(
            self.images, tokenizer, image_seq_length=self.outer["mm_tokens_per_image"]
        )
        text = text.replace("<image>", "<start_of_image>")
        inputs = processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt")
        return inputs["input_ids"][0].tolist(), {"pixel_values": inputs["pixel_values"]}

    def attention(self, kinds):
        return {"token_type_ids": kinds}


class Gemma4(Reference):
    """Gemma4Processor can't be made without torchvision, so only its rule for an image's text is used."""

    def make_image_processor(self):
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        joined = self.model_type == "gemma4_unified"  # its processor joins a token's patches into one
        patches = {"patch_size": 12, "pooling_kernel_size": 1} if joined else {"patch_size": 4}
        return Gemma4ImageProcessorPil(max_soft_tokens=70, **patches)

    def process(self, text, images, **options):
        from transformers.models.gemma4.processing_gemma4 import Gemma4Processor

        pixels = self.images(images=images, return_tensors="pt", **options)
        names = SimpleNamespace(boi_token="<|image>", eoi_token="<image|>", image_token="<image>")
        replacements = [Gemma4Processor.replace_image_token(names, pixels, i) for i in range(len(images))]
        return self.expand(text, replacements), {
            key: pixels[key] for key in ("pixel_values", "image_position_ids")
        }

    def attention(self, kinds):
        """The masks that generate() makes. The unified model's forward() would make others."""
        import torch

        masks = self.model.create_masks_for_generate(
            self.model.config,
            torch.zeros(*kinds.shape, 1),
            torch.ones_like(kinds),
            None,
            torch.arange(kinds.shape[1])[None],
            mm_token_type_ids=kinds,
            is_first_iteration=True,
        )
        return {"attention_mask": masks}


IMAGE = {"image_token_id": IDS["<image>"]}
MODELS = {
    # 50 pixels are 8 patches and a rest, as SmolVLM's 384 are 27.
    "idefics3": Idefics3(
        "idefics3",
        TEXT | {"model_type": "llama"},
        VIT | {"image_size": 50, "patch_size": 6},
        IMAGE | {"scale_factor": 2},
    ),
    "gemma3": Gemma3(
        "gemma3",
        TEXT | WINDOWS | {"query_pre_attn_scalar": 32, "num_hidden_layers": 7},
        VIT | {"image_size": 72, "patch_size": 4, "vision_use_head": False},
        {"image_token_index": IDS["<image>"], "mm_tokens_per_image": 81},
    ),
    "gemma4-small": Gemma4("gemma4", GEMMA4_SMALL, GEMMA4_VIT | {"use_clipped_linears": True}, IMAGE),
    "gemma4-large": Gemma4("gemma4", GEMMA4_LARGE, GEMMA4_VIT | {"standardize": True}, IMAGE),
    "gemma4-unified": Gemma4(
        "gemma4_unified",
        GEMMA4_LARGE,
        {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80},
        IMAGE,
    ),
}


def token_of(tokenizer, score):
    """The id of a token in a reply's log probabilities."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return tokenizer.convert_tokens_to_ids("".join(map(bytes_to_unicode().get, score["bytes"])))


def largest_difference(tokenizer, scores, rows):
    """Among the best log probabilities of each token of a reply, from those rows."""
    return np.max(
        [
            abs(other["logprob"] - row[token_of(tokenizer, other)])
            for row, score in zip(rows, scores, strict=True)
            for other in score["top_logprobs"]
        ]
    )
