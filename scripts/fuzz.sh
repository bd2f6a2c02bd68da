#!/bin/sh
# fuzz.sh [SECONDS [TARGET...]]: builds the fuzz targets with libFuzzer, ASan and UBSan, and runs each for that long
# (600). JOBS says how many run at once. Logs, corpora and the inputs that failed are kept in build/fuzz/runs.
set -eu
cd "$(dirname "$0")/.."

run_target() {
    out=build/fuzz/runs/$2
    mkdir -p "$out/corpus"
    for seed in tests/fuzz/seeds/"$2"/*; do
        case $seed in
        *.lines) awk -v to="$out/corpus/${seed##*/}." '{ printf "%s", $0 >(to NR); close(to NR) }' "$seed" ;;
        *) cp "$seed" "$out/corpus" ;;
        esac
    done
    # Every input becomes a file, so they go to memory where that is possible.
    scratch=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    verdict=passed
    TMPDIR=$scratch INGOT_FUZZ_TARGET=$2 UBSAN_OPTIONS=print_stacktrace=1 build/fuzz/tests/fuzz/fuzzer \
        -max_total_time="$1" -timeout=60 -rss_limit_mb=3000 -malloc_limit_mb=1000 -len_control=0 \
        -entropic_scale_per_exec_time=1 \
        -print_final_stats=1 -artifact_prefix="$out/" "$out/corpus" </dev/null >"$out/log" 2>&1 || verdict=FAILED
    times >>"$out/log"
    echo "$2: $verdict; $(grep -o '^#[0-9]*.*cov: [0-9]*' "$out/log" | tail -n 1 | tr -d '#' |
        awk '{ print $1 " inputs, " $NF " edges" }'), $(tail -n 1 "$out/log") of CPU (user, system); see $out/log"
    [ $verdict = passed ]
}

if [ "${1:-}" = --one ]; then
    run_target "$2" "$3"
    exit
fi

seconds=${1:-600}
[ $# -eq 0 ] || shift
[ $# -gt 0 ] || set -- $(ls tests/fuzz/seeds)
CC=clang cmake -S . -B build/fuzz -G Ninja --log-level=WARNING -DINGOT_TESTS=ON -DINGOT_CUDA=OFF -DINGOT_MPI=OFF \
    -DINGOT_LIBFUZZER=ON -DINGOT_SANITIZE=address,undefined
cmake --build build/fuzz --target fuzzer
printf '%s\n' "$@" | xargs -P "${JOBS:-$(getconf _NPROCESSORS_ONLN)}" -n 1 scripts/fuzz.sh --one "$seconds"
