#!/bin/sh
# setup.sh build|package|test|arm|macos|fuzz|lint: installs what that job needs and is missing. Debian and Ubuntu packages come
# from apt; Python packages and the reference llama.cpp go under ~/.cache/ingot-dev. `setup.sh list` only prints the
# packages that a build needs.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
tools=${XDG_CACHE_HOME:-$HOME/.cache}/ingot-dev

LIBRARIES="libc6-dev libcurl4-openssl-dev libmicrohttpd-dev libjansson-dev libssl-dev libpcre2-dev libutf8proc-dev
    libedit-dev libpng-dev libjpeg-dev zlib1g-dev libinih-dev"
BUILD_PACKAGES="gcc cmake ninja-build pkg-config ca-certificates libopenblas0 $LIBRARIES"
VULKAN_PACKAGES="glslc libvulkan-dev" # optional: an older release has no glslc
ARM_PACKAGES="gcc-aarch64-linux-gnu qemu-user clang-tidy"
PACKAGING_PACKAGES="dpkg-dev"
TEST_PACKAGES="$PACKAGING_PACKAGES libcmocka-dev python3 python3-venv openssl mandoc zsh fish
    libopenmpi-dev openmpi-bin iproute2"
BROWSER=chromium-headless-shell # Ubuntu has none, so the chat page's tests are skipped there
FUZZ_PACKAGES="libcmocka-dev clang libclang-rt-dev"
LINT_PACKAGES="clang-format clang-tidy"
HOMEBREW_PACKAGES="cmake ninja pkgconf curl libmicrohttpd jansson openssl@3 pcre2 utf8proc libedit libpng jpeg-turbo zlib
    inih shaderc vulkan-headers vulkan-loader molten-vk"

install_from_homebrew() {
    command -v brew >/dev/null || { echo "setup: install Homebrew, or by other means:" "$@" >&2; return; }
    missing=
    for package in "$@"; do
        [ -d "$(brew --prefix)/opt/$package" ] || missing="$missing $package"
    done
    [ -z "$missing" ] || brew install $missing
}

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

# Does nothing for a package that apt does not know.
install_if_known() {
    ! apt-cache show "$1" 2>/dev/null | grep -q ^Package || install_packages "$@"
}

# install_python_packages REQUIREMENTS VENV
install_python_packages() {
    cmp -s "$root/$1" "$tools/$2/requirements.txt" && return
    echo "setup: installing Python packages in $tools/$2" >&2
    [ -x "$tools/$2/bin/pip" ] || python3 -m venv "$tools/$2"
    "$tools/$2/bin/pip" install -q --no-compile -r "$root/$1"
    cp "$root/$1" "$tools/$2/requirements.txt"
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

# Debian 12's glslc, headers and software device all predate cooperative matrices.
install_vulkan_sdk() {
    [ ! -x "$tools/vulkan/bin/glslc" ] || return 0
    if command -v micromamba >/dev/null; then
        echo "setup: installing glslc, Mesa's software device and the validation layers in $tools/vulkan" >&2
        micromamba create -q -y -p "$tools/vulkan" -c conda-forge shaderc 'mesa-lavapipe>=26' vulkan-validation-layers \
            libvulkan-headers libvulkan-loader
    else
        echo "setup: without micromamba, the Vulkan tests will use this machine's devices, if it has any" >&2
        install_if_known $VULKAN_PACKAGES
    fi
}

# Unpacks Debian's Arm libraries into a folder of their own, so that the system's packages stay as they are.
install_arm_libraries() {
    arm=$tools/arm64
    [ "$(cat "$arm/libraries" 2>/dev/null)" != "$LIBRARIES" ] || return 0
    echo "setup: unpacking Arm libraries in $arm" >&2
    rm -rf "$arm"
    mkdir -p "$arm/apt/lists/partial" "$arm/apt/archives/partial"
    apt="apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State=$arm/apt -oDir::Cache=$arm/apt
        -oDir::State::status=/dev/null -oDebug::NoLocking=1 -oAPT::Sandbox::User=$(id -un)"
    $apt update
    $apt install -y --download-only --no-install-recommends $LIBRARIES libcmocka-dev
    for package in "$arm"/apt/archives/*.deb; do
        dpkg-deb -x "$package" "$arm"
    done
    rm -r "$arm/apt"
    find "$arm" -lname '/*' -exec sh -c 'ln -sfn "$0$(readlink "$1")" "$1"' "$arm" {} \;
    echo "$LIBRARIES" >"$arm/libraries"
}

# The libraries' headers apart from glibc's, so that a file which needs one of those does not compile for macOS.
copy_library_headers() {
    rm -rf "$tools/macos-headers"
    mkdir -p "$tools/macos-headers"
    for header in curl microhttpd.h 'jansson*.h' openssl pcre2.h utf8proc.h histedit.h 'libpng16/*' jpeglib.h jconfig.h \
        jerror.h jmorecfg.h ini.h cmocka.h; do
        for found in /usr/include/$header /usr/include/"$(gcc -print-multiarch)"/$header; do
            [ ! -e "$found" ] || cp -RL "$found" "$tools/macos-headers"
        done
    done
    for folder in "${VULKAN_SDK:-$tools/vulkan}/include" /usr/include; do
        [ -d "$folder/vulkan" ] || continue
        cp -RL "$folder/vulkan" "$folder/vk_video" "$tools/macos-headers"
        break
    done
}

if [ "$(uname)" = Darwin ] && [ "${1:-}" = build ]; then
    install_from_homebrew $HOMEBREW_PACKAGES
    exit
fi

case ${1:-} in
list)
    echo $BUILD_PACKAGES
    ;;
build)
    install_packages $BUILD_PACKAGES
    [ -n "${VULKAN_SDK:-}" ] || (install_if_known $VULKAN_PACKAGES) || echo "setup: going on without Vulkan" >&2
    ;;
package)
    install_packages $BUILD_PACKAGES $PACKAGING_PACKAGES python3 python3-venv
    install_vulkan_sdk
    install_python_packages python/requirements-build.txt wheel-venv
    ;;
test)
    install_packages $BUILD_PACKAGES $TEST_PACKAGES
    install_if_known $BROWSER
    install_python_packages tests/requirements.txt venv
    install_llama_cpp
    install_vulkan_sdk
    ;;
arm)
    install_packages $BUILD_PACKAGES $ARM_PACKAGES
    install_arm_libraries
    ;;
macos)
    install_packages $BUILD_PACKAGES $TEST_PACKAGES spirv-cross
    install_vulkan_sdk
    install_python_packages scripts/requirements-macos.txt macos-venv
    copy_library_headers
    ;;
fuzz)
    install_packages $BUILD_PACKAGES $FUZZ_PACKAGES
    ;;
lint)
    install_packages $BUILD_PACKAGES $TEST_PACKAGES $LINT_PACKAGES
    install_python_packages tests/requirements.txt venv
    ;;
*)
    echo "usage: $0 list|build|package|test|arm|macos|fuzz|lint" >&2
    exit 2
    ;;
esac
