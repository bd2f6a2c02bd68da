#include "convert/diff.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "quant/quant.h"

enum {
    PIECE_VALUES = 1 << 15, /* whole blocks of every type */
};

/* The same range of values from each of the two tensors. */
typedef struct piece {
    uint8_t bytes[2][PIECE_VALUES * sizeof(double)];
    float values[2][PIECE_VALUES];
} piece;

typedef struct value_sums {
    double error, aa, bb, ab;
} value_sums;

static uint64_t count_differing(const uint8_t *a, const uint8_t *b, size_t size) {
    const uint64_t ones = 0x0101010101010101u, low_bits = 0x7f * ones;
    if (memcmp(a, b, size) == 0)
        return 0;
    uint64_t count = 0, x, y;
    size_t i = 0;
    for (; i + sizeof x <= size; i += sizeof x) {
        memcpy(&x, a + i, sizeof x);
        memcpy(&y, b + i, sizeof y);
        x ^= y;
        /* Each byte that is not zero sets its top bit, and the product adds the eight bits up. */
        count += ((((x & low_bits) + low_bits) | x) >> 7 & ones) * ones >> 56;
    }
    for (; i < size; i++)
        count += a[i] != b[i];
    return count;
}

static value_sums add_values(value_sums sums, const piece *p, size_t count) {
    for (size_t i = 0; i < count; i++) {
        double a = p->values[0][i], b = p->values[1][i];
        sums.error += (a - b) * (a - b);
        sums.aa += a * a;
        sums.bb += b * b;
        sums.ab += a * b;
    }
    return sums;
}

static double cosine_of(value_sums sums) {
    if (sums.aa == 0 || sums.bb == 0)
        return sums.aa == sums.bb;
    return sums.ab / sqrt(sums.aa * sums.bb);
}

static bool read_piece(piece *p, const tensor_diff *d, size_t first, size_t count, error *err) {
    for (int side = 0; side < 2; side++) {
        const tensor *t = side ? d->b : d->a;
        if (!tensor_read(t, type_row_bytes(t->type, first), p->bytes[side], type_row_bytes(t->type, count),
                         err))
            return false;
        if (d->has_values)
            quant_decode(t->type, p->bytes[side], p->values[side], count);
    }
    return true;
}

static bool compare_data(tensor_diff *d, piece *p, progress *job, error *err) {
    size_t total = d->a->dims[0] * tensor_rows(d->a);
    value_sums sums = {0};
    for (size_t first = 0; first < total; first += PIECE_VALUES) {
        size_t count = MIN(total - first, (size_t)PIECE_VALUES), size = type_row_bytes(d->a->type, count);
        if (!read_piece(p, d, first, count, err) || !progress_set(job, job->done + size, err))
            return false;
        if (d->a->type == d->b->type)
            d->differing_bytes += count_differing(p->bytes[0], p->bytes[1], size);
        if (d->has_values)
            sums = add_values(sums, p, count);
    }
    d->rmse = sqrt(sums.error / (double)total);
    d->cosine = cosine_of(sums);
    if (d->differing_bytes)
        d->verdict = TENSORS_DIFFER;
    return true;
}

static tensor_diff pair_up(const tensor *a, const tensor *b, bool with_values) {
    tensor_diff d = {.a = a, .b = b};
    if (!a || !b)
        d.verdict = a ? TENSOR_ONLY_IN_A : TENSOR_ONLY_IN_B;
    else if (memcmp(a->dims, b->dims, sizeof a->dims) != 0)
        d.verdict = TENSORS_OTHER_SHAPE;
    else {
        d.verdict = a->type == b->type ? TENSORS_EQUAL : TENSORS_OTHER_TYPE;
        d.has_values = with_values && quant_can_decode(a->type) && quant_can_decode(b->type);
    }
    return d;
}

static bool pair_tensors(gguf_diff *out, const gguf *a, const gguf *b, bool with_values) {
    bool ok = true;
    for (size_t i = 0; ok && i < a->tensor_count; i++)
        ok = array_push(&out->tensors,
                        pair_up(&a->tensors[i], gguf_find_tensor(b, a->tensors[i].name), with_values));
    for (size_t i = 0; ok && i < b->tensor_count; i++)
        if (!gguf_find_tensor(a, b->tensors[i].name))
            ok = array_push(&out->tensors, pair_up(NULL, &b->tensors[i], with_values));
    return ok;
}

static void add_bytes(byte_count *count, const tensor_diff *d) {
    count->differing += d->differing_bytes;
    count->total += d->a->size;
    count->tensors++;
    count->differing_tensors += d->differing_bytes != 0;
}

static bool needs_reading(const tensor_diff *d) {
    return d->verdict == TENSORS_EQUAL || d->has_values;
}

static bool compare_tensors(gguf_diff *out, error *err) {
    progress job = {.label = "comparing"};
    for (size_t i = 0; i < out->tensors.count; i++)
        job.total += needs_reading(&out->tensors.items[i]) ? out->tensors.items[i].a->size : 0;
    piece *p = malloc(sizeof *p);
    bool ok = p || fail_memory(err);
    out->same_tensors = true;
    for (size_t i = 0; ok && i < out->tensors.count; i++) {
        tensor_diff *d = &out->tensors.items[i];
        ok = !needs_reading(d) || compare_data(d, p, &job, err);
        out->same_tensors &= d->verdict == TENSORS_EQUAL;
        if (d->verdict <= TENSORS_DIFFER) {
            add_bytes(&out->by_type[d->a->type], d);
            add_bytes(&out->overall, d);
        }
    }
    progress_end(&job);
    free(p);
    return ok;
}

static bool same_element(const meta_entry *a, const meta_entry *b, size_t index) {
    size_t size = meta_type_size(a->type);
    const void *x = (const char *)a->values + index * size, *y = (const char *)b->values + index * size;
    if (a->type != META_STRING)
        return memcmp(x, y, size) == 0;
    const meta_string *s = x, *t = y;
    return s->size == t->size && memcmp(s->data, t->data, s->size) == 0;
}

static bool compare_key(gguf_diff *out, const meta_entry *a, const meta_entry *b) {
    if (gguf_is_split_key((a ? a : b)->key))
        return true;
    key_diff d = {a, b, 0};
    if (a && b && a->type == b->type && a->is_array == b->is_array) {
        while (d.first < MIN(a->count, b->count) && same_element(a, b, d.first))
            d.first++;
        if (d.first == MAX(a->count, b->count))
            return true;
    }
    return array_push(&out->keys, d);
}

static bool compare_keys(gguf_diff *out, const metadata *a, const metadata *b) {
    bool ok = true;
    for (size_t i = 0; ok && i < a->entries.count; i++)
        ok = compare_key(out, &a->entries.items[i], meta_find(b, a->entries.items[i].key));
    for (size_t i = 0; ok && i < b->entries.count; i++)
        if (!meta_find(a, b->entries.items[i].key))
            ok = compare_key(out, NULL, &b->entries.items[i]);
    return ok;
}

bool diff_files(gguf_diff *out, const gguf *a, const gguf *b, bool with_values, error *err) {
    *out = (gguf_diff){0};
    if (!pair_tensors(out, a, b, with_values) || !compare_keys(out, &a->meta, &b->meta))
        return fail_memory(err);
    return compare_tensors(out, err);
}

void diff_free(gguf_diff *diff) {
    free(diff->tensors.items);
    free(diff->keys.items);
    *diff = (gguf_diff){0};
}
