"""`ingot convert`: its sources, its outputs and the cache of conversions."""

import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from convert_support import (
    assert_same_tensors,
    bf16_folder,
    convert,
    edit_json,
    f32_folder,
    metadata,
    random_importance,
    save_imatrix,
    save_shards,
    save_weights,
    stored_tensors,
    tensor_values,
)
from mock_hub import Hub
from support import ingot, llama_cpp, llama_cpp_says, tool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return bf16_folder(tmp_path_factory.mktemp("convert") / "small")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_values_and_rope_order(tmp_path):
    weights = f32_folder(tmp_path / "m", intermediate_size=1056, attention_bias=True)
    for name in [name for name in weights if "self_attn" in name]:
        weights[name.replace("weight", "bias")] = weights[name][:, 0].copy()
    save_weights(tmp_path / "m", weights)
    values = tensor_values(convert(tmp_path / "m", tmp_path / "m.gguf", "f32"))
    assert len(values) == len(weights)
    assert np.array_equal(values["blk.1.ffn_down.weight"], weights["model.layers.1.mlp.down_proj.weight"])
    for part in ["weight", "bias"]:
        halves = weights[f"model.layers.0.self_attn.k_proj.{part}"]
        pairs = halves.reshape(2, 2, 32, -1).swapaxes(1, 2).reshape(halves.shape)
        assert np.array_equal(values[f"blk.0.attn_k.{part}"], pairs)


def test_shards_give_the_same_tensors(tmp_path):
    weights = f32_folder(tmp_path / "m")
    single = stored_tensors(convert(tmp_path / "m", tmp_path / "a.gguf", "q8_0"))
    save_shards(tmp_path / "m", weights, 3)
    assert_same_tensors(stored_tensors(convert(tmp_path / "m", tmp_path / "b.gguf", "q8_0")), single)


def test_a_tied_matrix_is_stored_once_under_either_name(tmp_path):
    weights = f32_folder(tmp_path / "m")
    expected = stored_tensors(convert(tmp_path / "m", tmp_path / "m.gguf", "f16"))
    weights["lm_head.weight"] = embedding = weights.pop("model.embed_tokens.weight")
    for saved in [weights, {**weights, "model.embed_tokens.weight": embedding.copy()}]:
        save_weights(tmp_path / "m", saved)
        assert_same_tensors(stored_tensors(convert(tmp_path / "m", tmp_path / "m.gguf", "f16")), expected)
    save_weights(tmp_path / "m", {**weights, "model.embed_tokens.weight": -embedding})
    assert np.array_equal(
        tensor_values(convert(tmp_path / "m", tmp_path / "m.gguf", "f32"))["output.weight"], embedding
    )


def test_llama_cpp_runs_the_result(model, tmp_path):
    out = convert(model, tmp_path / "m.gguf", "Q4_K_M")
    assert "start_header_id" in metadata(out)["tokenizer.chat_template"]
    flags = ["-m", out, "-p", "hello", "-n", 2, "-no-cnv", "-c", 64, "-t", 1]
    assert llama_cpp_says(r"\A\s*(hello)", "llama-completion", *flags)


def test_sampling_defaults(tmp_path):
    settings = bf16_folder(tmp_path / "m") / "generation_config.json"
    settings.write_text('{"temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}')

    def sampling():
        found = metadata(convert(tmp_path / "m", tmp_path / "m.gguf", "q8_0"))
        return {
            key.split(".")[-1]: value for key, value in found.items() if key.startswith("general.sampling.")
        }

    assert sampling() == {"temp": 0.5, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25}
    edit_json(settings, do_sample=False)
    assert sampling()["temp"] == 0


