#!/bin/sh
# install.sh add BUILD | remove: installs in $DESTDIR$PREFIX, or removes what was installed there. The list of
# files is kept with them, so any checkout can remove them.
set -eu

prefix=${PREFIX:-/usr/local}
case $prefix in
"~" | "~/"*) prefix=$HOME${prefix#"~"} ;;
/*) ;;
*) prefix=$PWD/$prefix ;;
esac
prefix=${prefix%/}
top=${DESTDIR:-}$prefix
list=share/doc/ingot/installed-files

# Reads the names from standard input.
remove_files() {
    while IFS= read -r file; do
        rm -f "$top/$file"
    done
    for folder in lib/ingot share/doc/ingot; do
        [ ! -d "$top/$folder" ] || find "$top/$folder" -depth -type d -empty -delete
    done
}

add() {
    cmake --install "$1" --prefix "$prefix/" >/dev/null
    while IFS= read -r file || [ -n "$file" ]; do
        printf '%s\n' "${file#"$prefix/"}"
    done <"$1/install_manifest.txt" >"$top/$list.new"
    rm "$1/install_manifest.txt" # left by sudo, it would stop the next user's install
    # Such as a module of the last version, which this build lacks.
    [ ! -f "$top/$list" ] || grep -vxFf "$top/$list.new" "$top/$list" | remove_files
    mv "$top/$list.new" "$top/$list"
    echo "installed $top/bin/ingot"
}

case ${1:-} in
add)
    add "$2"
    ;;
remove)
    [ -f "$top/$list" ] || { echo "uninstall: nothing is installed in $top; set PREFIX" >&2; exit 1; }
    { cat "$top/$list"; echo $list; } | remove_files
    ;;
*)
    echo "usage: $0 add BUILD | remove" >&2
    exit 2
    ;;
esac
if [ -z "${DESTDIR:-}" ] && [ "$(id -u)" = 0 ] && [ "$prefix" = /usr/local -o "$prefix" = /usr ]; then
    ! command -v ldconfig >/dev/null || ldconfig
fi
