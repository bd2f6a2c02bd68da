"""SmolVLM's, Gemma 3's and Gemma 4's images against transformers and llama.cpp, and under any schedule."""

import copy
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from pictures import Image, as_shown, encoded, picture
from serving import CHAT, Reply, Server, cached_tokens
from support import hub_folder, ingot, tool
from test_images import EXACT, SCORED, ask_llama_server, best_logprobs, scores
from test_placement import FAKE
from tiny_towers import MODELS, largest_difference, resize_across_first, token_of
from tiny_vision import user

WIDE, TALL, THIN = (encoded(picture(*size, 1)) for size in [(200, 110), (37, 90), (900, 7)])
FILES = [WIDE, TALL, THIN]
CHAT_WITH_PICTURES = [user(WIDE, " Is it like ", TALL, THIN, "\n at all?")]
BIDIRECTIONAL = ["gemma3", "gemma4-large", "gemma4-unified"]


@pytest.fixture(autouse=True)
def resizing(monkeypatch):
    resize_across_first(monkeypatch)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def get(name):
        reference = MODELS[name]
        if not hasattr(reference, "gguf"):
            folder = tmp_path_factory.mktemp(name)
            reference.save(folder / "source")
            ingot("convert", reference.folder, "-q", "f32", "-o", folder / "m.gguf")
            reference.gguf, reference.mmproj = folder / "m.gguf", folder / "mmproj-m-f32.gguf"
        return reference

    return get


def ask(reference, *flags, messages=CHAT_WITH_PICTURES):
    with Server(reference.gguf, *EXACT, *flags) as server:
        return server.chat(messages, **SCORED)


def distance(reference, reply, causal=False, **options):
    prompt, pixels = reference.inputs(CHAT_WITH_PICTURES, FILES, **options)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    tokens = [token_of(reference.tokenizer, score) for score in scores(reply)]
    rows = reference.logprobs(prompt, tokens, pixels, causal)
    return largest_difference(reference.tokenizer, scores(reply), rows)


# Weights whose names match are set to the value, which takes their feature away.
FEATURES = {
    "idefics3": [("position_embedding", 0), ("post_layernorm.bias", 0)],
    "gemma3": [("position_embedding", 0), ("mm_soft_emb_norm", 0)],
    "gemma4-small": [
        *(("input_max", 1e9), ("input_min", -1e9), ("output_max", 1e9), ("output_min", -1e9)),
        ("vision_tower.*inv_freq", 0),
        ("vision_tower.*k_norm", 0.5),
    ],
    "gemma4-large": [("position_embedding_table", 0), ("std_bias", 0), ("std_scale", 1)],
    "gemma4-unified": [("pos_embedding", 0), ("patch_ln1.bias", 0)],
}


@pytest.mark.parametrize("name", MODELS)
def test_replies_match_transformers_and_only_with_each_feature_on(saved, name):
    reference = saved(name)
    reply = ask(reference, "-b", 16)
    assert distance(reference, reply) < 1e-3
    assert (distance(reference, reply, causal=True) > 0.01) == (name in BIDIRECTIONAL)
    for pattern, value in FEATURES[name]:
        changed = copy.copy(reference)
        changed.model = copy.deepcopy(reference.model)
        for key, values in [*changed.model.named_parameters(), *changed.model.named_buffers()]:
            if re.search(pattern, key):
                values.data.fill_(value)
        assert distance(changed, reply) > 0.01, pattern


@pytest.mark.parametrize(
    ("name", "tokens", "options"),
    [
        ("idefics3", 16, {"size": {"longest_edge": 50}}),
        ("gemma4-large", 280, {"max_soft_tokens": 280}),  # more than the usual batch
    ],
)
def test_a_limit_on_tokens_scales_pictures_as_the_processors_own_setting_does(saved, name, tokens, options):
    reference = saved(name)
    assert distance(reference, ask(reference, "--image-max-tokens", tokens), **options) < 1e-3


