"""`ingot split`: its files as the gguf package reads them, and what it refuses."""

import hashlib
import json
import resource
import shutil

import gguf
import pytest
from cluster_support import complaint, edit_manifest, flip_byte, manifest_path, split, swap
from convert_support import make_model
from serving import Server, answers
from support import INGOT, ingot, run

LAYERS = 6
REFERENCE = "hf://acme/tiny@main/model.gguf"


def make_gguf(folder, tied, seed=0):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": LAYERS, "vocab_size": 800}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    make_model.make_model(folder, "smollm2-135m", seed, **sizes, **heads, tie_word_embeddings=tied)
    ingot("convert", folder, "-q", "q8_0", "-o", folder / "model.gguf")
    return folder / "model.gguf"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("tied"), True)


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return make_gguf(tmp_path_factory.mktemp("untied"), False, seed=1)


def digest(*parts):
    value = 0xCBF29CE484222325
    for byte in b"".join(part.encode() + b"\xff" for part in parts):
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return f"{value:016x}"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def tensors(path):
    return {
        t.name: (t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in gguf.GGUFReader(path).tensors
    }


def ranges(stages):
    return [stage["layer_range"] for stage in stages]


def refusal(*args, status=1):
    return complaint(ingot("split", *args, status=status).stderr)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind, count", [("tied", 1), ("tied", 3), ("untied", 2), ("untied", LAYERS)])
def test_stages_hold_what_they_need_and_join_again(request, tmp_path, kind, count):
    model = request.getfixturevalue(kind)
    whole, name = tensors(model), sha256(model)
    split_id = "split-" + digest("split", name, "gguf-layer-contiguous-v1")
    stages, next_layer = split(model, tmp_path, count), 0
    for index, stage in enumerate(stages):
        assert stage["path"] == tmp_path / "shards" / split_id / f"stage-{index:05}.gguf"
        manifest = json.loads(manifest_path(stage).read_text())
        expected = {"model_digest": digest("model", name), "split_id": split_id, "source_sha256": name}
        expected |= {"stage_index": index, "stage_count": count, "content_sha256": sha256(stage["path"])}
        assert {key: manifest[key] for key in expected} == expected
        first, end = manifest["layer_range"]
        assert next_layer == first < end
        next_layer = end
        starts = [f"blk.{layer}." for layer in range(first, end)] + ["token_embd."] * (first == 0)
        if end == LAYERS:
            starts += ["output_norm.", "token_embd." if kind == "tied" else "output."]
        assert tensors(stage["path"]) == {n: t for n, t in whole.items() if n.startswith(tuple(starts))}
    assert next_layer == LAYERS and len(files(tmp_path)) == 2 * count
    assert "every stage is sound" in ingot("split", "--verify", tmp_path).stdout
    ingot("split", "--join", tmp_path, "-o", tmp_path / "joined.gguf")
    assert (tmp_path / "joined.gguf").read_bytes() == model.read_bytes()


def test_balance(tied, tmp_path):
    """The embedding is as large as two layers, and only the last stage multiplies by it."""
    assert ranges(split(tied, tmp_path / "a", 3)) == [[0, 1], [1, 5], [5, 6]]
    assert ranges(split(tied, tmp_path / "b", 2)) == [[0, 3], [3, 6]]
    assert ranges(split(tied, tmp_path / "c", 2, "--memory", "24G,16G")) == [[0, 4], [4, 6]]
    assert ranges(split(tied, tmp_path / "d", 2, "--balance", "speed")) == [[0, 4], [4, 6]]
    assert len(json.loads(ingot("split", tied, "--memory", "1G,1G,1G", "-o", tmp_path, "--json").stdout)) == 3
    assert "would need" in refusal(tied, "--memory", "50k,50k", "-o", tmp_path / "e")


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--stages 0", "at least one stage"),
        ("--stages 7", "at most 6 stages"),
        ("", "--stages or --memory"),
        ("--stages 3 --memory 1G,1G", "must name 3 sizes"),
        ("--memory 1G,", "is not a size"),
        ("--memory 1G,0", "stage 1 no memory"),
        ("--stages 2 --split-id=", "split id is empty"),
        ("--stages 2 --split-id ../up", "only letters, digits"),
        ("--stages 2 --reference s3://acme/tiny@main/m.gguf", "scheme is not hf://"),
        ("--stages 2 --reference hf://@main/m.gguf", "repository is missing"),
        ("--stages 2 --reference hf://acme/tiny/m.gguf", "revision is missing"),
        ("--stages 2 --reference hf://acme/tiny@main", "path is missing"),
        ("--verify", "leave out -o"),
    ],
)
def test_wrong_usage_writes_nothing(tied, tmp_path, flags, words):
    assert words in refusal(tied, "-o", tmp_path / "out", *flags.split(), status=2)
    assert not any(tmp_path.iterdir())


