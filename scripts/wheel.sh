#!/bin/sh
# wheel.sh BUILD FOLDER: builds in BUILD a wheel that holds every library that it needs, and leaves it in FOLDER.
# CMAKE_ARGS has options for CMake.
set -eu
umask 022

root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1" "$2"
build=$(cd "$1" && pwd)
out=$(cd "$2" && pwd)
PATH=${XDG_CACHE_HOME:-$HOME/.cache}/ingot-dev/wheel-venv/bin:$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

SKBUILD_BUILD_DIR=$build CMAKE_ARGS="-DINGOT_BUNDLE_BLAS=ON ${CMAKE_ARGS:-}" \
    pip wheel --verbose --no-cache-dir --no-deps --no-build-isolation --wheel-dir plain "$root" >&2
# NVIDIA's libraries are far larger than all the rest, and come with its toolkit.
auditwheel repair --zip-compression-level 0 --exclude 'libcublas*' --exclude 'libcuda.so*' --wheel-dir repaired \
    plain/*.whl 2>auditwheel.log || { cat auditwheel.log >&2; exit 1; }
wheel unpack --dest tree repaired/*.whl >/dev/null

# The licences of the libraries go with them. auditwheel has put a hash in each one's name.
info=$(echo tree/*/*.dist-info)
if command -v dpkg >/dev/null; then
    dpkg --search $(ls tree/*/ingot.libs | sed -E 's/-[0-9a-f]{8}\././; s|^|*/|') >owners
    for package in $(cut -d : -f 1 owners | sort -u) libopenblas0; do
        cp "/usr/share/doc/$package/copyright" "$info/licenses/$package.txt"
    done
    cp -rL /usr/share/common-licenses "$info/licenses" # which those files refer to
else
    echo "wheel: without dpkg, the bundled libraries' licences are left out; add them before you pass it on" >&2
fi

mkdir done
wheel pack --dest-dir done tree/* >/dev/null
rm -f "$out"/ingot-*.whl
mv done/*.whl "$out"
ls "$out"/ingot-*.whl