def test_a_processor_that_does_not_split_and_has_another_filter(saved, tmp_path):
    reference, options = copy.copy(saved("idefics3")), {"do_image_splitting": False, "resample": 2}
    settings = shutil.copytree(reference.folder, tmp_path / "source") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | options))
    reference.gguf = tmp_path / "m.gguf"
    ingot("convert", settings.parent, "-q", "f32", "-o", reference.gguf)
    assert distance(reference, ask(reference), **options) < 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_batches_preemption_caches_and_drafts_change_no_bit(saved, name, tmp_path):
    model = saved(name).gguf
    lead = "A preamble that outgrows the window and a page. " * 2
    first = [user(lead, WIDE, "What is it?")]
    chats = [
        first,
        [*first, {"role": "assistant", "content": "No."}, user(TALL, "And this?")],
        [user(lead, WIDE, "Is it red?")],  # a state is wound back to the image's end
        [user(lead, TALL, "What is it?")],
        CHAT_WITH_PICTURES,
    ]
    request = SCORED | {"max_tokens": 70, "top_logprobs": 3}

    def together(server):
        with ThreadPoolExecutor(len(chats)) as threads:
            return list(threads.map(lambda chat: server.chat(chat, **request), chats))

    with Server(model, "-t", 1, "-b", 1024, "--no-prefix-cache", "--no-speculation") as server:
        expected = [scores(server.chat(chat, **request)) for chat in chats]
    flags = [
        model,
        "-b",
        16,
        "--parallel",
        4,
        "--pool-tokens",
        704,
        "--cache-dir",
        tmp_path,
        "--draft",
        model,
    ]
    with Server(*flags) as server:
        assert [scores(reply) for reply in together(server)] == expected
    with Server(*flags) as server:
        replies = [server.chat(chat, **request) for chat in chats]
        assert server.metric("disk_tokens_total") > 0
    assert [scores(reply) for reply in replies] == expected
    assert cached_tokens(replies[0]) == replies[0]["usage"]["prompt_tokens"] - 1


def test_a_gpu_refuses_images_whose_tokens_attend_to_each_other(saved):
    with Server(saved("gemma3").gguf, "-c", 512, env=FAKE | {"FAKE_GPU_BYTES": str(1 << 30)}) as server:
        refusal = server.post(CHAT, {"messages": [user(WIDE)]}).refusal(400)
        assert "--device cpu" in refusal["message"] and server.chat(max_tokens=1)["choices"]


@pytest.mark.parametrize(
    ("name", "pictures", "breaks"),
    [
        ("idefics3", [Image.new("RGB", (150, 50), colour) for colour in ("orange", "teal")], ""),
        ("gemma3", [picture(72, 72, seed) for seed in (4, 5)], "\n\n"),
    ],
)
def test_llama_cpp_takes_our_files_and_agrees(saved, name, pictures, breaks):
    """9222 resizes in its own way, so no picture here depends on that. It puts no line breaks around
    Gemma 3's images, so its message has them."""
    reference, (first, second) = saved(name), map(encoded, pictures)
    request = SCORED | {"max_tokens": 3, "logit_bias": {reference.tokenizer.convert_tokens_to_ids("a"): 100}}
    theirs = ask_llama_server(reference, request | {"messages": [user(f"So{breaks}", first, f"{breaks}Hi")]})
    with Server(reference.gguf, *EXACT) as server:
        replies = [theirs, *(server.chat([user("So", data, "Hi")], **request) for data in (first, second))]
    expected, same, other = map(best_logprobs, replies)
    assert np.abs(same - expected).max() < 0.005 and np.abs(other - expected).max() > 0.05


