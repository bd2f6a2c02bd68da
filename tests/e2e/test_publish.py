"""The licence and base-model keys of a file, and convert --ladder."""

import json
import shutil
from urllib.parse import unquote
from xml.etree import ElementTree

import gguf
import pytest
from convert_support import bf16_folder, convert, hand_made_adapter, metadata
from huggingface_hub import ModelCard, ModelCardData
from markdown_it import MarkdownIt
from mock_hub import Hub
from support import ROOT, ingot

KEYS = gguf.Keys.General
QUICK = "--corpus", ROOT / "bench" / "chat.txt", "--calibration-tokens", 256, "-t", 1


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return bf16_folder(tmp_path_factory.mktemp("publish") / "model", num_hidden_layers=1)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def write_card(folder, **fields):
    ModelCard(f"---\n{ModelCardData(**fields)}\n---\n# A model\n\nlicense: not-this").save(
        folder / "README.md"
    )


def card_keys(path):
    keys = metadata(path)
    bases = [keys[KEYS.BASE_MODEL_REPO_URL.format(id=i)] for i in range(keys.get(KEYS.BASE_MODEL_COUNT, 0))]
    licence = [keys.get(key) for key in (KEYS.LICENSE, KEYS.LICENSE_NAME, KEYS.LICENSE_LINK)]
    return licence, [url.removeprefix("https://huggingface.co/") for url in bases]


@pytest.mark.parametrize(
    "text",
    [
        "---\nlicense: apache-2.0\ntags:\n- license\nbase_model:\n- org/a\n- org/b\n---\nlicense: no",
        "\ufeff---\r\nlicense: 'mit'  # why\r\nbase_model: \"org/a\"\r\n---\r\n",
        "\n---\nbase_model: [org/a, 'org/b.1',\n  org/c]\nlicense: other # see below\nlicense_name: mine\n"
        "license_link: https://example.com/terms#v2\n---\n",
        "---\nindex:\n  - license: no\nlicense:\nbase_model:\n  # two\n  - org/a\n\n  - org/b\n---\n",
        "---\nlicense: other\nlicense_link: >-\n  https://example.com/long\n---\n",
        "# No header\n\n---\nlicense: mit\n---\n",
    ],
)
def test_the_keys_say_what_huggingface_hub_reads_in_the_card(text, folder, tmp_path):
    (folder / "README.md").write_bytes(text.encode())
    card = ModelCard(text.removeprefix("\ufeff")).data
    bases = [card.base_model] if isinstance(card.base_model, str) else card.base_model or []
    expected = [card.license, card.license_name, card.license_link], bases
    assert card_keys(convert(folder, tmp_path / "m.gguf", "f16")) == expected
    assert card_keys(convert(tmp_path / "m.gguf", tmp_path / "again.gguf", "q8_0")) == expected


def test_an_adapters_card_names_the_base_but_never_a_local_folder(folder, tmp_path):
    write_card(folder, license="mit", base_model="org/grandparent")
    lora = hand_made_adapter(tmp_path / "lora", "model.layers.0.self_attn.v_proj", 128, 256)
    for fields, expected in [
        ({"base_model": "org/parent"}, (["mit", None, None], ["org/parent"])),
        ({"base_model": "/home/alice/model", "license": "gemma"}, (["gemma", None, None], [])),
    ]:
        write_card(lora, **fields)
        assert card_keys(convert(folder, tmp_path / "m.gguf", "f16", "--lora", lora)) == expected


def test_a_ladder_has_the_quants_sizes_and_a_card_with_their_figures(folder, tmp_path):
    write_card(folder, license="apache-2.0", base_model="org/base")
    name = "a|<b>*c* [d](e) #1"
    model, out = folder.rename(tmp_path / name), tmp_path / "out"
    outputs = json.loads(ingot("convert", model, "--ladder", *QUICK, "-o", out, "--json").stdout)["outputs"]
    files = [f"{name}-{quant}.gguf" for quant in ("iq2_m", "iq3_xxs", "q3_k_m", "q4_k_m", "q5_k_m", "q6_k")]
    assert sorted(path.name for path in out.iterdir()) == sorted([*files, "README.md", "kl-by-size.svg"])
    plain = convert(model, tmp_path / "plain.gguf", "q4_k_m").stat().st_size
    assert (out / files[3]).stat().st_size == pytest.approx(plain, rel=0.02)
    assert card_keys(out / files[0]) == (["apache-2.0", None, None], ["org/base"])

    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", ["org/base"])
    text = card.text.split("-->")[1]  # XML allows no two hyphens in a comment
    page = ElementTree.fromstring(f"<body>{MarkdownIt().enable('table').render(text)}</body>")
    assert page.find("h1").text == f"{name} in GGUF" and "chat.txt" not in card.text
    assert [unquote(link.get("href")) for link in page.iter("a")] == files
    kinds = [cell.text.split()[0] for cell in page.iter("th")][3:]
    assert kinds == ["corpus", "prose", "code", "chat", "tools", "math", "languages"]
    for row, output in zip(page.iterfind("table/tbody/tr"), outputs, strict=True):
        measured = [output["calibration"], *output["calibration"]["kinds"].values()]
        shown = [float(cell.text.split()[0]) for cell in row[3:]]
        assert shown == pytest.approx([kind["kl"] for kind in measured], rel=0.01)
    plot = ElementTree.parse(out / page.find("p/img").get("src"))
    assert len(list(plot.iter("{http://www.w3.org/2000/svg}circle"))) == 2 * len(files)


def test_a_ladder_replaces_only_its_own_card(folder, tmp_path):
    words = "convert", folder, "--ladder", "-q", "q4_0", "--calibrate", *QUICK
    for _ in range(2):
        assert "name no licence" in ingot(*words, cwd=tmp_path).stderr
    card = tmp_path / "model-GGUF" / "README.md"
    card.write_text("Mine.")
    said = ingot(*words, cwd=tmp_path, status=1).stderr
    assert "not ingot's to replace" in said and "calibrating" not in said and card.read_text() == "Mine."
    assert "give -o a folder" in ingot(*words, "-o", tmp_path / "m.gguf", status=2).stderr


def test_the_card_of_a_repository_is_fetched_and_is_not_needed(folder, tmp_path):
    write_card(folder, license="mit", base_model="org/base")
    with Hub() as hub:
        hub.publish("acme/tuned", {path.name: path.read_bytes() for path in folder.iterdir()})
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "HF_TOKEN": ""}
        snapshot = ingot("pull", "acme/tuned", env=env).stdout.strip()
        assert metadata(convert(snapshot, tmp_path / "s.gguf", "f16"))["general.name"] == "tuned"
        offline = env | {"HF_HUB_OFFLINE": 1}
        ingot("convert", "acme/tuned", "-o", tmp_path / "m.gguf", env=offline)
        assert card_keys(tmp_path / "m.gguf") == ([None] * 3, [])
        ingot("convert", "acme/tuned", "--ladder", "--size", "300k", *QUICK, env=env, cwd=tmp_path)
    assert card_keys(tmp_path / "tuned-GGUF" / "tuned-300k.gguf") == (["mit", None, None], ["org/base"])
    card = ModelCard.load(tmp_path / "tuned-GGUF" / "README.md").data
    assert (card.base_model, card["base_model_relation"]) == (["acme/tuned"], "quantized")