def test_dry_run_gives_the_exact_plan_and_writes_nothing(model, tmp_path):
    arguments = ["convert", model, "-q", "q3_k_m,Q8_0", "-q", "iq4_xs", "-o", tmp_path]
    plan = json.loads(ingot(*arguments, "--dry-run", "--json").stdout)
    text = ingot(*arguments, "--dry-run").stdout
    assert not list(tmp_path.iterdir())
    ingot(*arguments)
    assert [output["quant"] for output in plan["outputs"]] == ["q3_k_m", "q8_0", "iq4_xs"]
    for output in plan["outputs"]:
        path = tmp_path / f"small-{output['quant']}.gguf"
        assert output["files"] == [str(path)]
        assert output["bytes"] == path.stat().st_size
        assert f"{output['bytes']} bytes" in text
        written = [
            (name, kind.lower(), shape, len(data))
            for name, (kind, shape, data) in stored_tensors(path).items()
        ]
        assert [(t["name"], t["type"], t["shape"], t["bytes"]) for t in output["tensors"]] == written
        assert path.read_bytes() == convert(model, tmp_path / "alone.gguf", output["quant"]).read_bytes()


def test_default_quant_and_name(model, tmp_path):
    ingot("convert", model, cwd=tmp_path)
    ingot("convert", f"{model}:Q5_K", cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["small-q5_k_m.gguf", "small-q8_0.gguf"]


def test_the_file_depends_on_its_inputs_only(model, tmp_path):
    matrix = save_imatrix(tmp_path / "im.gguf", random_importance(convert(model, tmp_path / "f.gguf", "f16")))
    first = convert(model, tmp_path / "a.gguf", "q4_k_m", "--imatrix", matrix, "-t", 1)
    moved = shutil.copytree(model, tmp_path / "elsewhere" / model.name)
    second = convert(
        moved, tmp_path / "b.gguf", "q4_k_m", "--imatrix", matrix, "-t", 5, env={"INGOT_ISA": "c"}
    )
    assert first.read_bytes() == second.read_bytes()
    found = metadata(first)
    hashes = dict(zip(found["ingot.source.files"], found["ingot.source.sha256"], strict=True))
    assert hashes == {path.name: sha256(path) for path in model.iterdir()}
    assert found["ingot.imatrix.sha256"] == [sha256(matrix)]
    assert found["ingot.recipe"] == "-q q4_k_m"
    assert "quantize.imatrix.dataset" not in found and found["ingot.text_records"] == ["unknown"]
    assert found["ingot.version"] in ingot("--version").stdout


def test_split_files_pass_both_ways(model, tmp_path):
    whole = convert(model, tmp_path / "whole.gguf", "f16")
    convert(model, tmp_path / "ours.gguf", "f16", "--split-max-size", "500K")
    parts = sorted(tmp_path.glob("ours-*"))
    assert parts[0].name == "ours-00001-of-00005.gguf"
    llama_cpp("llama-gguf-split", "--merge", parts[0], tmp_path / "merged.gguf")
    assert_same_tensors(stored_tensors(tmp_path / "merged.gguf"), stored_tensors(whole))
    llama_cpp("llama-gguf-split", "--split-max-tensors", 7, whole, tmp_path / "theirs")
    joined = convert(tmp_path / "theirs-00001-of-00003.gguf", tmp_path / "joined.gguf", "f16")
    assert_same_tensors(stored_tensors(joined), stored_tensors(whole))
    assert "split.count" not in metadata(joined)
    again = ingot(
        "convert", model, "-q", "f16", "-o", tmp_path / "ours.gguf", "--split-max-size", "500K", status=1
    )
    assert "already exists" in again.stderr


def test_requantizing_must_be_asked_for(model, tmp_path):
    q8 = convert(model, tmp_path / "q8.gguf", "q8_0")
    assert (
        "--allow-requantize"
        in ingot("convert", q8, "-q", "q4_0", "-o", tmp_path / "q4.gguf", status=1).stderr
    )
    plain = convert(q8, tmp_path / "f32.gguf", "f32")
    assert_same_tensors(
        stored_tensors(convert(q8, tmp_path / "q4.gguf", "q4_0", "--allow-requantize")),
        stored_tensors(convert(plain, tmp_path / "expected.gguf", "q4_0")),
    )


@pytest.fixture
def resolve(tmp_path):
    def call(*args):
        result = tool("resolve_model", *args, env={"INGOT_CACHE": tmp_path / "cache"})
        return Path(result.stdout), "once" in result.stderr

    return call


def test_a_folder_is_converted_once_until_it_changes(resolve, tmp_path):
    weights = f32_folder(tmp_path / "m")
    first, converted = resolve(tmp_path / "m")
    assert converted and first.name.endswith("q8_0.gguf")
    (tmp_path / "m" / "README.md").write_text("not an input")
    assert resolve(tmp_path / "m") == (first, False)
    other, _ = resolve(f"{tmp_path / 'm'}:f16", "q4_0")
    assert metadata(other)["ingot.recipe"] == "-q q4_0"

    before = (tmp_path / "m" / "model.safetensors").stat()
    weights["model.norm.weight"][:] = 2
    save_weights(tmp_path / "m", weights)
    os.utime(tmp_path / "m" / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    second, converted = resolve(tmp_path / "m")
    assert converted and not first.exists()
    assert (tensor_values(second)["output_norm.weight"] == 2).all()

    os.truncate(second, 1000)
    assert resolve(tmp_path / "m") == (second, True)


def test_processes_share_one_conversion(resolve, model):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(resolve, [model] * 4))
    assert len({path for path, _ in results}) == 1
    assert sum(converted for _, converted in results) == 1


def test_a_gguf_runs_as_it_is_unless_another_quant_is_asked_for(resolve, model, tmp_path):
    path = convert(model, tmp_path / "m.gguf", "f16")
    assert resolve(path) == resolve(path, "F16") == (path, False)
    assert metadata(resolve(path, "q6_k")[0])["ingot.source.sha256"] == [sha256(path)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ["HF_HUB_OFFLINE", "HF_TOKEN"]:
            monkeypatch.delenv(name, raising=False)
        yield server


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_hub_model_names_its_commit(hub, model, tmp_path):
    commit = hub.publish("acme/tiny", contents(model))
    ingot("convert", "acme/tiny:q4_0", cwd=tmp_path)
    found = metadata(tmp_path / "tiny-q4_0.gguf")
    assert (found["ingot.source.repo"], found["ingot.source.commit"]) == ("acme/tiny", commit)
    assert found["ingot.source.sha256"][0] == sha256(model / "model.safetensors")


def test_weights_that_cannot_be_converted_are_not_downloaded(hub, model, tmp_path):
    hub.publish("acme/tiny", contents(model))
    hub.publish("acme/odd", {**contents(model), "config.json": b'{"model_type": "unheard_of"}'})
    assert "unheard_of" in ingot("convert", "acme/odd", cwd=tmp_path, status=1).stderr
    for name, text, words in [
        ("tokenizer.json", b'{"model": {"type": "Unigram"}}', "Unigram"),
        ("tokenizer_config.json", b'{"chat_template": 1}', "chat_template must be"),
        ("generation_config.json", b'{"top_k": "5"}', "top_k must be"),
        ("modules.json", b'[{"type": "Router"}]', "'Router' is not supported"),
        ("adapter_config.json", b'{"peft_type": "IA3"}', "peft_type"),
    ]:
        hub.publish(f"acme/{name[:-5]}", {**contents(model), name: text})
        assert words in ingot("convert", f"acme/{name[:-5]}", cwd=tmp_path, status=1).stderr
    assert "choose from" in ingot("convert", "acme/tiny:q9_9", cwd=tmp_path, status=2).stderr
    assert hub.asked("config.json") and not hub.asked("safetensors")


def test_a_quant_picks_from_a_repository_of_gguf_files(hub, resolve, model, tmp_path):
    (tmp_path / "files").mkdir()
    convert(model, tmp_path / "files", "q4_k_m,q8_0")
    hub.publish("acme/quants", contents(tmp_path / "files"))
    path, converted = resolve("acme/quants:q4_k_m", "Q8_0")
    assert (path.name, converted) == ("small-q8_0.gguf", False)