def rewritten(source, target, rename, keys=(), more=()):
    """A copy of an mmproj file. `keys` maps a key to its new name, or to None to leave it out."""
    reader, writer, keys = gguf.GGUFReader(source), gguf.GGUFWriter(target, "clip"), dict(keys)
    for field in reader.fields.values():
        name = keys.get(field.name, field.name)
        if name and name.startswith("clip."):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(rename(tensor.name), tensor.data)
    for name in more:
        writer.add_tensor(name, np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def vectors(reference, mmproj, scratch, status=0):
    (scratch / "image").write_bytes(WIDE)
    files = scratch / "image", scratch / "out", reference.gguf, mmproj
    result = tool("image_driver", "tower", *files, status=status)
    return result.stderr if status else (scratch / "out").read_bytes()


def test_files_as_llama_cpp_writes_them(saved, tmp_path):
    def swap(name):
        return re.sub("ffn_(up|down)", lambda found: "ffn_up" if found[1] == "down" else "ffn_down", name)

    old = rewritten(saved("gemma3").mmproj, tmp_path / "old.gguf", swap)
    assert vectors(saved("gemma3"), old, tmp_path) == vectors(
        saved("gemma3"), saved("gemma3").mmproj, tmp_path
    )
    large = saved("gemma4-large")
    keys = {"clip.projector_type": "clip.vision.projector_type", "clip.vision.projector.scale_factor": None}
    audio = ["a.blk.0.ln1.weight", "mm.a.input_projection.weight"]
    both = rewritten(large.mmproj, tmp_path / "both.gguf", str, keys, audio)
    assert distance(large, ask(large, "--mmproj", both, "--image-max-tokens", 70)) < 1e-3
    odd = rewritten(large.mmproj, tmp_path / "odd.gguf", str, more=["v.blk.0.out_scale.weight"])
    assert "no place in the vision tower" in vectors(large, odd, tmp_path, status=1)
    assert "does not go with the architecture gemma4" in vectors(large, old, tmp_path, status=1)


@pytest.mark.parametrize(
    ("name", "file", "change", "words"),
    [
        ("idefics3", "config.json", {"scale_factor": 3}, "8 patches a side do not make tokens of 3"),
        ("idefics3", "preprocessor_config.json", {"size": {"longest_edge": 4000}}, "at most 8 tiles"),
        ("idefics3", "preprocessor_config.json", {"resample": 0}, "resample must be"),
        ("gemma3", "config.json", {"mm_tokens_per_image": 80}, "must be a square"),
        ("gemma4-small", "preprocessor_config.json", {"max_soft_tokens": 0}, "from 1 to 1120"),
    ],
)
def test_settings_that_we_cannot_follow_are_named(saved, tmp_path, name, file, change, words):
    settings = shutil.copytree(saved(name).folder, tmp_path / "source") / file
    settings.write_text(json.dumps(json.loads(settings.read_text()) | change))
    assert words in ingot("convert", settings.parent, "-o", tmp_path / "m.gguf", status=1).stderr


def drawing(width, height):
    from PIL import ImageDraw

    image = Image.new("RGB", (width, height), "white")
    pen, side = ImageDraw.Draw(image), min(height, width // 2) - 20
    pen.ellipse([20, 10, 20 + side, 10 + side], "red")
    pen.rectangle([width - 20 - side, 10, width - 20, 10 + side], "blue")
    return encoded(image)


@pytest.mark.skipif(not os.environ.get("INGOT_TRAINED"), reason="opt-in: INGOT_TRAINED is not set")
@pytest.mark.parametrize(
    ("size", "question", "word"),
    [((512, 128), "What color is the square?", "blue"), ((640, 300), "Describe the picture.", "red")],
)
def test_smolvlm_answers_as_in_transformers(size, question, word, tmp_path):
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    folder, data = hub_folder("HuggingFaceTB/SmolVLM-256M-Instruct"), drawing(*size)
    ingot("convert", folder, "-q", "f32", "-o", tmp_path / "m.gguf")
    request = SCORED | {"messages": [user(data, question)], "max_tokens": 40, "ignore_eos": False}
    with Server(tmp_path / "m.gguf", *EXACT) as server, server.begin(CHAT, request) as connection:
        connection.settimeout(1800)
        reply = Reply.read(connection).json

    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, image_seq_len=64
    )
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[[as_shown(data)]], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    out = model.generate(
        **inputs, max_new_tokens=40, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    count = inputs["input_ids"].shape[1]
    theirs = [token for token in out.sequences[0, count:].tolist() if token != tokenizer.eos_token_id]
    assert reply["usage"]["prompt_tokens"] == count
    assert [token_of(tokenizer, score) for score in scores(reply)] == theirs
    rows = torch.cat(out.logits).log_softmax(-1).numpy()[: len(theirs)]
    difference = largest_difference(tokenizer, scores(reply), rows)
    answer = reply["choices"][0]["message"]["content"]
    print(f"{count} + {len(theirs)} tokens, within {difference:.1e}: {answer}")
    assert difference < 5e-3 and word in answer.lower()