def test_overwriting(tied, untied, tmp_path):
    stages = split(tied, tmp_path, 2)
    before = files(tmp_path)
    assert "--split-id" in refusal(tied, "--stages", 3, "-o", tmp_path)
    assert "another model" in refusal(
        untied, "--stages", 2, "-o", tmp_path, "--split-id", stages[0]["split_id"]
    )
    little_room = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))}
    ingot("split", tied, "--memory", "1G,9G", "-o", tmp_path, status=1, **little_room)
    assert files(tmp_path) == before and len(list((tmp_path / "shards").iterdir())) == 1

    assert ranges(split(tied, tmp_path, 2, "--memory", "1G,9G")) != ranges(stages)
    ingot("split", "--verify", tmp_path)
    split(tied, tmp_path, 3, "--split-id", "three_ways")
    assert "several splits" in refusal("--verify", tmp_path, status=2)
    assert "has no split other" in refusal("--verify", tmp_path, "--split-id", "other")
    ingot("split", "--verify", tmp_path, "--split-id", "three_ways")
    ingot("split", "--verify", tmp_path / "shards/three_ways")
    assert "one of the stages" in refusal(
        "--join", stages[0]["path"].parent, "-o", stages[1]["path"], status=2
    )


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"stage_count": 0}, "has 0 stages"),
        ({"stage_index": 3}, "index 3 is out of range"),
        ({"layer_range": [2, 2]}, "[2, 2) is empty"),
        ({"layer_range": [1, 7]}, "outside the model"),
        ({"content_sha256": ""}, "content hash is empty"),
        ({"content_sha256": "abc"}, "not a SHA-256"),
        ({"version": 2}, "version 2"),
        ({"stage_index": "1"}, "not a whole number"),
        ({"content_sha256": "0" * 64}, "wrong content hash"),
    ],
)
def test_bad_manifest(tied, tmp_path, changes, words):
    edit_manifest(split(tied, tmp_path, 3)[1], **changes)
    assert words in refusal("--verify", tmp_path)


@pytest.mark.parametrize("with_manifest", [True, False])
@pytest.mark.parametrize(
    "kind, count, flags, words",
    [
        ("tied", 3, "--reference hf://acme/tiny@v2/model.gguf", "wrong model digest"),
        ("tied", 3, "--split-id mine", "wrong split id"),
        ("tied", 2, "", "wrong stage count"),
        ("tied", 3, "--memory 3G,1G,3G", "wrong layer range"),
        ("untied", 3, "", "different source bytes"),
    ],
)
def test_a_stage_of_another_split(request, tied, tmp_path, kind, count, flags, words, with_manifest):
    ours = split(tied, tmp_path / "ours", 3, "--reference", REFERENCE)
    model = request.getfixturevalue(kind)
    other = split(model, tmp_path / "other", count, "--reference", REFERENCE, *flags.split())[1]
    shutil.copy(other["path"], ours[1]["path"])
    if with_manifest:
        shutil.copy(manifest_path(other), manifest_path(ours[1]))
    error = refusal("--join", tmp_path / "ours", "-o", tmp_path / "joined.gguf")
    assert "stage 1: " in error and words in error and not (tmp_path / "joined.gguf").exists()


def test_swapped_damaged_and_missing_stages(tied, tmp_path):
    stages = split(tied, tmp_path, 3)
    swap(stages[1]["path"], stages[2]["path"])
    assert "wrong stage index" in refusal("--verify", tmp_path)
    swap(stages[1]["path"], stages[2]["path"])
    for offset in (0, 30, -100):
        flip_byte(stages[2]["path"], offset)
        assert "stage-00002.gguf: wrong content hash" in refusal("--verify", tmp_path)
        flip_byte(stages[2]["path"], offset)
    stages[1]["path"].unlink()
    assert "stage-00001.gguf: is missing" in refusal("--verify", tmp_path)


def test_one_process_needs_no_mpi(tied, tmp_path):
    assert "libmpi" not in run("ldd", INGOT).stdout
    split(tied, tmp_path / "one", 1)
    body = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "logprobs": 3}
    with Server(tied) as whole, Server(tmp_path / "one") as staged:
        assert answers(staged.complete(**body)) == answers(whole.complete(**body))
        with open(f"/proc/{staged.process.pid}/maps") as maps:
            assert "libmpi" not in maps.read()
    split(tied, tmp_path / "two", 2)
    assert "mpirun -n 2" in complaint(ingot("serve", tmp_path / "two", "--port", 0, status=1).stderr)
