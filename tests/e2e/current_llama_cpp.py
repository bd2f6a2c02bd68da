"""The opt-in reference for what llama.cpp 9222 is too old for."""

import os

import pytest
from support import ROOT, TOOLS, run


def current_llama_cpp(*parts):
    """A path under its folder, such as bin/llama-debug or templates. The first use builds it."""
    if os.environ.get("INGOT_TRAINED") != "1":
        pytest.skip("opt-in: set INGOT_TRAINED=1 to build current llama.cpp")
    run(ROOT / "scripts" / "current_llama_cpp.sh", timeout=3600)
    return TOOLS.joinpath("llama.cpp-current", *parts)
