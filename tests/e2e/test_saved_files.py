"""Files as people really save them: each gives the clean file's result, or a message that names the cause."""

import json
import shutil

import pytest
from gguf import GGUFReader
from support import FIXTURES, ingot

MODEL = FIXTURES / "tiny-q8_0.gguf"
FORMS = {
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}
forms = pytest.mark.parametrize("form", FORMS)


def spaced(value):
    """JSON with blank lines."""
    return "\n" + json.dumps(value, indent=1, ensure_ascii=False).replace("\n", "\n \n") + "\n\n"


def converted(folder, out):
    """The file's keys and tensors, less its name and the hashes of its source."""
    ingot("convert", folder, "-q", "q8_0", "-t", 1, "-o", out)
    file = GGUFReader(out)
    own = ("ingot.source", "general.name")
    keys = {key: field.contents() for key, field in file.fields.items() if not key.startswith(own)}
    return keys, {tensor.name: tensor.data.tobytes() for tensor in file.tensors}


@pytest.fixture(scope="module")
def clean(chat_folder, tmp_path_factory):
    return converted(chat_folder, tmp_path_factory.mktemp("clean") / "clean.gguf")


@pytest.fixture
def folder(chat_folder, tmp_path):
    return shutil.copytree(chat_folder, tmp_path / "modèle 模型 (1)")


def update(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes if path.exists() else changes))


@forms
def test_a_folder_converts_to_the_same_model(folder, clean, tmp_path, form):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_bytes(FORMS[form](settings["chat_template"]))
    update(folder / "tokenizer_config.json", chat_template=None)
    for path in folder.glob("*.json"):
        path.write_bytes(FORMS[form](spaced(json.loads(path.read_text()))))
    assert converted(folder, tmp_path / "sortie é.gguf") == clean


def test_a_hub_snapshot_of_links_converts(folder, clean, tmp_path):
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(folder / f"blob{number}")
        (snapshot / path.name).symlink_to(f"../../{folder.name}/blob{number}")
    (tmp_path / "link").symlink_to(snapshot)
    assert converted(tmp_path / "link", tmp_path / "out.gguf") == clean
    (snapshot / "model.safetensors").resolve().unlink()
    assert "model.safetensors" in ingot("convert", snapshot, "-o", tmp_path / "no.gguf", status=1).stderr


def test_nan_and_infinity_are_harmless_in_keys_that_are_not_read(folder, clean, tmp_path):
    update(folder / "config.json", time_step_limit=[0.0, float("inf")], low=float("-inf"), loss=float("nan"))
    assert converted(folder, tmp_path / "out.gguf") == clean


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "1"])
@pytest.mark.parametrize(
    ("name", "key"),
    [("config.json", "rope_theta"), ("config.json", "rms_norm_eps"), ("generation_config.json", "top_p")],
)
def test_in_keys_that_are_read_they_are_named(folder, tmp_path, name, key, value):
    update(folder / name, **{key: value})
    assert f"{name}: {key} must be" in ingot("convert", folder, "-o", tmp_path / "no.gguf", status=1).stderr


def test_an_end_token_is_never_dropped_silently(folder, tmp_path):
    update(folder / "generation_config.json", eos_token_id=[316.0])
    assert 316 in converted(folder, tmp_path / "out.gguf")[0]["ingot.tokenizer.end_token_ids"]
    update(folder / "generation_config.json", eos_token_id=["316"])
    message = ingot("convert", folder, "-o", tmp_path / "no.gguf", status=1).stderr
    assert "generation_config.json: eos_token_id" in message


def imatrix_sums(corpus):
    out = corpus.with_name("imatrix.gguf")
    ingot("imatrix", MODEL, "--corpus", corpus, "-c", 16, "-t", 1, "-o", out)
    return [tensor.data.tobytes() for tensor in GGUFReader(out).tensors]


@forms
def test_corpora(tmp_path, form):
    records = [{"text": "Un café, s'il vous plaît."}, {"messages": [{"role": "user", "content": "Ça va ?"}]}]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    text = "Un café,\ns'il vous plaît.\n\nMerci bien, et à demain."
    for name, plain, saved in [
        ("a.txt", text, text + "\n"),
        ("a.jsonl", "\n".join(lines), "\n" + "\n \n".join(lines) + "\n\n"),
    ]:
        (tmp_path / name).write_text(plain)
        (tmp_path / f"thé {name}").write_bytes(FORMS[form](saved))
        assert imatrix_sums(tmp_path / f"thé {name}") == imatrix_sums(tmp_path / name)


@forms
def test_prompts_templates_schemas_and_grammars(tmp_path, form):
    def saved(name, text):
        (tmp_path / f"thé {name}").write_bytes(FORMS[form](text))
        return tmp_path / f"thé {name}"

    def reply(*options):
        result = ingot("run", MODEL, "-n", 8, "--temp", 0, "-t", 1, *options)
        return result.stdout, result.stderr.split("prompt: ")[1].split()[0]

    assert reply("-f", saved("prompt.txt", "Un café,\nmerci.\n")) == reply("-p", "Un café,\nmerci.")
    template = saved("chat.jinja", "{% for m in messages %}\né {{ m.content }}\n{% endfor %}\n")
    request = FORMS[form](spaced({"messages": [{"role": "user", "content": "à"}]}))
    assert ingot("template", template, input=request).stdout == "é à\n"
    for flag, path in [
        ("--schema", saved("schema.json", spaced({"enum": ["é"]}))),
        ("--grammar-file", saved("rules.gbnf", '\nroot ::= quote "é" quote\n\nquote ::= ["]\n\n')),
    ]:
        ingot("grammar", flag, path, input='"é"')
        ingot("grammar", flag, path, input='"e"', status=1)


@forms
def test_contracts_receipts_and_manifests(tmp_path, form):
    copy = shutil.copytree(FIXTURES, tmp_path / "mes modèles")
    for path in copy.rglob("*.json"):
        path.write_bytes(FORMS[form](spaced(json.loads(path.read_text()))))
    ingot("select", "--contract", copy / "contract.json", copy / "tiny.receipt.json")
    ingot("split", copy / "split", "--verify")


def test_a_gate_of_nan_is_not_taken_for_none(tmp_path):
    contract = shutil.copy(FIXTURES / "contract.json", tmp_path / "contract.json")
    update(contract, quality={"max_kl_mean": 1, "max_kl_p95": float("nan")})
    result = ingot("select", "--contract", contract, FIXTURES / "tiny.receipt.json", status=2)
    assert "max_kl_p95" in result.stderr


def test_a_legacy_encoding_is_named(tmp_path):
    (tmp_path / "prompt.txt").write_bytes("a\ncafé".encode("cp1252"))
    message = ingot("run", MODEL, "-f", tmp_path / "prompt.txt", status=1).stderr
    assert "prompt.txt: line 2 is not valid UTF-8" in message
