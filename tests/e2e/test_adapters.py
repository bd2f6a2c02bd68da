"""Adapters that a request chooses, against PEFT and llama.cpp's adapter files."""

import copy
import functools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import tiny
from convert_support import convert, finish_gguf
from safetensors.numpy import load_file, save_file
from serving import COMPLETIONS, Server, answers, cached_tokens, wait_until
from support import ingot

TOKENS = tiny.random_tokens()
DEVICE = "cuda" if "cuda" in os.environ.get("INGOT_SERVE_ARGS", "") else "cpu"
# A GPU multiplies and caches in f16, so there the tokens' mean error is judged, and not the largest.
KV_TYPE, LIMIT, JUDGED = ("f32", 1e-3, np.max) if DEVICE == "cpu" else ("f16", 1e-2, np.mean)
SETTINGS = {
    "all": {"r": 16, "lora_alpha": 4, "target_modules": "all-linear"},
    "queries": {"r": 3, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "wide": {"r": 40, "lora_alpha": 8, "target_modules": ["down_proj", "lm_head"]},
}


@pytest.fixture(scope="module")
def adapted(saved, tmp_path_factory):
    """An adapter's folder, and the log probability that PEFT gives each of TOKENS with it."""

    @functools.cache
    def build(family, name, **changes):
        import torch
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(len(name))
        settings = LoraConfig(**SETTINGS[name] | changes, init_lora_weights=False)
        model, folder = (
            get_peft_model(copy.deepcopy(saved(family)[2]), settings),
            tmp_path_factory.mktemp(name),
        )
        model.save_pretrained(folder, save_embedding_layers=False)
        return folder, scores_of(model)

    return build


def scores_of(model):
    return tiny.log_softmax(tiny.transformers_logits(model, TOKENS))[np.arange(len(TOKENS) - 1), TOKENS[1:]]


def score(server, name):
    reply = server.complete(TOKENS, model=name, max_tokens=0, echo=True, logprobs=0)
    assert reply["model"] == name
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def serve(path, adapters, *flags):
    words = [word for name, folder in adapters.items() for word in ("--lora", f"{name}={folder}")]
    return Server(path, "--alias", "base", "--device", DEVICE, *words, *flags)


@pytest.fixture(scope="module")
def three(adapted):
    return {name: adapted("llama", name)[0] for name in SETTINGS}


def test_three_adapters_and_the_plain_model_share_batches_and_each_matches_peft(saved, adapted, three):
    _, path, model = saved("llama")
    expected = {name: adapted("llama", name)[1] for name in SETTINGS} | {"base": scores_of(model)}
    with serve(path, three, "--kv-type", KV_TYPE, "-b", 37) as server, ThreadPoolExecutor(8) as clients:
        names = [*expected] * 2
        for name, ours in zip(names, clients.map(lambda name: score(server, name), names), strict=True):
            for other, theirs in expected.items():
                error = JUDGED(np.abs(ours - theirs))
                assert error < LIMIT if other == name else error > 0.02


@pytest.mark.parametrize("family", ["phi3", "gpt2", "qwen3.5", "granite4"])
def test_fused_transposed_and_reordered_matrices_match_peft(family, saved, adapted):
    folder, expected = adapted(family, "all")
    with serve(saved(family)[1], {"tuned": folder}, "--kv-type", KV_TYPE) as server:
        assert JUDGED(np.abs(score(server, "tuned") - expected)) < LIMIT


LATENT_INPUTS = "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("deepseek-v32", LATENT_INPUTS),
        ("gpt-oss", ("q_proj", "v_proj", "o_proj")),
        ("qwen3-next", ("in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj")),
    ],
)
def test_the_attention_of_the_large_families_matches_peft(family, modules, saved, adapted):
    folder, expected = adapted(family, "all", target_modules=modules)
    with serve(saved(family)[1], {"tuned": folder}, "--kv-type", KV_TYPE) as server:
        assert JUDGED(np.abs(score(server, "tuned") - expected)) < LIMIT
        assert JUDGED(np.abs(score(server, "base") - expected)) > 0.02


