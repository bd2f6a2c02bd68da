/* What each op keeps for a sequence, and where that lies in a page of the KV cache or in a state. Backends
 * lay out their memory by this, and memory estimates and the roofline count by it.
 *
 * A page is the attention ops' parts side by side, and each part is its KV heads side by side. A state holds
 * the recurrent ops' state, and the keys and values of sliding-window ops. Those form a ring of pages, in
 * which page p of the sequence is number p % ring_pages. Latent attention keeps only its keys, and lays them
 * out as values. An indexer's keys follow the op's own. Compressed attention has a compressed_layout. */
#pragma once

#include "backend/backend.h"

/* The choices that are left to a backend. A head's keys and values are codes and, in a quantized cache, an
 * f16 scale for each 32 values. */
typedef struct cache_format {
    cache_type type;
    int (*padded_head_size)(int head_size); /* a multiple of 32 */
    /* If set, a head is: key codes [value][position], key scales [block][position], value codes
     * [position][value], value scales [position][block]. Otherwise the position comes first in all four, and
     * the order is key codes, value codes, key scales, value scales. With QSA, if set, each run's keys form
     * an array of their own. So do the indexer's pooled keys, which its other keys follow, laid out as
     * values. */
    bool transposed_keys;
    /* If not 0, an ordinary head's longer rows of codes are cut into lines: [line][position][line_bytes]. */
    int line_bytes;
    /* If not 0, the delta rule's heads and both sides of its matrices are padded to this. Otherwise heads are
     * padded as for attention, and a matrix has head_size such rows. */
    int delta_size;
    /* If not 0, the delta rule's convolution keeps its inputs after the matrices, that of position p in row
     * p % conv_ring_rows. Otherwise it keeps just the last taps - 1, which are zero at position 0. */
    int conv_ring_rows;
} cache_format;

/* The CPU's. Estimates that are made before a device is chosen use it too. */
cache_format cache_format_on_host(cache_type type);
/* One KV head's keys and values in one page. */
size_t cache_head_bytes(const cache_format *format, int head_size);

/* One array of latent keys, of an indexer's or of compressed attention's. Every backend pads these to the
 * next multiple of 32, whatever its padded_head_size(), and so too QSA's keys and values. The result is a
 * multiple of 64. */
size_t cache_array_bytes(cache_type type, int size, int entries);

/* What compressed attention keeps.
 *
 * Its part of a state starts with the window's keys: a ring of pages, laid out as latent attention's. The
 * compressors' columns of the op's input follow as f32, those of position p in row p % input_rows. Both rings
 * have room to go back by RING_REWIND, but a batch may be longer than either.
 *
 * Its part of a page has the entries of the runs that end in that page, laid out as values, and then the
 * indexer's, laid out as keys. Each is an array as in cache_format, for `entries` positions. If no run ends
 * in a page, the page's last position zeroes the entry, so that no other sequence's is left there. */
typedef struct compressed_layout {
    int ring_pages, input_rows, input_width, entries;
    size_t inputs_offset, state_bytes;
    size_t indexer_offset, page_bytes;
} compressed_layout;

compressed_layout compressed_layout_of(const attention_op *spec, cache_type type);

/* What an op reads of a sequence's past. All is 0 for one that reads nothing. */
typedef struct op_memory {
    size_t kv_page_bytes;   /* the keys and values of PAGE_TOKENS positions */
    int window;             /* 0 if it reads all positions */
    bool shared;            /* they belong to an earlier op */
    size_t recurrent_bytes; /* state that every row reads and overwrites */
} op_memory;

op_memory op_memory_of(const op *o, const cache_format *format);
/* Of keys and values, by the query at this position. Sparse attention reads only what it scores or sees. */
double op_bytes_read(const op *o, const cache_format *format, int position);

/* An op's own part of a page or of a state. Only compressed attention has both. */
typedef struct op_place {
    size_t page_bytes, state_bytes;
    size_t offset;      /* within a state if it has a part of that, and otherwise within a page */
    size_t page_offset; /* of compressed attention's entries */
    int ring_pages;     /* of the keys and values that it reads; 0 if those are in the pool's pages */
} op_place;

typedef struct cache_layout {
    cache_format format;
    int context;
    bool bidirectional;
    size_t page_bytes, state_bytes; /* of the ops so far */
    int state_rewind;               /* as in a backend */
} cache_layout;

cache_layout cache_layout_start(cache_format format, int context, bool bidirectional);
/* Places the program's next op. */
op_place cache_layout_add(cache_layout *layout, const op *o);

/* Pages and states are reused without being cleared, so they hold leftovers of other sequences. These two
 * zero all that read_page() and read_state() must not return, in a copy of a page or state of `prog`. */
void cache_clear_page(const cache_layout *layout, const program *prog, void *page, int filled);
void cache_clear_state(const cache_layout *layout, const program *prog, void *state, int position);
