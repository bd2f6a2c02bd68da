/* The queries that a block of threads takes: which they are, the keys and spans that they see, and where
 * their results go. */
#pragma once

#include "backend/cuda/kernels/softmax.cuh"

/* A query's spans lie at multiples of one size. That is the least multiple of SPAN_STEP which gives at most
 * USUAL_SPANS, so it changes only every SPAN_PERIOD positions. */
constexpr int SPAN_STEP = 2 * PAGE_TOKENS, LEAST_SPAN = 2 * SPAN_STEP, SPAN_PERIOD = USUAL_SPANS * SPAN_STEP;

/* Whether every row is of a different sequence. The kernel for lone rows then prepares their heads itself. */
HOST_AND_DEVICE bool is_independent(const attention &work) {
    return work.segment_count == work.row_count;
}

DEVICE half_bits *result_row(const attention &work, int row) {
    return work.operand + (size_t)row * operand_stride(work.heads * work.head_size);
}

/* Where a query's result goes. */
struct result_place {
    half_bits *row;
    const float *gates; /* or NULL */
    int first, size;
    float scale; /* turns the weighted sum of values into their mean */

    DEVICE result_place(const attention &work, int batch_row, int head, weight_sum sum)
        : row(result_row(work, batch_row)), first(head * work.head_size), size(work.head_size) {
        gates = work.gated        ? input_head(work, batch_row, head) + size
                : work.gates_last ? input_head(work, batch_row, work.heads + 2 * work.kv_heads + head)
                                  : nullptr;
        scale = 1 / (work.sinks ? sum.total + weight_of(work.sinks[head], LOG2_E, sum.top) : sum.total);
    }

    DEVICE float2 gated(int k, float2 pair) const {
        float2 two = __ldcg((const float2 *)(gates + min(k, size - 2)));
        return {pair.x * sigmoid(two.x), pair.y * sigmoid(two.y)};
    }

    DEVICE uint32_t rounded(float2 pair) const {
        return to_pair(pair.x * scale, pair.y * scale);
    }

    DEVICE void put(int k, float2 pair) const {
        if (k < size)
            *(uint32_t *)(row + operand_place(first + k)) = rounded(pair);
    }
};

/* Adds a query's relative position bias to a score that has yet to be scaled. */
struct position_bias {
    const float *middle;
    int position, reach;
    float unscale;

    DEVICE float operator()(int key, float score) const {
        return fmaf(middle[min(max(key - position, -reach), reach)], unscale, score);
    }
};

/* A segment's queries for one KV head are counted row by row over the heads of the GQA group, and cut into
 * blocks. A `query` counts from the block's first, and those past its last stand for that one. */
struct query_block {
    const attention &work;
    batch_row at; /* any row of the segment */
    int kv_head, group;
    int first, count; /* a block may be empty, and then the count is not positive */
    int first_row, first_position;
    unsigned first_head; /* within the group */

    /* Block `number` of those of `size` queries, which divides SPAN_PERIOD. None has spans of two sizes, for
     * which a segment may take one block more. */
    template <class Number>
    DEVICE query_block(const attention &work, int row, int kv_head, int size, Number number)
        : work(work), at(work.rows[row]), kv_head(kv_head), group(work.group) {
        int rows = at.end - at.start, before = SPAN_PERIOD - (unsigned)at.start % SPAN_PERIOD;
        int start = number(at) * size - (before < rows ? -before * group & (size - 1) : 0);
        first = max(start, 0), count = min(start + size, rows * group) - first;
        first_position = at.start, first_head = first;
        if (first >= group)
            first_position += (unsigned)first / group, first_head = (unsigned)first % group;
        first_row = row + first_position - at.position;
    }

    DEVICE int rows_before(int query) const {
        return __umulhi(2 * (first_head + min(query, count - 1)), work.group_inverse);
    }
    DEVICE int position(int query) const {
        return first_position + rows_before(query);
    }
    DEVICE int row(int query) const {
        return first_row + rows_before(query);
    }
    DEVICE int head(int query) const {
        return (kv_head - rows_before(query)) * group + first_head + min(query, count - 1);
    }
    DEVICE const half_bits *prepared(int query, int padded_size) const {
        return work.queries + ((size_t)row(query) * work.heads + head(query)) * padded_size;
    }
    DEVICE result_place place(int query, weight_sum sum) const {
        return {work, row(query), head(query), sum};
    }