def test_latent_attentions_matrices_by_head_are_merged_but_not_served(saved, adapted, tmp_path):
    source, path, _ = saved("deepseek-v32")
    folder, expected = adapted("deepseek-v32", "all", target_modules=("kv_b_proj",))
    assert "merge it" in refusal(path, "--lora", f"a={folder}")
    for base in source, path:
        merged = convert(base, tmp_path / f"{base.stem}.gguf", "f32", "--lora", folder)
        with serve(merged, {}, "--kv-type", KV_TYPE) as server:
            assert JUDGED(np.abs(score(server, "base") - expected)) < LIMIT


def test_every_dialect_reaches_an_adapter_and_it_survives_sleep(saved, three, tmp_path):
    folder = shutil.copytree(saved("llama")[0], tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    text, chat = "Hello there", {"messages": [{"role": "user", "content": "Hello there"}]}
    limit = {"max_tokens": 12, "temperature": 0}
    ollama = {"stream": False, "options": {"num_predict": 12, "temperature": 0}}
    dialects = {
        COMPLETIONS: ({"prompt": text} | limit, lambda r: r["choices"][0]["text"]),
        "/v1/chat/completions": (chat | limit, lambda r: r["choices"][0]["message"]["content"]),
        "/v1/messages": (chat | limit, lambda r: r["content"][0]["text"]),
        "/v1/responses": (
            {"input": text, "max_output_tokens": 12, "temperature": 0},
            lambda r: r["output"][0]["content"][0]["text"],
        ),
        "/api/chat": (chat | ollama, lambda r: r["message"]["content"]),
        "/api/generate": ({"prompt": text} | ollama, lambda r: r["response"]),
    }

    def texts(name):
        replies = {path: server.call(path, model=name, **body) for path, (body, _) in dialects.items()}
        assert {reply["model"] for reply in replies.values()} == {name}
        return {dialects[path][1](reply).strip() for path, reply in replies.items()}

    path = convert(folder, tmp_path / "q8_0.gguf", "q8_0")
    with serve(path, {"tuned": three["all"]}, "--sleep-idle-seconds", 1) as server:
        plain, tuned = texts("base"), texts("tuned")
        assert len(plain) == len(tuned) == 1 and plain != tuned
        wait_until(lambda: not server.get("/v1/models/tuned").json["loaded"], "the model to sleep")
        assert texts("tuned") == tuned


def test_adapters_do_not_wake_with_a_file_that_was_replaced(saved, three, chat_model, tmp_path):
    path = shutil.copy(saved("llama")[1], tmp_path / "model.gguf")
    with serve(path, three) as server:
        before = score(server, "all")
        server.call("/api/generate", keep_alive=0)
        shutil.copy(chat_model, path)
        assert server.post(COMPLETIONS, {"model": "all", "prompt": "x"}).refusal(503)
        wait_until(lambda: "no longer the model" in server.log, "the log to say why")
        shutil.copy(saved("llama")[1], path)
        assert (score(server, "all") == before).all()


def test_a_reply_has_the_same_bits_among_other_adapters_and_never_their_cached_state(saved, three, tmp_path):
    path, names = convert(saved("llama")[0], tmp_path / "q8_0.gguf", "q8_0"), ["base", *three]
    request = {"prompt": TOKENS, "max_tokens": 60, "seed": 1, "ignore_eos": True, "logprobs": 2}
    with serve(path, three, "--no-prefix-cache", "-t", 1) as server:
        alone = {name: answers(server.complete(**request, model=name)) for name in names}
    assert len({str(reply) for reply in alone.values()}) == 4

    def check(server, adapters):
        with ThreadPoolExecutor(4) as clients:
            replies = list(clients.map(lambda name: server.complete(**request, model=name), adapters))
        assert [answers(reply) for reply in replies] == [alone[same] for same in adapters.values()]
        return [cached_tokens(reply) for reply in replies]

    flags = "--cache-dir", tmp_path / "cache", "-b", 37, "-t", 2
    with serve(path, three, *flags) as server:
        assert check(server, {name: name for name in names}) == [0] * 4
        assert check(server, {name: name for name in names}) == [len(TOKENS) - 1] * 4
    # Saved state goes by an adapter's weights, not by its name or its place in the list.
    with serve(path, {"wide": three["all"], "all": three["queries"]}, *flags) as server:
        assert check(server, {"wide": "all", "all": "queries"}) == [len(TOKENS) - 1] * 2


def write_adapter_gguf(folder, out, architecture="llama"):
    """The `wide` adapter, whose matrices keep their order in a GGUF."""
    writer = gguf.GGUFWriter(out, architecture)
    writer.add_type("adapter")
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, SETTINGS["wide"]["lora_alpha"])
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        module, factor = name.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        tensors[f"{names.get_name(module)}.weight.lora_{factor.lower()}"] = values
    finish_gguf(writer, tensors)
    return out


