#include "kvcache/state_file.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/util.h"
#include "format/metadata.h"

#define STATE_MAGIC "ingotkv"

enum {
    /* Files of version 2 may hold leftovers of other sequences, or state that was computed while the model's
     * file was being overwritten. Their checksums do not tell. */
    STATE_VERSION = 3,
    LABEL_FIELDS = 5,
    PAGE_ALIGNMENT = 64,
};

state_header state_header_of(const backend *store, const char *profile, digest weights) {
    state_header header = {.magic = STATE_MAGIC,
                           .version = STATE_VERSION,
                           .page_tokens = PAGE_TOKENS,
                           .page_bytes = store->page_bytes,
                           .state_bytes = store->state_count ? store->state_bytes : 0,
                           .weights = weights,
                           .program = INGOT_VERSION};
    snprintf(header.profile, sizeof header.profile, "%s", profile);
    return header;
}

bool state_file_is_retired(int fd) {
    state_header header;
    size_t size = offsetof(state_header, page_tokens);
    return pread(fd, &header, size, 0) == (ssize_t)size &&
           memcmp(header.magic, STATE_MAGIC, sizeof header.magic) == 0 && header.version < STATE_VERSION;
}

/* Guards against damage, not forgery: only the user can write to the folder. SHA-256 would take longer than
 * reading the file. Every step is a bijection, so a change within one word always shows. */
static uint64_t checksum(const void *data, size_t size) {
    enum {
        LANES = 4
    };
    uint64_t lanes[LANES] = {1, 2, 3, 4}, words[LANES];
    const char *at = data, *end = at + size;
    for (; (size_t)(end - at) >= sizeof words; at += sizeof words) {
        memcpy(words, at, sizeof words);
        for (int i = 0; i < LANES; i++)
            lanes[i] = mix64(lanes[i] + words[i]);
    }
    uint64_t sum = fnv1a(size, at, (size_t)(end - at));
    for (int i = 0; i < LANES; i++)
        sum = mix64(sum + lanes[i]);
    return sum;
}

uint64_t state_name_start(const state_header *header, const cache_namespace *within) {
    return mix64(checksum(header, sizeof *header)) + checksum(within->key.data, within->key.size);
}

uint64_t state_name_extend(uint64_t name, const int32_t *tokens, int count) {
    for (int i = 0; i < count; i++)
        name = mix64(name + (uint64_t)tokens[i] + 1);
    return name;
}

typedef struct label {
    uint64_t sizes[4];
    meta_string fields[LABEL_FIELDS];
    size_t page_offset;
} label;

static void describe(label *out, const state_key *key) {
    size_t images = (size_t)key->image_count;
    while (images && key->images[images - 1].start >= key->count)
        images--;
    *out = (label){.sizes = {key->cache_namespace->key.size, (uint64_t)key->count, images, key->snapshot},
                   .fields = {{(const char *)key->header, sizeof *key->header},
                              {(const char *)out->sizes, sizeof out->sizes},
                              {key->cache_namespace->key.data, key->cache_namespace->key.size},
                              {(const char *)key->tokens, (size_t)key->count * sizeof *key->tokens},
                              {images ? (const char *)key->images : "", images * sizeof *key->images}}};
    for (int i = 0; i < LABEL_FIELDS; i++)
        out->page_offset += out->fields[i].size;
    out->page_offset = ROUND_UP(out->page_offset, PAGE_ALIGNMENT);
}

size_t state_file_size(const state_key *key) {
    label wanted;
    describe(&wanted, key);
    return wanted.page_offset + key->header->page_bytes + (key->snapshot ? key->header->state_bytes : 0) +
           sizeof(uint64_t);
}

static char *resize(buffer *image, size_t size) {
    if (image->failed)
        buffer_free(image);
    buffer_truncate(image, 0);
    return buffer_extend(image, size);
}

void *state_file_start(buffer *image, const state_key *key) {
    label wanted;
    describe(&wanted, key);
    char *at = resize(image, state_file_size(key));
    if (!at)
        return NULL;
    memset(at, 0, wanted.page_offset);
    for (int i = 0; i < LABEL_FIELDS; at += wanted.fields[i++].size)
        memcpy(at, wanted.fields[i].data, wanted.fields[i].size);
    return image->data + wanted.page_offset;
}

void state_file_add_hash(buffer *image) {
    uint64_t sum = checksum(image->data, image->size - sizeof sum);
    memcpy(image->data + image->size - sizeof sum, &sum, sizeof sum);
}

/* A copy rather than the mapping: what is checked can then not change before it is used. */
static bool read_exactly(buffer *image, const char *path, size_t size, error *err) {
    mapped_file file = {0};
    bool ok = file_map(&file, path, err) &&
              (file.size == size || fail(err, "%s: has the wrong size", path)) &&
              (resize(image, size) || fail_memory(err)) && file_read_at(&file, 0, image->data, size, err);
    file_unmap(&file);
    return ok;
}

static bool verify(const buffer *image, const label *wanted, const char *path, error *err) {
    uint64_t sum = checksum(image->data, image->size - sizeof sum);
    if (memcmp(image->data + image->size - sizeof sum, &sum, sizeof sum) != 0)
        return fail(err, "%s: is damaged", path);
    const char *at = image->data;
    for (int i = 0; i < LABEL_FIELDS; at += wanted->fields[i++].size)
        if (memcmp(at, wanted->fields[i].data, wanted->fields[i].size) != 0)
            return fail(err, "%s: holds another state", path);
    return true;
}

const void *state_file_read(buffer *image, const char *path, const state_key *key, error *err) {
    label wanted;
    describe(&wanted, key);
    bool ok = read_exactly(image, path, state_file_size(key), err) && verify(image, &wanted, path, err);
    return ok ? image->data + wanted.page_offset : NULL;
}
