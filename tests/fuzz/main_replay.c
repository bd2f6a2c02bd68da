/* fuzz_replay TARGET MUTANTS FILE...: runs a target on the files, and then on seeded mutants of them. It
 * needs no libFuzzer, so it runs in any build. Each line of a file whose name ends in .lines is an input of
 * its own. */
#include "fuzz.h"

#include <stdio.h>

enum {
    GROWTH = 4096,
};

static ARRAY(meta_string) seeds;
static arena seed_memory;

static void add_seeds(const char *path) {
    buffer file = {0};
    check(file_read(&file, path, SIZE_MAX, &failure));
    bool by_line = file_has_ending(path, ".lines");
    for (size_t at = 0, size; at < file.size; at += size + 1) {
        size = by_line ? strcspn(file.data + at, "\n") : file.size;
        check(array_push(&seeds, (meta_string){arena_copy(&seed_memory, file.data + at, size), size}));
    }
    buffer_free(&file);
}

/* Headers come first, so half of the places are near the start. */
static size_t mutate_bytes(uint8_t *data, size_t size, meta_string other, uint64_t *random) {
    static const uint8_t edges[] = {0, 1, 0x7f, 0x80, 0xff};
    uint64_t kind = random_next(random) % 8;
    size_t at = random_next(random) % (random_next(random) % 2 ? size : MIN(size, 1024));
    size_t from = random_next(random) % other.size, length = 1 + random_next(random) % 16;
    if (kind == 0) {
        length = MIN(length, size - at - 1);
        memmove(data + at, data + at + length, size - at - length);
        return size - length;
    }
    if (kind == 1) {
        length = MIN(length, other.size - from);
        memmove(data + at + length, data + at, size - at);
        memcpy(data + at, other.data + from, length);
        return size + length;
    }
    if (kind == 2)
        return at + 1;
    data[at] = kind < 5 ? edges[length % COUNT_OF(edges)] : data[at] ^ 1 << length % 8;
    return size;
}

/* The copy has no slack, so that ASan sees a read past its end. */
static void run_exactly(fuzz_target *target, const void *data, size_t size) {
    uint8_t *copy = malloc(size);
    check(copy);
    target_run(target, memcpy(copy, data, size), size);
    free(copy);
}

static void run_mutant(fuzz_target *target, uint64_t random) {
    meta_string seed = seeds.items[random_next(&random) % seeds.count];
    size_t size = seed.size, room = size + GROWTH;
    uint8_t *data = malloc(room + 64);
    check(data);
    memcpy(data, seed.data, size);
    for (uint64_t left = 1 + random_next(&random) % 2; left; left--) {
        meta_string other = seeds.items[random_next(&random) % seeds.count];
        uint64_t roll = random_next(&random);
        size_t changed =
            roll % 8 ? mutate_json(data, size, room, (const uint8_t *)other.data, other.size, roll) : 0;
        size = changed ? changed : mutate_bytes(data, size, other, &random);
    }
    run_exactly(target, data, size);
    free(data);
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s TARGET MUTANTS FILE...\n", argv[0]);
        return 2;
    }
    fuzz_target *target = target_find(argv[1]);
    for (int i = 3; i < argc; i++)
        add_seeds(argv[i]);
    check(seeds.count);
    for (size_t i = 0; i < seeds.count; i++) {
        if (getenv("INGOT_FUZZ_EXPLAIN"))
            fprintf(stderr, "input %zu\n", i + 1);
        run_exactly(target, seeds.items[i].data, seeds.items[i].size);
    }
    long mutants = strtol(argv[2], NULL, 10);
    for (long i = 0; i < mutants; i++)
        run_mutant(target, mix64((uint64_t)i));
    printf("%s: %zu seeds and %ld mutants\n", argv[1], seeds.count, mutants);
    return 0;
}
