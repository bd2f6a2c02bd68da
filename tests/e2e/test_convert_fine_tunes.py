"""Folders as fine-tuners save them, against what PEFT and transformers load from them."""

import hashlib
import json
import shutil
import struct

import numpy as np
import pytest
from convert_support import (
    assert_same_tensors,
    bf16_folder,
    convert,
    edit_json,
    f32_folder,
    hand_made_adapter,
    metadata,
    stored_tensors,
    tensor_values,
)
from safetensors.numpy import load_file, save_file
from serving import Server
from support import ingot, tool

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SIZE = 320
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
TEMPLATE = "{% for m in messages %}### {{ m.content }}{{ eos_token }}{{ pad_token }}{% endfor %}"
CHAT = [{"role": "user", "content": "Hi"}]
TEXT = "a <tool> b<|end_turn|>"
UP = "model.layers.0.mlp.up_proj"


def rendered(model):
    return ingot("template", model, input=json.dumps({"messages": CHAT})).stdout


def token_ids(model):
    return json.loads(ingot("tokenize", model, "-p", TEXT).stdout)


def train(base, adapter, size=None, save=None, **settings):
    """Saves a random adapter, with two new tokens if `size` is given. Returns it and its tokenizer."""
    import torch
    from peft import LoraConfig, TrainableTokensConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(base)
    if size:
        tokenizer.add_special_tokens({"eos_token": "<|end_turn|>"})
        tokenizer.add_tokens(["<tool>"])
        tokenizer.chat_template = TEMPLATE
        model.resize_token_embeddings(size, mean_resizing=False)
    if "token_indices" in settings:
        model = get_peft_model(model, TrainableTokensConfig(**settings))
    else:
        model = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["up_proj"], **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(adapter, **(save or {}))
    tokenizer.save_pretrained(adapter)
    return model.eval().requires_grad_(False), tokenizer


def assert_same_matrices(path, model):
    """Runs the trained modules themselves, so that PEFT's own merging is not relied on."""
    import torch

    values, eye = tensor_values(path), torch.eye(SHAPE["hidden_size"])
    head = model.get_output_embeddings()(eye).T
    embedding = model.get_input_embeddings()(torch.arange(len(head)))
    up = next(module for name, module in model.named_modules() if name.endswith(UP))(eye).T
    np.testing.assert_allclose(values["token_embd.weight"], embedding, atol=1e-6)
    np.testing.assert_allclose(values.get("output.weight", values["token_embd.weight"]), head, atol=1e-6)
    np.testing.assert_allclose(values["blk.0.ffn_up.weight"], up, atol=1e-6)
    assert metadata(path)["llama.vocab_size"] == len(head)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """For tied and untied: a folder, and its GGUF."""
    root, found = tmp_path_factory.mktemp("bases"), {}
    for tied in (True, False):
        folder = root / ("tied" if tied else "untied")
        f32_folder(folder, tie_word_embeddings=tied, **SHAPE)
        found[tied] = folder, convert(folder, folder.with_suffix(".gguf"), "f32")
    return found


EMBEDDINGS = {
    "frozen": {},
    "both saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "input saved": {"modules_to_save": ["embed_tokens"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [7, 2, SIZE - 1]},
    "tokens apart": {"trainable_token_indices": {"embed_tokens": [1, 2], "lm_head": [5, 3]}},
    "tokens alone": {"token_indices": [9, 4]},
}


@pytest.mark.parametrize("size", [None, SIZE + 8])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", EMBEDDINGS)
def test_trained_embeddings(bases, kind, tied, size, tmp_path):
    model, _ = train(bases[tied][0], tmp_path / "adapter", size, **EMBEDDINGS[kind])
    base = bases[tied][list(EMBEDDINGS).index(kind) % 2]
    if kind == "tokens alone" and size and not tied:
        # PEFT saves nothing of the resized output matrix here, so no reader can restore it.
        result = ingot("convert", base, "--lora", tmp_path / "adapter", "--dry-run", status=1)
        assert "lacks their rows of lm_head.weight" in result.stderr
        return
    out = convert(base, tmp_path / "out.gguf", "f32", "--lora", tmp_path / "adapter")
    assert_same_matrices(out, model)
    if tied and kind in ("frozen", "saved and tied", "tokens"):
        assert "output.weight" not in tensor_values(out)


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_lora_on_one_of_two_tied_and_resized_matrices(bases, module, tmp_path):
    model, _ = train(bases[True][0], tmp_path / "adapter", SIZE + 2, target_modules=[module])
    out = convert(bases[True][0], tmp_path / "out.gguf", "f32", "--lora", tmp_path / "adapter")
    assert_same_matrices(out, model)


