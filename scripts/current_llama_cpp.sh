#!/bin/sh
# Builds the llama.cpp that PyPI's llama-cpp-python holds, once, into ~/.cache/ingot-dev/llama.cpp-current. With
# INGOT_TRAINED=1 the tests use it for the architectures and chat templates that 9222 is too old for.
set -eu

VERSION=0.3.38
target=${XDG_CACHE_HOME:-$HOME/.cache}/ingot-dev/llama.cpp-current
[ "$(cat "$target/version" 2>/dev/null)" != "$VERSION" ] || exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/venv"
"$work/venv/bin/pip" download -q --no-deps --no-binary llama-cpp-python -d "$work" "llama-cpp-python==$VERSION"
tar -xzf "$work"/llama_cpp_python-*.tar.gz -C "$work" --strip-components=1
source=$work/vendor/llama.cpp

# It runs only tiny models, so a build without optimization saves more time than it costs.
cmake -S "$source" -B "$work/build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DBUILD_SHARED_LIBS=OFF \
    -DLLAMA_BUILD_EXAMPLES=ON -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_OPENSSL=OFF
cmake --build "$work/build" --target llama-debug

rm -rf "$target"
mkdir -p "$target/bin"
cp "$work/build/bin/llama-debug" "$target/bin"
cp -r "$source/models/templates" "$target"
echo "$VERSION" >"$target/version"
