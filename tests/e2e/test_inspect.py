"""ingot diff, info and patch, on files that the gguf package writes and reads."""

import json
import resource
import shutil
import signal
import sys

import gguf
import numpy as np
import pytest
from convert_support import bf16_folder, convert, finish_gguf, metadata, stored_tensors, tensor_values
from support import INGOT, ingot, llama_cpp, run

ESCAPE = "red\x1b[31m\x9b\x7f\n"


def report(*args, status=0):
    return json.loads(ingot(*args, "--json", status=status).stdout)


def alien(path, tensors, alignment=None, **strings):
    """A file of an architecture that nobody runs."""
    writer = gguf.GGUFWriter(path, "alien")
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_block_count(3)
    writer.add_embedding_length(64)
    writer.add_head_count(4)
    writer.add_head_count_kv([2, 0, 1])
    for key, value in strings.items():
        (writer.add_array if isinstance(value, list) else writer.add_string)(f"general.{key}", value)
    finish_gguf(writer, tensors)
    return path


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(0, 50, shape).astype(dtype)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return bf16_folder(tmp_path_factory.mktemp("inspect") / "small")


@pytest.fixture(scope="module")
def model(folder):
    return convert(folder, folder.parent / "small.gguf", "q4_k_m")


@pytest.fixture
def parts(folder, tmp_path):
    convert(folder, tmp_path / "split.gguf", "q4_k_m", "--split-max-tensors", 8)
    return sorted(tmp_path.glob("split-*"))


