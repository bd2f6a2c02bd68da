"""Running ingot and finding the outside things that it is checked against."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("INGOT_BUILD", ROOT / "build")).resolve()
INGOT = BUILD / "ingot"
FIXTURES = ROOT / "tests" / "fixtures"
TOOLS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ingot-dev"

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def run(program, *args, input=b"", env=None, status=0, timeout=600, **options):
    """Runs a program, checks its exit status (unless None) and returns the result with decoded output."""
    result = subprocess.run(
        [str(program), *map(str, args)],
        input=input.encode() if isinstance(input, str) else input,
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        capture_output=True,
        timeout=timeout,
        **options,
    )
    result.stdout = result.stdout.decode(errors="surrogateescape")
    result.stderr = result.stderr.decode(errors="replace")
    assert status is None or result.returncode == status, result.stderr[-3000:]
    return result


def ingot(*args, **options):
    return run(INGOT, *args, **options)


def tool(name, *args, **options):
    """Runs a program from tests/tools."""
    return run(BUILD / "tests" / name, *args, **options)


def llama_cpp_program(name):
    """The path of a program of the reference llama.cpp, or skips the test."""
    program = Path(os.environ.get("INGOT_LLAMA_CPP", TOOLS / "llama.cpp" / "bin")) / name
    if not program.exists():
        pytest.skip(
            f"{name} is missing: install micromamba, or set INGOT_LLAMA_CPP to llama.cpp's bin folder"
        )
    return program


def llama_cpp(name, *args, **options):
    return run(llama_cpp_program(name), *args, **options)


def llama_cpp_says(pattern, name, *args):
    """The pattern's first group in a program's output. It is run again if the pattern is missing, because on
    a busy machine these programs can exit before their logging thread has printed everything."""
    for _ in range(30):
        result = llama_cpp(name, *args)
        if found := re.search(pattern, result.stdout + result.stderr):
            return found[1]
    pytest.fail(f"{name} never printed {pattern}")


def outside_data(*parts):
    """A path under INGOT_TEST_DATA, or skips the test."""
    if not os.environ.get("INGOT_TEST_DATA"):
        pytest.skip("opt-in: INGOT_TEST_DATA is not set")
    return Path(os.environ["INGOT_TEST_DATA"], *parts)


def hub_folder(repo):
    """A real model's folder, downloaded by huggingface_hub."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
    return Path(snapshot_download(repo, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"]))