def test_an_adapter_gguf_matches_peft(saved, adapted, tmp_path):
    folder, expected = adapted("llama", "wide")
    file = write_adapter_gguf(folder, tmp_path / "adapter.gguf")
    with serve(saved("llama")[1], {"tuned": file}, "--kv-type", KV_TYPE) as server:
        assert JUDGED(np.abs(score(server, "tuned") - expected)) < LIMIT


def test_adapters_are_listed_and_a_misspelt_one_is_not_the_plain_model(saved, three):
    with serve(saved("llama")[1], three) as server:
        listed = {model["id"]: model.get("parent") for model in server.get("/v1/models").json["data"]}
        assert listed == {"base": None, "all": "base", "queries": "base", "wide": "base"}
        assert server.get("/v1/models/wide").json["id"] == "wide"
        assert [model["name"] for model in server.get("/api/tags").json["models"]] == [*listed]
        assert server.complete([1], model="wide:latest", max_tokens=1)["model"] == "wide"
        assert server.complete([1], max_tokens=1)["model"] == "base"
        assert server.post(COMPLETIONS, {"prompt": [1], "model": "wdie"}).status == 404


def test_a_settings_file_names_adapters(saved, adapted, tmp_path):
    folder, expected = adapted("llama", "queries")
    shutil.copytree(folder, tmp_path / "a=b")
    lines = f"[base]\nmodel = {saved('llama')[1]}\nkv-type = {KV_TYPE}\n"
    lines += f"lora = one={tmp_path}/a=b\nlora = two={folder}\n"
    (tmp_path / "server.ini").write_text(lines)
    with Server("--config", tmp_path / "server.ini") as server:
        assert max(JUDGED(np.abs(score(server, name) - expected)) for name in ["one", "two"]) < LIMIT


def refusal(model, *words):
    result = ingot("serve", model, "--alias", "base", "--port", 0, *words, status=None, timeout=60)
    assert result.returncode in (1, 2)
    return result.stderr


def test_what_cannot_differ_by_request_is_refused_at_the_start(saved, adapted, three, tmp_path):
    path = saved("llama")[1]
    embedding = adapted("llama", "queries", target_modules="model.embed_tokens")[0]
    assert "token_embd.weight" in refusal(path, "--lora", f"a={embedding}")
    whole = adapted("llama", "queries", modules_to_save=("norm",))[0]
    assert "_norm.weight whole" in refusal(path, "--lora", f"a={whole}")
    templated = shutil.copytree(three["queries"], tmp_path / "templated")
    (templated / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    message = refusal(path, "--lora", f"a={templated}")
    assert "another chat template" in message and "remove its tokenizer and template files" in message


def test_bad_adapters_are_refused_at_the_start(saved, three, tmp_path):
    path, good = saved("llama")[1], three["queries"]
    assert "NAME=PATH" in refusal(path, "--lora", good)
    assert "named 'a'" in refusal(path, "--lora", f"a={good}", "--lora", f"a={good}")
    assert "named 'base'" in refusal(path, "--lora", f"base={good}")
    assert "not a LoRA adapter" in refusal(path, "--lora", f"a={path}")
    assert "another model" in refusal(saved("llama-wide-heads")[1], "--lora", f"a={good}")
    foreign = write_adapter_gguf(three["wide"], tmp_path / "foreign.gguf", "qwen3")
    assert "another architecture" in refusal(path, "--lora", f"a={foreign}")
    damaged = shutil.copytree(good, tmp_path / "damaged")
    weights = load_file(damaged / "adapter_model.safetensors")
    save_file(
        {name: value * np.nan for name, value in weights.items()}, damaged / "adapter_model.safetensors"
    )
    assert "NaN" in refusal(path, "--lora", f"a={damaged}")