def test_diff_counts_bytes_as_numpy_does(tmp_path):
    a = {"big": noise(301, 333), "half": noise(7, 5, dtype=np.float16), "whole": noise(9, dtype=np.int64)}
    b = {name: values.copy() for name, values in reversed(a.items())}
    b["big"].view(np.uint8).reshape(-1)[::7] ^= np.arange(-(-a["big"].nbytes // 7)).astype(np.uint8)
    b["half"].view(np.uint8)[-1, -1] ^= 0x80
    expected = {name: int((a[name].view(np.uint8) != b[name].view(np.uint8)).sum()) for name in a}
    files = alien(tmp_path / "a", a), alien(tmp_path / "b", b, alignment=128)
    found = report("diff", *files, status=1)
    assert {t["name"]: t["differing_bytes"] for t in found["tensors"]} == expected
    assert {name: row["differing_bytes"] for name, row in found["types"].items()} == {
        "f32": expected["big"],
        "f16": 1,
        "i64": 0,
    }
    total = sum(values.nbytes for values in a.values())
    assert found["overall"]["total_bytes"] == total
    assert found["overall"]["percent"] == pytest.approx(100 * sum(expected.values()) / total)
    rows = [line.split() for line in ingot("diff", *files, status=1).stdout.splitlines()]
    assert ["f16", "1", "1", "70", "1.4286%"] in rows


@pytest.mark.parametrize(
    ("other", "status", "words"),
    [
        ({}, "only_in_a", "only in A:\n  x: f32 4 x 2"),
        ({"x": noise(2, 4), "y": noise(1)}, "only_in_b", "only in B:\n  y: f32 1"),
        ({"x": noise(4, 2)}, "shape_differs", "f32 4 x 2 in A, f32 2 x 4 in B"),
        ({"x": noise(2, 4).view(np.int32)}, "type_differs", "f32 4 x 2 in A, i32 4 x 2 in B"),
    ],
)
def test_diff_fails_on_any_mismatch(tmp_path, other, status, words):
    files = alien(tmp_path / "a", {"x": noise(2, 4)}), alien(tmp_path / "b", other)
    assert report("diff", *files, "--values", status=1)["tensors"][-1]["status"] == status
    assert words in ingot("diff", *files, status=1).stdout


def test_diff_lists_metadata_but_judges_only_tensors(tmp_path):
    words = [str(n) for n in range(900)]
    a = alien(tmp_path / "a", {"x": noise(4)}, name="one", tags=words, old="gone")
    b = alien(
        tmp_path / "b", {"x": noise(4)}, name="two", tags=[*words[:800], "odd", *words[801:]], new="here"
    )
    keys = report("diff", a, b)["metadata"]
    assert set(keys) == {"general.name", "general.tags", "general.old", "general.new"}
    assert keys["general.tags"]["first_difference"] == 800 and keys["general.old"]["b"] is None
    assert 'element 800 is "odd"' in ingot("diff", a, b).stdout


def test_diff_values_across_types(folder, model, tmp_path):
    exact = convert(folder, tmp_path / "exact.gguf", "bf16")
    a, b = tensor_values(exact), tensor_values(model)
    found = report("diff", exact, model, "--values", status=1)["tensors"]
    assert len(found) == len(a)
    for t in found:
        x, y = (side[t["name"]].astype(np.float64).ravel() for side in (a, b))
        assert t["rmse"] == pytest.approx(np.sqrt(np.mean((x - y) ** 2)), rel=1e-6)
        assert t["cosine"] == pytest.approx(x @ y / np.sqrt((x @ x) * (y @ y)), rel=1e-9)


def test_diff_values_of_nan_and_zeros(tmp_path):
    a = alien(tmp_path / "a", {"nan": np.float32([np.nan]), "zeros": np.float32([0, 0])})
    found = report("diff", a, a, "--values")["tensors"]
    assert [(t["rmse"], t["cosine"]) for t in found] == [(None, None), (0, 1)]


def test_diff_reads_split_files(model, parts):
    found = report("diff", parts[0], model)
    assert found["metadata"] == {} and found["overall"]["tensors"] == len(stored_tensors(model))


def test_diff_memory_does_not_grow(tmp_path):
    path, size = tmp_path / "hollow.gguf", 1 << 29
    writer = gguf.GGUFWriter(path, "alien")
    writer.add_tensor_info("x", (size // 4,), np.dtype(np.float32), size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(path, "r+b") as file:
        file.truncate(size + 4096)
    # From a small process, because a child's peak starts at its parent's.
    script = (
        "import os, sys; _, status, use = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)\n"
    )
    script += "print(use.ru_maxrss); sys.exit(status)"
    peak = int(run(sys.executable, "-c", script, INGOT, "diff", path, path).stdout.split()[-1])
    assert peak * (1 if sys.platform == "darwin" else 1024) < 256e6


def test_info_agrees_with_the_gguf_package(folder, model, parts):
    tensors = gguf.GGUFReader(model).tensors
    found = report("info", model, "-c", 128, "--tensors", "--metadata")
    assert (found["family"], found["supported"], found["layers"]) == ("llama", True, 2)
    assert found["parameters"] == sum(t.n_elements for t in tensors)
    assert {name: row["bits_per_weight"] for name, row in found["types"].items()} == {
        t.tensor_type.name.lower(): 8 * t.n_bytes / t.n_elements for t in tensors
    }
    cache = 128 * 2 * 2 * (2 * 64) * 2  # tokens, layers, keys and values, their size, f16
    assert found["memory"]["total_bytes"] == sum(t.n_bytes for t in tensors) + cache
    assert [t["name"] for t in found["tensors"]] == [t.name for t in tensors]
    assert found["metadata"]["llama.attention.layer_norm_rms_epsilon"]["value"] == 1e-5
    hashes = metadata(model)["ingot.source.sha256"]
    assert found["provenance"]["ingot.source.sha256"] == hashes and hashes[0] in ingot("info", model).stdout
    split = report("info", parts[0], "-c", 128, "--kv-type", "q8_0")
    assert split["types"] == found["types"] and split["files"] == list(map(str, parts))
    assert split["memory"]["cache_bytes"] == cache * 34 // 64
    for flags in ("-ctk q8_0 -ctv q4_0", "--cache-type-v=q8_0 --cache-type-k q4_0", "-ctk f32 -ctk q8_0"):
        assert report("info", model, "-c", 128, *flags.split())["memory"]["cache_bytes"] == cache * 34 // 64
    unconverted = report("info", folder, "-c", 128)
    assert (unconverted["parameters"], unconverted["memory"]["cache_bytes"]) == (found["parameters"], cache)


def test_info_on_an_unknown_architecture(tmp_path):
    found = report("info", alien(tmp_path / "a", {"x": noise(3, 5)}), "-c", 64)
    assert (found["family"], found["supported"], found["parameters"]) == ("alien", False, 15)
    assert found["memory"]["cache_bytes"] == 64 * (2 + 0 + 1) * 2 * 16 * 2
    assert report("info", alien(tmp_path / "empty", {}))["memory"]["total_bytes"] is None


def test_text_from_files_is_escaped(tmp_path):
    strings = {"name": ESCAPE, ESCAPE: [ESCAPE], f"source.{ESCAPE}": ESCAPE}
    a, b = alien(tmp_path / "a", {ESCAPE: noise(2)}, **strings), alien(tmp_path / "b", {})
    for args, status in (("info", a, "--metadata", "--tensors"), 0), (("diff", a, b), 1):
        text = ingot(*args, status=status).stdout
        assert "red\\x1b" in text and all(line.isprintable() for line in text.split("\n"))
    assert report("info", a)["name"] == ESCAPE


def test_patch_sets_typed_values_and_keeps_tensors(tmp_path):
    path = alien(tmp_path / "a", {"x": noise(3), "y": noise(5, 7)}, alignment=256, name="old", gone="soon")
    path.chmod(0o600)
    link = tmp_path / "link"
    link.symlink_to(path)
    before = stored_tensors(path)
    changes = {
        "general.name": ("a=b: é", "a=b: é", "STRING"),
        "alien.block_count": ("9", 9, "UINT32"),
        "alien.embedding_length": ("int:65", 65, "UINT32"),
        "alien.attention.head_count_kv": ("[4, 5]", [4, 5], "INT32"),
        "new.big": (f"u64:{2**64 - 1}", 2**64 - 1, "UINT64"),
        "new.small": ("i8:-128", -128, "INT8"),
        "new.real": ("float:0.25", 0.25, "FLOAT32"),
        "new.flag": ("bool:True", True, "BOOL"),
        "new.words": ('string[]:["a", "b\\n"]', ["a", "b\n"], "STRING"),
    }
    options = [word for key, (text, _, _) in changes.items() for word in ("--set", f"{key}={text}")]
    ingot("patch", link, *options, "--remove", "general.gone")
    reader = gguf.GGUFReader(path)
    for key, (_, value, type_name) in changes.items():
        assert (reader.fields[key].contents(), reader.fields[key].types[-1].name) == (value, type_name)
    assert "general.gone" not in reader.fields and stored_tensors(path) == before
    assert [t.data_offset % 256 for t in reader.tensors] == [0, 0]
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


def test_patch_replaces_the_template(model, tmp_path):
    template, out, before = tmp_path / "t.jinja", tmp_path / "out.gguf", model.read_bytes()
    template.write_bytes(b"\xef\xbb\xbf{% for m in messages %}<{{ m.content }}>\r\n{% endfor %}")
    ingot("patch", model, "--chat-template-file", template, "-o", out)
    assert ingot("template", out, input='{"messages": [{"role": "user", "content": "x"}]}').stdout == "<x>\n"
    assert model.read_bytes() == before
    ingot("patch", out, "--chat-template-file", "-", input=metadata(model)["tokenizer.chat_template"])
    assert out.read_bytes() == before
    template.write_text("{% if %}")
    assert "--force" in ingot("patch", out, "--chat-template-file", template, status=1).stderr
    ingot("patch", out, "--chat-template-file", template, "--force")
    assert metadata(out)["tokenizer.chat_template"] == "{% if %}"


def test_patch_a_split_model(model, parts, tmp_path):
    later = [part.stat().st_ino for part in parts[1:]]
    ingot("patch", parts[0], "--set", "general.name=" + "long" * 100)
    assert [part.stat().st_ino for part in parts[1:]] == later
    ingot("patch", parts[0], "-o", parts[1], status=2)
    ingot("patch", parts[0], "-o", tmp_path / "joined.gguf")
    assert list(report("diff", model, tmp_path / "joined.gguf")["metadata"]) == ["general.name"]
    llama_cpp("llama-gguf-split", "--merge", parts[0], tmp_path / "merged.gguf")
    assert stored_tensors(tmp_path / "merged.gguf") == stored_tensors(model)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "nothing to change"),
        (["--set", "general.name"], "is not KEY=VALUE"),
        (["--set", "general.nmae=x"], "did you mean general.name?"),
        (["--set", "llama.block_count=-1"], "'-1' is not a valid u32"),
        (["--set", "llama.block_count=1.5"], "not a valid u32"),
        (["--set", "x=i8:128"], "not a valid i8"),
        (["--set", f"x=u64:{2**64}"], "not a valid u64"),
        (["--set", "x=f32:1e39"], "not a valid f32"),
        (["--set", "x=bool:2"], "not a valid bool"),
        (["--set", "x=u8[]:[1, 256]"], "'256' is not a valid u8"),
        (["--set", "tokenizer.ggml.tokens=a"], "as JSON"),
        (["--set", "general.alignment=u32:64"], "cannot be changed"),
        (["--set", "general.name=fine", "--remove", "nothing"], "there is no key nothing"),
    ],
)
def test_a_refused_patch_changes_nothing(model, args, words):
    before = model.read_bytes()
    assert words in ingot("patch", model, *args, status=2).stderr
    assert model.read_bytes() == before


def test_a_patch_that_cannot_be_written_changes_nothing(model, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    (tmp_path / "blobs").mkdir()
    copy, blob = (shutil.copy(model, tmp_path / name) for name in ("copy.gguf", "blobs/" + "ab" * 32))
    ingot("patch", copy, "--set", "general.name=x", status=1, preexec_fn=limit_file_size)
    assert "with -o" in ingot("patch", blob, "--set", "general.name=x", status=1).stderr
    assert copy.read_bytes() == blob.read_bytes() == model.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["blobs", "copy.gguf"]


def test_a_truncated_file_is_named(model, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(model.read_bytes()[:-1000])
    for args in ("info", cut), ("diff", model, cut), ("patch", cut, "--set", "general.name=x"):
        assert "cut.gguf: tensor" in ingot(*args, status=1).stderr
