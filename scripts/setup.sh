#!/bin/sh
# setup.sh build|package|test|lint: installs what that job needs and is missing. Debian and Ubuntu packages come
# from apt; Python packages and the reference llama.cpp go under ~/.cache/ingot-dev.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
tools=${XDG_CACHE_HOME:-$HOME/.cache}/ingot-dev

BUILD_PACKAGES="gcc libc6-dev cmake ninja-build pkg-config ca-certificates libcurl4-openssl-dev
    libmicrohttpd-dev libjansson-dev libssl-dev libpcre2-dev libutf8proc-dev libedit-dev libopenblas0
    libpng-dev libjpeg-dev"
PACKAGING_PACKAGES="dpkg-dev"
TEST_PACKAGES="$PACKAGING_PACKAGES libcmocka-dev python3 python3-venv openssl mandoc zsh fish
    libopenmpi-dev openmpi-bin iproute2"
BROWSER=chromium-headless-shell # Ubuntu has none, so the chat page's tests are skipped there
LINT_PACKAGES="clang-format clang-tidy"

install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "setup: there is no apt here; if the build fails, install your system's equivalents of:" "$@" >&2
        return
    fi
    missing=
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    as_root=
    if [ "$(id -u)" != 0 ]; then
        command -v sudo >/dev/null || { echo "setup: as root, run: apt-get install$missing" >&2; exit 1; }
        as_root=sudo
    fi
    echo "setup: installing$missing" >&2
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing
}

install_python_packages() {
    cmp -s "$root/tests/requirements.txt" "$tools/venv/requirements.txt" && return
    echo "setup: installing Python packages in $tools/venv" >&2
    [ -x "$tools/venv/bin/pip" ] || python3 -m venv "$tools/venv"
    "$tools/venv/bin/pip" install -q --no-compile -r "$root/tests/requirements.txt"
    cp "$root/tests/requirements.txt" "$tools/venv/requirements.txt"
}

install_llama_cpp() {
    [ -z "${INGOT_LLAMA_CPP:-}" ] && [ ! -x "$tools/llama.cpp/bin/llama-quantize" ] || return 0
    if command -v micromamba >/dev/null; then
        echo "setup: installing llama.cpp 9222 in $tools/llama.cpp" >&2
        micromamba create -q -y -p "$tools/llama.cpp" -c conda-forge 'llama.cpp=9222=cpu*'
    else
        echo "setup: without micromamba, the tests against llama.cpp will be skipped" >&2
    fi
}

case ${1:-} in
build)
    install_packages $BUILD_PACKAGES
    ;;
package)
    install_packages $PACKAGING_PACKAGES
    ;;
test)
    install_packages $BUILD_PACKAGES $TEST_PACKAGES
    ! apt-cache show $BROWSER >/dev/null 2>&1 || install_packages $BROWSER
    install_python_packages
    install_llama_cpp
    ;;
lint)
    install_packages $BUILD_PACKAGES $TEST_PACKAGES $LINT_PACKAGES
    install_python_packages
    ;;
*)
    echo "usage: $0 build|package|test|lint" >&2
    exit 2
    ;;
esac
