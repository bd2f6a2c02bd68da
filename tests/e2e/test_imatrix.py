"""ingot imatrix against llama-imatrix, and the corpora that it reads."""

import json
import random

import numpy as np
import pytest
from convert_support import (
    assert_same_tensors,
    convert,
    edit_json,
    f32_folder,
    metadata,
    save_weights,
    stored_tensors,
    tensor_values,
)
from support import ingot, llama_cpp

CHUNK = 32
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
SENTENCES = ["The ore is melted.", "Slag floats; skim it!", "Ingots cool in 12 moulds", "naïve café \\n"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("imatrix") / "small"
    weights = f32_folder(path, tie_word_embeddings=False)
    # Norms far from uniform, so that a matrix given another's input shows.
    save_weights(
        path, {name: values * 20 if values.ndim == 1 else values for name, values in weights.items()}
    )
    edit_json(path / "tokenizer_config.json", chat_template=TEMPLATE)
    return path


@pytest.fixture(scope="module")
def model(folder):
    path = convert(folder, folder.parent / "f32.gguf", "f32")
    ingot("patch", path, "--set", "tokenizer.ggml.add_bos_token=bool:true")
    return path


@pytest.fixture(scope="module")
def text(folder):
    path = folder.parent / "text.txt"
    path.write_text("\n".join(random.Random(0).choices(SENTENCES, k=9)) + "\n")
    return path


def measure(model, corpus, out, *options, **run_options):
    ingot("imatrix", model, "--corpus", corpus, "-o", out, "-c", CHUNK, *options, **run_options)
    return out


@pytest.mark.parametrize(
    ("bos", "options"), [(True, []), (False, ["--from-chunk", 1, "--chunks", 2, "--process-output"])]
)
def test_values_agree_with_llama_imatrix(model, text, tmp_path, bos, options):
    patched, theirs = tmp_path / "model.gguf", tmp_path / "theirs.gguf"
    ingot("patch", model, "--set", f"tokenizer.ggml.add_bos_token={bos}", "-o", patched)
    ours = measure(patched, text, tmp_path / "ours.gguf", *options)
    llama_cpp(
        "llama-imatrix", "-m", patched, "-f", text, "-o", theirs, "-c", CHUNK, "-b", CHUNK, "-t", 1,
        "--no-ppl", "-fa", "off", *options,
    )  # fmt: skip
    a, b = tensor_values(ours), tensor_values(theirs)
    assert a.keys() == b.keys() and len(a) >= 2 * 14
    for name in a:
        np.testing.assert_allclose(
            a[name], b[name], rtol=0 if name.endswith("counts") else 0.01, err_msg=name
        )
    for key in "imatrix.chunk_count", "imatrix.chunk_size", "general.type":
        assert metadata(ours)[key] == metadata(theirs)[key]


def test_llama_quantize_takes_our_file(model, text, tmp_path):
    matrix, theirs = measure(model, text, tmp_path / "imatrix.gguf"), tmp_path / "theirs.gguf"
    llama_cpp("llama-quantize", "--imatrix", matrix, model, theirs, "q4_k_m", 1)
    ours = convert(model, tmp_path / "ours.gguf", "q4_k_m", "--imatrix", matrix)
    assert_same_tensors(stored_tensors(ours), stored_tensors(theirs))
    ingot("diff", ours, convert(model, tmp_path / "plain.gguf", "q4_k_m"), status=1)


@pytest.mark.parametrize("quant", ["f32", "q4_k_m"])
def test_the_same_file_for_any_threads_and_batch(model, text, tmp_path, quant):
    path = convert(model, tmp_path / "model.gguf", quant)
    files = {
        measure(path, text, tmp_path / "out.gguf", "-c", 70, "--device", "cpu", *options).read_bytes()
        for options in (["-t", 1], ["-t", 3], ["-t", 2, "-b", 9])
    }
    assert len(files) == 1


def test_a_folder_runs_unquantized(folder, text, tmp_path):
    exact = measure(convert(folder, tmp_path / "f32.gguf", "f32"), text, tmp_path / "exact.gguf")
    found = measure(folder, text, tmp_path / "found.gguf", env={"INGOT_CACHE": tmp_path / "cache"})
    assert found.read_bytes() == exact.read_bytes()


def test_every_form_of_corpus_gives_its_tokens(model, tmp_path):
    keys = metadata(model)
    bos, eos = (
        keys["tokenizer.ggml.tokens"][keys[f"tokenizer.ggml.{end}_token_id"]] for end in ("bos", "eos")
    )
    records = [{"text": SENTENCES[0]}, {"messages": [{"role": "user", "content": SENTENCES[1]}]}] * 3
    lines = "".join(json.dumps(record) + "\n" for record in records)
    spelled = f"{bos}{SENTENCES[0]}{bos}user: {SENTENCES[1]}{eos}" * 3

    def sums(name, content, *options):
        (tmp_path / name).write_bytes(content.encode())
        return stored_tensors(measure(model, tmp_path / name, tmp_path / "out.gguf", *options))

    expected = sums("plain.txt", spelled, "--parse-special")
    assert sums("plain.txt", spelled) != expected
    assert sums("records.jsonl", lines) == expected
    assert sums("unnamed", "\ufeff\n" + lines.replace("\n", "\r\n \r\n")) == expected
    assert sums("unnamed", lines.replace("\n", "\r")) == expected
    assert sums("array.json", json.dumps(records, indent=2)) == expected
    assert stored_tensors(measure(model, "-", tmp_path / "out.gguf", input=lines)) == expected


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("c.txt", b"", "holds no text"),
        ("c.txt", b"[1] short", "need at least 32"),
        ("c.txt", b"fine\n\x1f\x8b", "line 2 is not valid UTF-8"),
        ("c.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3"),
        ("c.txt", b'{"text": "a"}\n{"prompt": "b"}', "line 2: is neither"),
    ],
)
def test_a_bad_corpus_is_named_and_loses_nothing(model, tmp_path, name, content, words):
    corpus, out = tmp_path / name, tmp_path / "out.gguf"
    corpus.write_bytes(content)
    out.write_text("earlier")
    message = ingot("imatrix", model, "-f", corpus, "-o", out, "-c", CHUNK, status=1).stderr
    assert f"{name}: " in message and words in message and out.read_text() == "earlier"


def test_wrong_usage(model, text):
    assert "--corpus" in ingot("imatrix", model, status=2).stderr
    for taken in model, text:
        assert "is one of the inputs" in ingot("imatrix", model, "-f", text, "-o", taken, status=2).stderr


def test_damaged_weights_are_named(model, text, tmp_path):
    weight = stored_tensors(model)["blk.1.ffn_norm.weight"][2]
    damaged = tmp_path / "damaged.gguf"
    damaged.write_bytes(model.read_bytes().replace(weight, np.float32(np.nan).tobytes() + weight[4:]))
    result = ingot("imatrix", damaged, "-f", text, "-o", tmp_path / "out.gguf", "-c", CHUNK, status=1)
    assert "tensor blk.1.ffn_" in result.stderr and not (tmp_path / "out.gguf").exists()