def test_new_tokens_whose_rows_are_only_trainable_tokens(bases, tmp_path):
    settings = {"save": {"save_embedding_layers": False}, "trainable_token_indices": [SIZE + 1, SIZE]}
    model, _ = train(bases[True][0], tmp_path / "a", SIZE + 2, **settings)
    for base in bases[True]:
        assert_same_matrices(convert(base, tmp_path / "out.gguf", "f32", "--lora", tmp_path / "a"), model)
    result = ingot("convert", bases[False][0], "--lora", tmp_path / "a", "--dry-run", status=1)
    assert "lacks their rows of lm_head.weight" in result.stderr


def test_a_padded_vocabulary_that_was_shrunk(tmp_path):
    f32_folder(tmp_path / "base", **{**SHAPE, "vocab_size": SIZE + 64})
    shutil.copy(bf16_folder(tmp_path / "other", **SHAPE) / "tokenizer.json", tmp_path / "base")
    edit_json(tmp_path / "base" / "config.json", bos_token_id=None, eos_token_id=None)
    model, tokenizer = train(tmp_path / "base", tmp_path / "a", SIZE + 2)
    out = convert(tmp_path / "base", tmp_path / "out.gguf", "f32", "--lora", tmp_path / "a")
    assert_same_matrices(out, model)
    assert token_ids(out) == tokenizer(TEXT).input_ids


