"""Compiles every C file for Apple Silicon, and translates the Vulkan shaders to Metal.

python scripts/check_macos.py HEADERS BUILD...

HEADERS has the libraries' headers without Linux's C library. The files and their flags are those of the
configured BUILD folders. PyPI's ziglang brings clang and the headers of macOS. Nothing is linked or run.
"""

import argparse
import json
import os
import re
import shlex
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from itertools import pairwise
from pathlib import Path

ZIG = Path(str(distribution("ziglang").locate_file("ziglang")))
TARGET = "arm64-apple-macos13"
METAL = "30000"  # version 3, which came with that macOS
KEPT_FLAGS = ("-D", "-I", "-W", "-std=", "-march=", "-ffp-")
NOT_ON_A_MAC = ("/src/backend/cuda/", "/bench/cuda_", "/tests/fuzz/")


def flags_of(command: str) -> list[str] | None:
    """None for a file of x86 instructions."""
    words = shlex.split(command)
    if any(word.startswith("-mavx") for word in words):
        return None
    flags = [word for word in words if word.startswith(KEPT_FLAGS)]
    # Only the folders of MPI's headers and of generated ones, since others would bring in glibc.
    folders = [Path(after) for word, after in pairwise(words) if word == "-isystem"]
    return flags + [f"-isystem{f}" for f in folders if (f / "mpi.h").exists() or f.name == "generated"]


def compilations(headers: Path, builds: list[Path]) -> list[list[str]]:
    compiler = [str(ZIG / "zig"), "clang", "-target", TARGET, "-nostdinc", "-Werror", "-c", "-o", os.devnull]
    folders = [ZIG / "lib/include", ZIG / "lib/libc/include/any-darwin-any", headers]
    compiler += [f"-isystem{folder}" for folder in folders]
    commands: dict[str, list[str]] = {}
    for build in builds:
        for entry in json.loads((build / "compile_commands.json").read_text()):
            file, flags = entry["file"], flags_of(entry["command"])
            if flags is not None and file.endswith(".c") and not any(part in file for part in NOT_ON_A_MAC):
                commands.setdefault(file, [*compiler, *flags, file])
    return list(commands.values())


def succeeds(command: list[str]) -> bool:
    return subprocess.run(command, check=False).returncode == 0


def unfixed_sizes(metal: str) -> set[str]:
    """The arrays' sizes that derive from a function constant, which Metal refuses and spirv-cross lets by."""
    late = set(re.findall(r"(\w+) \[\[function_constant\(", metal))
    for name, value in re.findall(r"^constant \w+ (\w+)(?: \[\[.*\]\])? = (.*);$", metal, re.MULTILINE):
        if late.intersection(re.findall(r"\w+", value)):
            late.add(name)
    # A declaration has a type before its name, and an array that is a value has its size as an argument.
    sizes = re.findall(r"(?<![\w.])(?!return\b)\w+>* (?:\w+|\(&\w+\))((?:\[[^\[\]]+\])+)", metal)
    sizes += re.findall(r", (\w+)>", metal)
    return late.intersection(re.findall(r"\w+", " ".join(sizes)))


def translates(shader: Path) -> bool:
    """The build leaves a shader's SPIR-V as a C initializer."""
    words = [int(word, 16) for word in re.findall("0x[0-9a-f]+", shader.read_text())]
    command = ["spirv-cross", "-", "--msl", "--msl-version", METAL]
    spirv = struct.pack(f"<{len(words)}I", *words)
    result = subprocess.run(command, input=spirv, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        print(f"{shader}: does not translate to Metal", file=sys.stderr)
        return False
    sizes = unfixed_sizes(result.stdout.decode())
    for size in sorted(sizes):
        print(f"{shader}: the array size {size} derives from a Metal function constant", file=sys.stderr)
    return not sizes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("headers", type=Path)
    parser.add_argument("builds", type=Path, nargs="+")
    args = parser.parse_args()
    shaders = [path for build in args.builds for path in build.glob("generated/shader_*.inc")]
    shaders = [path for path in shaders if "cooperative" not in path.name]  # MoltenVK lacks those
    with ThreadPoolExecutor(os.cpu_count()) as workers:
        compiled = list(workers.map(succeeds, compilations(args.headers, args.builds)))
        translated = list(workers.map(translates, shaders))
    print(f"{sum(compiled)} of {len(compiled)} C files compile for {TARGET}")
    print(f"{sum(translated)} of {len(translated)} shaders translate to Metal")
    sys.exit(not (compiled and translated and all(compiled + translated)))


if __name__ == "__main__":
    main()
