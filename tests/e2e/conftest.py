import os

import pytest
import serving
from support import ingot

# The tests run two at a time, and the models are tiny: a thread pool in each would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    """A tiny random model with a chat template, for the server's tests. Making it needs only numpy."""
    return serving.make_chat_folder(tmp_path_factory.mktemp("chat") / "tiny")


@pytest.fixture(scope="session")
def chat_model(chat_folder):
    ingot("convert", chat_folder, "-q", "q8_0", "-o", chat_folder.with_suffix(".gguf"))
    return chat_folder.with_suffix(".gguf")
