import functools
import json
import os

import pytest
import serving
import tiny
from convert_support import convert
from skip_policy import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
from support import ingot, outside_data

# The tests run two at a time, and the models are tiny: a thread pool in each would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    """Keeps conversions and records of calibration text out of the developer's own cache."""
    os.environ["INGOT_CACHE"] = str(tmp_path_factory.mktemp("ingot-cache"))


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A tiny random model with a chat template, for the server's tests. Making it needs only numpy."""
    return serving.make_chat_folder(tmp_path_factory.mktemp("chat") / "tiny")


@pytest.fixture(scope="session")
def chat_model(chat_folder):
    ingot("convert", chat_folder, "-q", "q8_0", "-o", chat_folder.with_suffix(".gguf"))
    return chat_folder.with_suffix(".gguf")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder, the f32 GGUF and the transformers model of one of tiny.VARIANTS."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        model = tiny.save_model(tiny.VARIANTS[name], folder / "source")
        return folder / "source", convert(folder / "source", folder / "f32.gguf", "f32"), model

    return build


def honour_nullable(node):
    if isinstance(node, list):
        return [honour_nullable(item) for item in node]
    if not isinstance(node, dict):
        return node
    plain = {key: honour_nullable(value) for key, value in node.items() if key != "nullable"}
    return {"anyOf": [plain, {"type": "null"}]} if node.get("nullable") is True else plain


@pytest.fixture(scope="session")
def validate():
    """Checks a value against one of the schemas in OpenAI's OpenAPI document."""
    jsonschema = pytest.importorskip("jsonschema")
    document = json.loads(outside_data("api", "openai-openapi.json").read_text())
    components = {"schemas": honour_nullable(document["components"]["schemas"])}

    def check(name, value):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    with pytest.raises(jsonschema.ValidationError):
        check("CreateChatCompletionResponse", {})
    return check
