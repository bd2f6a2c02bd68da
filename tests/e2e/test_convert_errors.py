"""Bad input gets one error that names the cause, and an earlier output stays whole."""

import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from convert_support import (
    bf16_folder,
    convert,
    edit_json,
    f32_folder,
    random_importance,
    save_imatrix,
    save_shards,
    save_weights,
)
from support import INGOT, ingot

UP = "model.layers.1.mlp.up_proj.weight"
EARLIER = b"the earlier output"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def weights(folder):
    return f32_folder(folder)


@pytest.fixture
def out(tmp_path):
    """An existing output, which must be untouched and alone in its folder after the test."""
    path = tmp_path / "out" / "out.gguf"
    path.parent.mkdir()
    path.write_bytes(EARLIER)
    yield path
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == EARLIER


@pytest.fixture
def refused(folder, out):
    def check(*words, model=folder, options=(), status=1, **run_options):
        result = ingot("convert", model, "-o", out, *options, status=status, **run_options)
        errors = [line for line in result.stderr.splitlines() if line.startswith("ingot: ")]
        assert len(errors) == 1 and not result.stdout
        assert [word for word in map(str, words) if word not in errors[0]] == [], errors[0]

    return check


@pytest.mark.parametrize("quant", ["f32", "q4_k_m"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_weights(value, quant, folder, weights, refused):
    weights[UP][-1, -1] = value
    shards = save_shards(folder, weights, 2)
    refused(shards[list(weights).index(UP) % 2], UP, "NaN or infinity", options=["-q", quant])


def test_nan_in_a_gguf_tensor_that_is_only_copied(folder, weights, refused, tmp_path):
    path = convert(folder, tmp_path / "f32.gguf", "f32")
    norm = weights["model.norm.weight"].tobytes()
    path.write_bytes(path.read_bytes().replace(norm, np.float32("nan").tobytes() + norm[4:]))
    refused(path, "output_norm.weight", "NaN", model=path)


def test_values_too_large_for_the_type(folder, weights, refused, tmp_path):
    weights[UP][0, 0] = 1e5
    save_weights(folder, weights)
    refused(UP, "too large for f16", "bf16", options=["-q", "f16"])
    convert(folder, tmp_path / "fits.gguf", "bf16,q8_0")


def test_missing_shard_and_index(folder, weights, refused):
    shards = save_shards(folder, weights, 3)
    shards[1].unlink()
    refused(shards[1], "is missing")
    index = folder / "model.safetensors.index.json"
    edit_json(index, weight_map={UP: "../model.safetensors"})
    refused(index, UP, "same folder")
    index.unlink()
    refused(index, "is missing")


@pytest.mark.parametrize(
    "size, words", [(0, "not a safetensors"), (100, "past the end"), (10**6, "ends at byte")]
)
def test_truncated_weights(size, words, folder, weights, refused):
    os.truncate(folder / "model.safetensors", size)
    refused(folder / "model.safetensors", words, "download")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_truncated_settings(name, folder, weights, refused):
    os.truncate(folder / name, 99)
    refused(folder / name, "not valid JSON", "download it again")


def test_lfs_pointer(folder, weights, refused):
    pointer = folder / "model.safetensors"
    pointer.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n")
    refused(pointer, "git lfs pull")
    refused(pointer, "git lfs pull", model=pointer)


def test_pickle_weights(folder, weights, refused):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "pickle", "save_pretrained")


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"model_type": "unheard_of"}, ["config.json", "unheard_of", "llama"]),
        ({"intermediate_size": 512}, ["model.safetensors", "mlp.", "256 by 256", "config.json"]),
        ({"num_hidden_layers": 3}, ["lack tensor model.layers.2."]),
        ({"num_hidden_layers": 1}, ["model.layers.1.", "no place"]),
        ({"tie_word_embeddings": False}, ["lack tensor lm_head.weight"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["config.json", "hqq", "original"]),
    ],
)
def test_config_that_does_not_fit(changes, words, folder, weights, refused):
    edit_json(folder / "config.json", **changes)
    refused(*words)


def test_sampling_default_that_is_no_number(folder, weights, refused):
    (folder / "generation_config.json").write_text('{"temperature": "0.6"}')
    refused("generation_config.json", "temperature", "number")


def test_integer_weights(folder, weights, refused):
    save_weights(folder, {**weights, UP: weights[UP].astype(np.int8)})
    refused(UP, "I8")


def test_things_that_are_no_model(folder, weights, refused, tmp_path):
    refused("not a GGUF", "folder", model=folder / "model.safetensors")
    refused("no config.json", model=tmp_path)
    matrix = save_imatrix(
        tmp_path / "im.gguf", random_importance(convert(folder, tmp_path / "f.gguf", "f16"))
    )
    refused(matrix, "no model", model=matrix)
    refused(tmp_path / "f.gguf", "not an importance matrix", options=["--imatrix", tmp_path / "f.gguf"])


@pytest.mark.parametrize(
    "other, words",
    [({"intermediate_size": 512}, "blk.0.ffn_down.weight"), ({"num_hidden_layers": 3}, "blk.2.")],
)
def test_imatrix_of_another_model(other, words, weights, refused, tmp_path):
    stranger = convert(bf16_folder(tmp_path / "other", **other), tmp_path / "other.gguf", "f16")
    matrix = save_imatrix(tmp_path / "im.gguf", random_importance(stranger))
    refused(matrix, words, "another model", options=["--imatrix", matrix])


@pytest.mark.parametrize(
    "options, words",
    [
        ("-q q4_k_x", "q4_k_m"),
        ("-q q8_0,", "choose from"),
        ("-q q4_k,Q4_K_M", "twice"),
        ("--tensor-type ffn_down", "REGEX=TYPE"),
        ("--tensor-type (=q8_0", "not a regular expression"),
        ("--output-tensor-type nvfp4", "q6_k"),
    ],
)
def test_wrong_usage(options, words, weights, refused):
    refused(words, options=options.split(), status=2)


def test_too_little_room_is_found_before_any_work(folder, weights, refused, out):
    weights["model.embed_tokens.weight"][0, 0] = np.nan  # the first thing that converting would meet
    save_weights(folder, weights)
    refused(
        out, "free some space", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
    )


def test_the_source_is_never_overwritten(folder, weights, tmp_path):
    path = convert(folder, tmp_path / "f16.gguf", "f16")
    assert "one of the inputs" in ingot("convert", path, "-o", path, status=1).stderr


def is_writing_in(process, place):
    try:
        return any(str(place) in os.readlink(fd) for fd in Path(f"/proc/{process.pid}/fd").iterdir())
    except FileNotFoundError:
        return False


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc to see when writing starts")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_midway(stop, folder, out):
    bf16_folder(folder, intermediate_size=1 << 14)
    arguments = [INGOT, "convert", folder, "-q", "iq4_xs", "-t", "1", "-o", out]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, env={**os.environ, "INGOT_ISA": "c"}) as process:
        while process.poll() is None and not is_writing_in(process, out.parent):
            time.sleep(0.005)
        process.send_signal(stop)
        assert (b"interrupted" in process.communicate()[1]) == (stop == signal.SIGINT)
    assert process.returncode == (1 if stop == signal.SIGINT else -stop)
