"""No output replaces an input, and no name that ingot makes up replaces another model's file."""

import pytest
from convert_support import bf16_folder, convert, edit_json, hand_made_adapter, metadata
from support import ingot

UP = "model.layers.0.mlp.up_proj"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    convert(bf16_folder(root / "model"), root / "m.gguf", "f16")
    hand_made_adapter(root / "adapter", UP, 256, 256)
    (root / "model" / "additional_chat_templates").mkdir()
    for name in [
        "x.txt",
        "x-q8_0.gguf",
        "t.jinja",
        "model/additional_chat_templates/a.jinja",
        "adapter/notes",
    ]:
        (root / name).write_text("Some text. " * 50)
    (root / "link").symlink_to("x.txt")
    ingot("split", "m.gguf", "--stages", 2, "--split-id", "s", "-o", "stages", cwd=root)
    return root


@pytest.mark.parametrize(
    "command",
    [
        "convert model --calibrate -q q8_0 --corpus x.txt -o x.txt",
        "convert model --bpw 5 --corpus t.jinja --corpus link -o ./x.txt",
        "convert model --calibrate -q q4_0,q8_0 --corpus x-q8_0.gguf -o x.gguf",
        "convert model -o model/additional_chat_templates/a.jinja",
        "convert model -o model/tokenizer.json",
        "convert model --lora adapter -o adapter/notes",
        "convert m.gguf --lora adapter -o adapter/adapter_config.json",
        "convert m.gguf -o m.gguf",
        "patch m.gguf --chat-template-file t.jinja -o t.jinja",
        "split stages --join -o MANIFEST",
    ],
)
def test_no_output_replaces_an_input(inputs, command):
    before = contents(inputs)
    words = [next(inputs.glob("stages/**/*.json")) if w == "MANIFEST" else w for w in command.split()]
    result = ingot(*words, cwd=inputs, status=None)
    assert result.returncode in (1, 2) and "is one of the inputs" in result.stderr
    assert contents(inputs) == before


def test_default_names_tell_adapters_and_checkpoints_apart(tmp_path):
    ingot("convert", bf16_folder(tmp_path / "base"), cwd=tmp_path)
    for run in ["one", "two"]:
        ingot("convert", bf16_folder(tmp_path / run / "checkpoint-500"), cwd=tmp_path)
        adapter = hand_made_adapter(tmp_path / run / "checkpoint-9", UP, 256, 256)
        ingot("convert", "base", "--lora", f"{adapter}/", cwd=tmp_path)
    names = [
        "base",
        "one-checkpoint-500",
        "two-checkpoint-500",
        "base-one-checkpoint-9",
        "base-two-checkpoint-9",
    ]
    assert {path.name for path in tmp_path.glob("*.gguf")} == {f"{name}-q8_0.gguf" for name in names}


@pytest.mark.parametrize("output", [[], ["-o", "."]])
def test_a_default_name_replaces_only_a_file_of_the_same_weights(tmp_path, output):
    first, out = bf16_folder(tmp_path / "one" / "final"), tmp_path / "final-q8_0.gguf"
    other = bf16_folder(tmp_path / "two" / "final", seed=1)
    ingot("convert", first, *output, cwd=tmp_path)
    edit_json(first / "tokenizer_config.json", chat_template="mended")
    ingot("convert", first, *output, cwd=tmp_path)
    assert metadata(out)["tokenizer.chat_template"] == "mended"

    before = contents(tmp_path)
    result = ingot("convert", other, "-q", "q4_0,q8_0", *output, cwd=tmp_path, status=1)
    assert "final-q8_0.gguf: exists, and was not made from these weights" in result.stderr
    assert contents(tmp_path) == before
    ingot("convert", other, "-o", out)
    assert out.read_bytes() != before[out]

    out.write_text("notes")
    ingot("convert", first, *output, cwd=tmp_path, status=1)
    assert out.read_text() == "notes"


def test_the_default_importance_matrix_replaces_only_the_same_models(inputs, tmp_path):
    def measure(model, *options, **expected):
        words = ["--corpus", inputs / "x.txt", "-c", 32, "-t", 1, *options]
        return ingot("imatrix", model, *words, cwd=tmp_path, env={"INGOT_CACHE": tmp_path / "c"}, **expected)

    other, out = bf16_folder(tmp_path / "other", seed=1), tmp_path / "imatrix.gguf"
    measure(inputs / "m.gguf", "--chunks", 1)
    measure(inputs / "m.gguf", "--chunks", 2)
    assert "not known to be this model's" in measure(other, status=1).stderr
    assert metadata(out)["imatrix.chunk_count"] == 2
    measure(other, "--chunks", 3, "-o", "imatrix.gguf")
    assert metadata(out)["imatrix.chunk_count"] == 3


def test_an_output_folder_is_made(inputs, tmp_path):
    ingot("convert", inputs / "model", "-o", "quants/new/", "--dry-run", cwd=tmp_path)
    assert not list(tmp_path.iterdir())
    ingot("convert", inputs / "model", "-o", "quants/new/", cwd=tmp_path)
    assert (tmp_path / "quants/new/model-q8_0.gguf").exists()
