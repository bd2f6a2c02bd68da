"""Which GPU architectures a build chooses, with a stand-in for nvidia-smi. Nothing is compiled."""

import os
import shutil

import pytest
from support import ROOT, run


def with_cards(folder, answer, status=0):
    """An environment whose nvidia-smi prints this. With None, it has none."""
    if answer is not None:
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{answer}'\nexit {status}\n")
        (folder / "nvidia-smi").chmod(0o755)
    return {"PATH": folder, "CUDAARCHS": ""}


def choose(folder, env, toolkit="13.0"):
    (folder / "choose.cmake").write_text(
        f'include("{ROOT}/cmake/cuda_architectures.cmake")\n'
        "cuda_find_cards(cards)\n"
        f'cuda_architectures_for(chosen {toolkit} "${{cards}}")\n'
        'message(STATUS "${chosen}")\n'
    )
    result = run(shutil.which("cmake"), "-P", folder / "choose.cmake", env=env)
    return result.stdout.removeprefix("--").strip(), result.stderr


@pytest.mark.parametrize(
    ("cards", "toolkit", "chosen"),
    [
        (r"9.0\n", "13.0", "90a-real"),
        (r"8.6\n8.9\n8.6\n", "12.0", "86-real;89-real"),
        (r"7.5\n8.0\n", "12.4", "80-real"),
        (r"10.0\n", "13.0", "90-virtual"),
        (r"12.1\n", "13.0", "120-real"),
        (r"12.0\n", "12.4", "90-virtual"),
        (None, "13.0", ""),
    ],
)
def test_only_the_cards_that_are_present(tmp_path, cards, toolkit, chosen):
    assert choose(tmp_path, with_cards(tmp_path, cards), toolkit) == (chosen, "")


@pytest.mark.parametrize(("answer", "status"), [("7.5", 0), ("NVML version: 580.9", 18)])
def test_an_old_card_or_a_broken_driver_is_told(tmp_path, answer, status):
    chosen, warning = choose(tmp_path, with_cards(tmp_path, answer, status))
    assert chosen == "" and answer in " ".join(warning.split())


def test_without_a_card_a_build_never_looks_for_nvcc(tmp_path):
    env = with_cards(tmp_path, "", 6) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    run("cmake", "-S", ROOT, "-B", tmp_path / "build", "-G", "Ninja", "-DINGOT_MPI=OFF", env=env)
    assert "ingot-cuda" not in (tmp_path / "build/build.ninja").read_text()
    assert "CMAKE_CUDA" not in (tmp_path / "build/CMakeCache.txt").read_text()