@pytest.fixture(scope="module")
def grown(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "grown"
    return folder, *train(bases[True][0], folder, SIZE + 2, modules_to_save=["embed_tokens", "lm_head"])


@pytest.mark.parametrize("form", [0, 1], ids=["folder", "gguf"])
def test_an_adapter_brings_its_tokenizer_template_and_end_token(bases, grown, form, tmp_path):
    adapter, _, tokenizer = grown
    out = convert(bases[True][form], tmp_path / "out.gguf", "f32", "--lora", adapter)
    keys, base_keys = metadata(out), metadata(bases[True][1])
    assert token_ids(out) == tokenizer(TEXT).input_ids
    assert rendered(out) == tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert keys["tokenizer.ggml.eos_token_id"] == tokenizer.eos_token_id == SIZE
    assert set(keys["ingot.tokenizer.end_token_ids"]) == {SIZE, *base_keys["ingot.tokenizer.end_token_ids"]}
    assert "tokenizer.json" in keys["ingot.lora.files"] and "tokenizer.json" not in keys["ingot.source.files"]
    ingot("run", out, "-p", "a", "-n", 1, "-t", 1)


def test_what_an_adapter_lacks_comes_from_its_base(bases, grown, tmp_path):
    adapter = shutil.copytree(grown[0], tmp_path / "no-template", ignore=shutil.ignore_patterns("*.jinja"))
    key, (folder, gguf) = "tokenizer.chat_template", bases[True]
    assert (
        metadata(convert(folder, tmp_path / "a.gguf", "f32", "--lora", adapter))[key] == metadata(gguf)[key]
    )

    adapter = hand_made_adapter(tmp_path / "only-template", UP, 64, 64)
    (adapter / "chat_template.jinja").write_text("mine")
    (adapter / "generation_config.json").write_text('{"top_k": 3}')
    for base in bases[True]:
        out = convert(base, tmp_path / "b.gguf", "f32", "--lora", adapter)
        assert (rendered(out), token_ids(out)) == ("mine", token_ids(gguf))
        assert metadata(out)["general.sampling.top_k"] == 3


def test_new_tokens_need_both_their_embeddings_and_their_tokenizer(bases, grown, tmp_path):
    untold = shutil.copytree(grown[0], tmp_path / "untold", ignore=shutil.ignore_patterns("tokenizer*"))
    rowless = hand_made_adapter(tmp_path / "rowless", UP, 64, 64)
    for file in grown[0].glob("tokenizer*"):
        shutil.copy(file, rowless)
    for adapter, words in [(untold, "but no tokenizer"), (rowless, "eos_token <|end_turn|> has id 320")]:
        assert words in ingot("convert", bases[True][0], "--lora", adapter, "--dry-run", status=1).stderr


def test_only_a_padding_token_may_be_added_without_an_embedding(bases, tmp_path):
    from transformers import AutoTokenizer

    adapter = hand_made_adapter(tmp_path / "adapter", UP, 64, 64)
    tokenizer = AutoTokenizer.from_pretrained(bases[True][0])
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(adapter)
    ingot("convert", bases[True][0], "--lora", adapter, "--dry-run")
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(adapter)
    result = ingot("convert", bases[True][0], "--lora", adapter, "--dry-run", status=1)
    assert "the token <tool> has id 321" in result.stderr


def test_calibration_reads_its_corpus_with_the_adapters_tokenizer(bases, grown, tmp_path):
    """The merged model has the same weights and tokenizer, so it must give the same calibrated tensors."""
    chats = [{"messages": [{"role": "user", "content": f"{n} {TEXT} {n * n}"}]} for n in range(40)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    options = ["--calibrate", "--corpus", tmp_path / "chats.jsonl", "-t", 1]
    env = {"INGOT_CACHE": tmp_path / "cache"}
    merged = convert(bases[True][0], tmp_path / "merged.gguf", "f32", "--lora", grown[0])
    ours = convert(bases[True][0], tmp_path / "a.gguf", "q4_0", "--lora", grown[0], *options, env=env)
    expected = convert(merged, tmp_path / "b.gguf", "q4_0", *options, env=env)
    assert_same_tensors(stored_tensors(ours), stored_tensors(expected))


def test_an_mlx_folder_keeps_named_templates(bases, tmp_path):
    folder = shutil.copytree(bases[True][0], tmp_path / "m")
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    ingot("convert", folder, "--format", "mlx", "-o", tmp_path / "out")
    written = {path.name: path.read_text() for path in (tmp_path / "out").rglob("*.jinja")}
    assert written == {"chat_template.jinja": "plain", "tool_use.jinja": "tools"}


def test_an_mlx_folder_gets_the_adapters_tokenizer(bases, grown, tmp_path):
    from mlx_lm import load

    ingot("convert", bases[True][0], "--lora", grown[0], "--format", "mlx", "-o", tmp_path / "out")
    model, tokenizer = load(tmp_path / "out")
    assert model.args.vocab_size == SIZE + 2 and SIZE in tokenizer.eos_token_ids
    assert tokenizer.apply_chat_template(CHAT) == grown[2].apply_chat_template(CHAT, return_dict=False)
    assert not (tmp_path / "out" / "adapter_config.json").exists()


def test_an_adapter_saved_beside_its_base_is_applied(bases, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    folder = shutil.copytree(bases[True][0], tmp_path / "both")

    def on_demand():
        return tool("resolve_model", folder, "f32", env={"INGOT_CACHE": tmp_path / "cache"}).stdout.strip()

    on_demand()
    train(bases[True][0], folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    assert_same_matrices(on_demand(), model)
    assert_same_matrices(convert(folder, tmp_path / "a.gguf", "f32"), model)
    assert_same_matrices(convert(folder, tmp_path / "b.gguf", "f32", "--lora", f"{folder}/"), model)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    assert "no adapter_model.safetensors" in ingot("convert", folder, "--dry-run", status=1).stderr


def name_in_first_release(folder, quant):
    """What ingot 0.1.0 called a folder's conversion in its cache."""
    state = hashlib.sha256(b"ingot 0.1.0 revision 3\0")
    for path in sorted(folder.iterdir()):
        status = path.stat()
        times = (*divmod(status.st_mtime_ns, 10**9), *divmod(status.st_ctime_ns, 10**9))
        state.update(path.name.encode() + b"\0" + struct.pack("5q", status.st_size, *times))
    place = hashlib.sha256(bytes(folder.resolve())).hexdigest()
    return f"models/{folder.name}-{place[:16]}/{state.hexdigest()[:16]}-{quant}.gguf"


def test_a_cached_conversion_that_ignored_the_adapter_is_not_used(bases, tmp_path):
    folder = shutil.copytree(
        bases[True][0], hand_made_adapter(tmp_path / "m", UP, 64, 64), dirs_exist_ok=True
    )
    old = tmp_path / "cache" / name_in_first_release(folder, "f32")
    old.parent.mkdir(parents=True)
    shutil.copy(bases[True][1], old)
    path = tool("resolve_model", folder, "f32", env={"INGOT_CACHE": tmp_path / "cache"}).stdout
    name = "blk.0.ffn_up.weight"
    assert np.allclose(tensor_values(path)[name], tensor_values(bases[True][1])[name] + 2)


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"init_lora_weights": "astra"}, "init_lora_weights"),
        ({"init_lora_weights": "lora_ga"}, "init_lora_weights"),
        ({"kasa_config": {}}, "kasa_config"),
        ({"peft_type": None, "lora_parameters": {"rank": 8}}, "mlx_lm.fuse"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_first(settings, words, tmp_path):
    adapter = hand_made_adapter(tmp_path / "adapter", UP, 64, 64, **settings)
    assert words in ingot("convert", tmp_path / "missing", "--lora", adapter, status=1).stderr


@pytest.mark.parametrize("ids", [[1], [1, -2], [1, "2"], None, [1, 1 << 40]])
def test_token_indices_that_do_not_fit_the_rows(bases, ids, tmp_path):
    adapter = hand_made_adapter(tmp_path / "adapter", UP, 64, 64, trainable_token_indices=ids)
    name = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta"
    save_file({name: np.ones((2, 64), np.float32)}, adapter / "adapter_model.safetensors")
    result = ingot("convert", bases[True][0], "--lora", adapter, "--dry-run", status=1)
    assert "trainable_token_indices must list" in result.stderr


NAMES = ["bos", "eos", "unk", "sep", "pad", "cls", "mask", "image", "eot"]
ALL_TOKENS = "".join(f"{{{{ {name}_token is defined }}}}:{{{{ {name}_token }}}} " for name in NAMES)
SPECIAL = {
    "plain": ({}, None),
    "all": ({f"{name}_token": letter for name, letter in zip(NAMES, "abcdefghi", strict=True)}, None),
    "object": ({"pad_token": {"__type": "AddedToken", "content": "a"}}, None),
    "null": ({"bos_token": None}, None),
    "extra": ({"extra_special_tokens": {"image_token": "b"}}, None),
    "map": ({"pad_token": "a"}, {"pad_token": "b", "eos_token": {"content": "c"}}),
    "stale map": ({"pad_token": "a", "added_tokens_decoder": {}}, {"pad_token": "b"}),
}


@pytest.mark.parametrize("kind", SPECIAL)
def test_a_template_gets_the_special_tokens_that_transformers_passes(bases, kind, tmp_path):
    from transformers import AutoTokenizer

    folder, (settings, token_map) = shutil.copytree(bases[True][0], tmp_path / "m"), SPECIAL[kind]
    edit_json(folder / "config.json", pad_token_id=5)
    edit_json(folder / "tokenizer_config.json", chat_template=ALL_TOKENS, **settings)
    if token_map:
        (folder / "special_tokens_map.json").write_text(json.dumps(token_map))
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, tokenize=False)
    assert rendered(folder) == rendered(convert(folder, tmp_path / "m.gguf", "f32")) == expected


def test_a_template_file_gets_the_models_special_tokens(bases, tmp_path):
    ingot(
        "patch", bases[True][1], "--set", "tokenizer.ggml.padding_token_id=u32:319", "-o", tmp_path / "m.gguf"
    )
    (tmp_path / "t.jinja").write_text("{{ pad_token * 5 }}")
    with Server(tmp_path / "m.gguf", "--chat-template-file", tmp_path / "t.jinja") as server:
        reply = server.call("/v1/chat/completions", messages=CHAT, max_tokens=1)
    assert reply["usage"]["prompt_tokens"] == 5


def test_a_folder_of_mlx_lm_converts_or_is_refused_as_such(bases, tmp_path):
    folder = shutil.copytree(bases[True][0], tmp_path / "m")
    weights = load_file(folder / "model.safetensors")
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})
    values = tensor_values(convert(folder, tmp_path / "m.gguf", "f32"))
    assert np.array_equal(values["blk.0.ffn_up.weight"], weights[f"{UP}.weight"])
    renamed = {name.replace("mlp.", "mlp.switch_mlp."): values for name, values in weights.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "mlx"})
    assert "was saved by MLX" in ingot("convert", folder, "--dry-run", status=1).stderr
