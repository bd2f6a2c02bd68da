#!/bin/sh
# package.sh BUILD [FOLDER]: packs a finished build as a .tar.gz and a .deb, and leaves them in FOLDER or BUILD.
set -eu
umask 022

build=$(cd "$1" && pwd)
out=$(cd "${2:-$1}" && pwd)
version=$("$build/ingot" --version | cut -d ' ' -f 2)
name=ingot-$version-$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

DESTDIR= cmake --install "$build" --prefix "$work/$name" --strip >/dev/null
tar --owner=0 --group=0 -czf "$out/$name.tar.gz" "$name"
echo "$out/$name.tar.gz"

if ! command -v dpkg-shlibdeps >/dev/null; then
    echo "package: without dpkg-dev, there is no .deb" >&2
    exit
fi

# The packages that hold the libraries which these files need.
needs() {
    dpkg-shlibdeps -O --warnings=0 "$@" | sed 's/^shlibs:Depends=//'
}

mkdir -p debian/ingot/DEBIAN
echo "Source: ingot" >debian/control # dpkg-shlibdeps wants one
usr=debian/ingot/usr
mv "$name" $usr
mv $usr/share/zsh/site-functions $usr/share/zsh/vendor-completions
cp $usr/share/doc/ingot/LICENSE $usr/share/doc/ingot/copyright
gzip -9n $usr/share/man/man1/ingot.1

# What only a module needs is never required. CUDA goes unnamed: each vendor's package has another name.
depends=$(needs $usr/bin/ingot $usr/lib/libingot.so.$version)
[ -n "$depends" ] || { echo "package: a library that ingot needs comes from no package" >&2; exit 1; }
architecture=$(dpkg --print-architecture)
{
    echo "Package: ingot"
    echo "Version: $version"
    echo "Architecture: $architecture"
    echo "Maintainer: ${MAINTAINER:-The ingot authors <ingot@localhost>}"
    echo "Section: science"
    echo "Priority: optional"
    echo "Installed-Size: $(du -sk $usr | cut -f 1)"
    echo "Depends: $depends, ca-certificates"
    echo "Recommends: libopenblas0$([ ! -f $usr/lib/ingot/libingot-vulkan.so ] || echo ', libvulkan1')"
    [ ! -f $usr/lib/ingot/libingot-mpi.so ] ||
        echo "Suggests: $(needs -xlibc6 --ignore-missing-info $usr/lib/ingot/libingot-mpi.so), mpi-default-bin"
    echo "Description: converts, measures and serves language models"
    echo " ingot turns Hugging Face models into GGUF files, measures their quality and"
    echo " speed, and serves them behind the OpenAI and Anthropic APIs. The package also"
    echo " holds libingot and its header."
} >debian/ingot/DEBIAN/control
echo "libingot ${version%.*} ingot (>= $version)" >debian/ingot/DEBIAN/shlibs
echo "activate-noawait ldconfig" >debian/ingot/DEBIAN/triggers
(cd debian/ingot && find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)
dpkg-deb --root-owner-group -Zgzip --build debian/ingot "$out/ingot_${version}_$architecture.deb" >/dev/null
echo "$out/ingot_${version}_$architecture.deb"