    /* How many positions before its own a query sees. */
    DEVICE int reach() const {
        return work.window ? work.window - 1 : INT32_MAX;
    }

    /* Neither end ever moves back from one query to the next. */
    DEVICE key_range visible(int query) const {
        int position = this->position(query), last = position;
        if (work.bidirectional)
            last += min(reach(), at.end - 1 - position);
        else if (position >= at.range_start && (work.window || !at.range_needs_window))
            last = max(position, at.range_end - 1);
        return {max(position - reach(), 0), last};
    }

    DEVICE position_bias bias(int query) const {
        int reach = work.bias_reach;
        return {work.relative_bias + head(query) * (2 * reach + 1) + reach, position(query), reach,
                1 / work.scale};
    }

    /* An encoder's sequence is never divided, so it is one span. */
    DEVICE int span_pages() const {
        int periods = min(first_position, reach()) / SPAN_PERIOD + 1;
        return (work.bidirectional ? 1 << 30 : max(periods * SPAN_STEP, LEAST_SPAN)) / PAGE_TOKENS;
    }

    DEVICE uint8_t *cached(int page) const {
        return cached_head(work, at, page * PAGE_TOKENS, kv_head);
    }
};

/* The blocks of `Size` queries for each tile of rows and each KV head. Only a segment's last tile uses the
 * last of them. */
template <int Size> HOST_AND_DEVICE int tile_blocks(const attention &work) {
    return work.group * (TILE_ROWS / Size) + 1;
}

/* This block's queries in a kernel for tiles, and its way through their pages. Later queries see more keys,
 * so they start first. */
template <int Size> struct tile_block : query_block {
    int first_page, end_page;
    key_range unmasked; /* what all its queries see */

    DEVICE tile_block(const attention &work)
        : tile_block(work, tile_blocks<Size>(work) - 1, blockIdx.x / tile_blocks<Size>(work)) {
    }

    DEVICE tile_block(const attention &work, int usual, int index)
        : query_block(work, work.tiles[index / work.kv_heads].first, index % work.kv_heads, Size,
                      [&](const batch_row &at) {
                          return (at.position - at.start) / TILE_ROWS * usual + usual -
                                 (int)blockIdx.x % (usual + 1);
                      }) {
        if (blockIdx.x % (usual + 1) == 0 && at.position + TILE_ROWS < at.end)
            count = 0;
        key_range earliest = visible(0), latest = visible(count - 1);
        first_page = earliest.first / PAGE_TOKENS, end_page = latest.last / PAGE_TOKENS + 1;
        unmasked = {latest.first, earliest.last};
    }

    DEVICE bool needs_mask(int page) const {
        return page * PAGE_TOKENS < unmasked.first || (page + 1) * PAGE_TOKENS - 1 > unmasked.last;
    }

    DEVICE int second_span_page() const {
        return (first_page / span_pages() + 1) * span_pages();
    }

    /* Ends the last span, and writes the results of a lane whose queries are `query`, `query` + 8, ... */
    template <int D, int M, int Dims>
    DEVICE void finish(running_softmax<D, M, PAGE_TOKENS, Dims> &softmax, merged_spans<M, Dims> &spans,
                       int query, int first_dim) const {
        spans.take_totals(softmax);
        spans.take_results(softmax, true);
        if (work.cache_bits == 4)
            softmax.rotate();
        UNROLL
        for (int q = 0; q < 2 * M; q++) {
            result_place to = place(query + 8 * q, spans.sums[q]);
            if (to.gates)
                softmax.each_result(q, [&](int k, float2 &pair) { pair = to.gated(first_dim + k, pair); });
            if (query + 8 * q >= count)
                continue;
            if (work.head_size == D) {
                /* operand_place() only moves bits, and here the parts of k have none in common. */
                int own = threadIdx.x % 4 * 2;
                half_bits *start = to.row + operand_place(to.first + first_dim + own);
                UNROLL
                for (int unit = 0; unit < Dims / 8; unit++) {
                    const float *pair = &softmax.results[q / 2][unit][q % 2 * 2];
                    *(uint32_t *)(start + operand_place(8 * unit)) = to.rounded({pair[0], pair[1]});
                }
            } else {
                softmax.each_result(q, [&](int k, float2 &pair) { to.put(first_dim + k, pair); });
            }
        }
    }
};

template <int Size> int tile_grid(const attention &work) {
    return work.tile_count * work.kv_heads * tile_blocks<Size>(work);
}
