#!/bin/bash
# Runs the GPU tests and benchmarks on an existing build, and prints a table. `make gpu` builds first.
#
#   scripts/gpu.sh [ops] [small] [sanitizer] [models] [server] [speed] [types]      all by default
#
# INGOT_BUILD is the build folder, PYTHON has the test packages, and PYTEST_ADDOPTS reaches pytest. Logs and
# the benchmark's models (30 GB) go to $INGOT_BUILD/gpu.
set -u
cd "$(dirname "$0")/.." || exit
export INGOT_BUILD=${INGOT_BUILD:-$PWD/build}
python=${PYTHON:-${XDG_CACHE_HOME:-$HOME/.cache}/ingot-dev/venv/bin/python}
work=$INGOT_BUILD/gpu
mkdir -p "$work" || exit

# A skipped test must not pass for a run on the GPU.
check_ops() {
    (for test in "$INGOT_BUILD"/tests/test_cuda*; do
        [ "${test##*_}" = layouts ] || "$@" "$test" || exit
    done) 2>&1 | tee "$work/last.log"
    [ "${PIPESTATUS[0]}" = 0 ] && ! grep -q SKIPPED "$work/last.log"
}

# With the shared memory of a consumer card.
check_small() {
    check_ops env INGOT_CUDA_SHARED_KB=99
}

check_sanitizer() {
    for tool in memcheck synccheck; do
        check_ops compute-sanitizer --tool $tool --error-exitcode 1 || return
    done
    compute-sanitizer --tool racecheck --error-exitcode 1 "$INGOT_BUILD/tests/test_cuda_models" 'small_*'
}

check_models() {
    "$python" -m pytest -q -rs tests/e2e/test_gpu.py tests/e2e/test_hadamard.py
}

check_server() {
    INGOT_SERVE_ARGS="--device cuda --exact" "$python" -m pytest -q -rs tests/e2e/test_{serve_*,same_bits,adapters}.py
}

bench() {
    "$INGOT_BUILD/ingot" bench "$work/$shape.gguf" --device cuda -n 128 "$@"
}

check_speed() {
    for shape in llama-3.1-8b qwen3.5-9b qwen3-30b-a3b; do
        [ -f "$work/$shape.gguf" ] ||
            "$python" bench/gpu_model.py $shape "$INGOT_BUILD/ingot" "$work/$shape.gguf" >&2 || return
        # At a depth, users start from one copied context, and random routers would send them the same way.
        [ $shape = qwen3-30b-a3b ] && depth=0 || depth=256
        for mode in "" --exact; do
            bench $mode -p 512,2048 -d 0,8192 || return
            bench $mode -p 0 -d $depth --users 4,32 --no-ceilings | tail -n 2
        done
    done | tee "$work/speed.txt"
    [ "${PIPESTATUS[0]}" = 0 ]
}

check_types() {
    local types=(iq1_s iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_xs)
    [ -f "$work/llama-3.2-1b.gguf" ] || "$python" bench/gpu_model.py llama-3.2-1b "$INGOT_BUILD/ingot" \
        "$work/llama-3.2-1b.gguf" --also "${types[@]}" || return
    for shape in llama-3.2-1b "${types[@]/#/llama-3.2-1b-}"; do
        echo "$shape"
        bench -p 0 --no-ceilings || return
    done >"$work/types.txt"
    cmake --build "$INGOT_BUILD" --target cuda_pack && "$INGOT_BUILD/cuda_pack" >>"$work/types.txt"
}

[ $# -gt 0 ] || set -- ops small sanitizer models server speed types
status=0
for part in "$@"; do
    SECONDS=0
    if "check_$part" >"$work/$part.log" 2>&1; then
        printf '%-10s passed  %4d s\n' "$part" $SECONDS
        [ ! -f "$work/$part.txt" ] || cat "$work/$part.txt"
    else
        printf '%-10s FAILED  %4d s  see %s\n' "$part" $SECONDS "$work/$part.log"
        status=1
    fi
done
exit $status
