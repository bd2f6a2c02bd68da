#!/bin/bash
# Runs the GPU tests and benchmarks on an existing build, and prints a table. `make gpu` builds first.
#
#   scripts/gpu.sh [ops] [small] [sanitizer] [models] [server] [vulkan] [speed] [types]    all by default
#
# INGOT_BUILD is the build folder, PYTHON has the test packages, and PYTEST_ADDOPTS reaches pytest. Logs and
# the benchmark's models (30 GB) go to $INGOT_BUILD/gpu.
set -u
cd "$(dirname "$0")/.." || exit
export INGOT_BUILD=${INGOT_BUILD:-$PWD/build}
python=${PYTHON:-${XDG_CACHE_HOME:-$HOME/.cache}/ingot-dev/venv/bin/python}
work=$INGOT_BUILD/gpu
mkdir -p "$work" || exit

# A command whose failure fails its part, though the part goes on.
step() {
    "$@" || failures=$((failures + 1))
}

# Runs the programs side by side, each under the given command. A skipped test must not pass for a run on the GPU.
check_ops() {
    local logs running=() status=0
    logs=$(mktemp -d "$work/ops.XXXXXX") || return
    for test in "$INGOT_BUILD"/tests/test_cuda*; do
        [ "${test##*_}" = layouts ] && continue
        "$@" "$test" >"$logs/${test##*/}" 2>&1 &
        running+=($!)
    done
    for process in "${running[@]}"; do
        wait "$process" || status=1
    done
    cat "$logs"/*
    grep -q SKIPPED "$logs"/* && status=1
    rm -r "$logs"
    return $status
}

# With the shared memory of a consumer card.
check_small() {
    check_ops env INGOT_CUDA_SHARED_KB=99
}

check_sanitizer() {
    # By itself the tool counts too few barriers, since they are set up in loops.
    local sanitizer=(compute-sanitizer --error-exitcode 1 --num-cuda-barriers 256)
    for tool in memcheck synccheck; do
        step check_ops "${sanitizer[@]}" --tool $tool
    done
    step "${sanitizer[@]}" --tool racecheck "$INGOT_BUILD/tests/test_cuda_models" 'small_*'
}

run_pytest() {
    PYTEST_ADDOPTS="-n 4 ${PYTEST_ADDOPTS:-}" step "$python" -m pytest -q -rfs "$@"
}

check_models() {
    step "$INGOT_BUILD/tests/test_calibration"
    # These two take most of the card's memory away.
    local alone='stays_within_gpu_memory or in_little_memory'
    run_pytest -n 0 -k "$alone" tests/e2e/test_gpu.py
    run_pytest -k "not ($alone)" tests/e2e/test_gpu.py
    run_pytest -k 'gpu or cuda' tests/e2e/test_{calibration,calibration_gradients,hadamard}.py
}

check_server() {
    local gpu='--device cuda --gpu-memory 8G' same_bits='test_serve_cache or test_serve_soak'
    # Memory grows until as many graphs are recorded as are kept, which takes the soak's full length.
    local -x INGOT_SOAK_REQUESTS=5000
    INGOT_SERVE_ARGS="$gpu --exact" run_pytest tests/e2e/test_{serve_*,same_bits,adapters}.py
    INGOT_SERVE_ARGS="$gpu" run_pytest -k "not ($same_bits)" tests/e2e/test_serve_*.py
    # These compare bits across batches. Without --exact, those agree only up to the size that goes to cuBLAS.
    INGOT_SERVE_ARGS="$gpu -b 64" run_pytest tests/e2e/test_serve_{cache,soak}.py
}

check_vulkan() {
    INGOT_TEST_GPU=1 run_pytest tests/e2e/test_vulkan.py
    INGOT_TEST_GPU=1 INGOT_VULKAN_PLAIN=1 run_pytest tests/e2e/test_vulkan.py
}

check_speed() {
    cmake --build "$INGOT_BUILD" --target draft_speed &&
        "$python" bench/gpu_speed.py "$INGOT_BUILD" "$work" >"$work/speed.txt"
}

check_types() {
    local types=(iq1_s iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq4_xs)
    [ -f "$work/llama-3.2-1b.gguf" ] || "$python" bench/gpu_model.py llama-3.2-1b "$INGOT_BUILD/ingot" \
        "$work/llama-3.2-1b.gguf" --also "${types[@]}" || return
    for shape in llama-3.2-1b "${types[@]/#/llama-3.2-1b-}"; do
        echo "$shape"
        "$INGOT_BUILD/ingot" bench "$work/$shape.gguf" --device cuda -p 0 -n 128 --no-ceilings || return
    done >"$work/types.txt"
    cmake --build "$INGOT_BUILD" --target cuda_pack && "$INGOT_BUILD/cuda_pack" >>"$work/types.txt"
}

[ $# -gt 0 ] || set -- ops small sanitizer models server vulkan speed types
status=0
for part in "$@"; do
    SECONDS=0 failures=0
    if "check_$part" >"$work/$part.log" 2>&1 && [ $failures = 0 ]; then
        printf '%-10s passed  %4d s\n' "$part" $SECONDS
        [ ! -f "$work/$part.txt" ] || cat "$work/$part.txt"
    else
        printf '%-10s FAILED  %4d s  see %s\n' "$part" $SECONDS "$work/$part.log"
        status=1
    fi
done
exit $status
