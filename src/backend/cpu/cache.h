/* The layout of one KV head's part of a KV cache page.
 *
 * Keys are [value][position] and values are [position][value], so that in both of attention's products a
 * vector lane owns one output. A head is padded with zeros to a multiple of BLOCK. With q8_0 and q4_0, the
 * f16 scales follow each array's codes, in the same order, one for each BLOCK of a head. A byte of q4_0 holds
 * codes i and i + 16 of a BLOCK, signed. */
#pragma once

#include "backend/cpu/kernels.h"

typedef struct head_layout {
    cache_type type;
    int head_size, padded;
    size_t array_bytes; /* of the keys, which the values follow */
    int positions;      /* in an array */
    int key_run; /* if not 0, each run of this many keys is an array of its own, so that it is read in one
                    piece */
} head_layout;

/* For a page, and for an array with fewer positions. */
head_layout head_layout_for(cache_type type, int head_size);
head_layout head_layout_with(cache_type type, int head_size, int positions);

/* Applies the Hadamard rotation of a q4_0 cache to padded heads. The rotation is its own inverse. */
void cache_rotate(const head_layout *layout, float *values, int heads);
/* Rounds one position's key and value to the cache type, and stores them. Both are padded, and are
 * overwritten. If either holds NaN or passes the type's range, the key becomes NaN and the value zero: rows
 * that attend to the position then give NaN, and rows that mask it are unharmed. An indexer has no `value`.
 */
void cache_store(const head_layout *layout, const kernels *tier, uint8_t *head, int position, float *key,
                 float *value);
/* The same for latent attention, whose one array is laid out as values. NaN goes in the key's last BLOCK,
 * which lies past the latent. */
void cache_store_latent(const head_layout *layout, const kernels *tier, uint8_t *array, int position,
                        float *key);
/* Copy `count` consecutive positions from an array with this layout into a plain one of PAGE_TOKENS
 * positions. Keys must lie within one key_run. */
void cache_copy_keys(const head_layout *layout, uint8_t *to, int to_position, const uint8_t *from,
                     int position, int count);
void cache_copy_values(const head_layout *layout, uint8_t *to, int to_position, const uint8_t *from,
                       int position, int count);
/* Writes a whole array of PAGE_TOKENS positions as f32. */
void cache_widen(const head_layout *layout, const kernels *tier, const uint8_t *array, bool is_keys,
                 float *out);
