/* libFuzzer's entry points. INGOT_FUZZ_TARGET names the target. */
#include "fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    target_run(target_find(getenv("INGOT_FUZZ_TARGET")), data, size);
    return 0;
}

/* Formats that end in a long run of weights are changed near their start, and in place, half of the time. */
__attribute__((visibility("default"))) size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room,
                                                                      unsigned seed) {
    size_t changed = seed % 4 ? mutate_json(data, size, room, data, size, seed) : 0;
    if (changed)
        return changed;
    if (size < 2048 || seed % 2)
        return LLVMFuzzerMutate(data, size, room);
    uint8_t window[256];
    size_t start = mix64(seed) % (MIN(size, 12000) - sizeof window);
    memcpy(window, data + start, sizeof window);
    memcpy(data + start, window, LLVMFuzzerMutate(window, sizeof window, sizeof window));
    return size;
}

__attribute__((visibility("default"))) size_t LLVMFuzzerCustomCrossOver(const uint8_t *data, size_t size,
                                                                        const uint8_t *other,
                                                                        size_t other_size, uint8_t *out,
                                                                        size_t room, unsigned seed) {
    size = MIN(size, room);
    memcpy(out, data, size);
    size_t changed = mutate_json(out, size, room, other, other_size, seed);
    if (changed || !other_size)
        return changed;
    uint64_t random = seed;
    size_t at = random_next(&random) % (size + 1), from = random_next(&random) % other_size;
    size_t length = random_next(&random) % 64;
    length = MIN(length, MIN(other_size - from, room - size));
    memmove(out + at + length, out + at, size - at);
    memcpy(out + at, other + from, length);
    return size + length;
}
