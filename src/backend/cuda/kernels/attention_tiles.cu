/* Attention for long segments on any card: many queries share each page (FlashAttention-2). */
#include "backend/cuda/kernels/queries.cuh"

namespace {

/* Pages that a block holds at once. */
template <int D> constexpr int STAGES = D <= 128 ? 2 : 1;
template <int D> constexpr int QUERIES = D <= 128 ? 128 : 64;
/* Warps that share queries, and divide the values between them. */
template <int D> constexpr int SHARES = D <= 256 ? 1 : 2;
template <int D> constexpr int THREADS = 128 * SHARES<D>;
template <int D> constexpr int BYTES = (QUERIES<D> + STAGES<D> * 2 * PAGE_TOKENS) * D * sizeof(half_bits);

/* Starts bringing a cached head's keys and then its values to `to`. All but the first `keys` read as zeros.
 */
template <int D> DEVICE void fetch_page(shared_rows<D> to, uint8_t *head, int keys, int bits) {
    constexpr int UNITS = D / 8, ROWS = THREADS<D> / UNITS;
    int unit = threadIdx.x % UNITS, first = threadIdx.x / UNITS;
    with_bits(bits, [&](auto known) {
#pragma unroll 8
        for (int i = 0; i < 2 * PAGE_TOKENS; i += ROWS) {
            auto from = cached_rows<D>::of(head, i / PAGE_TOKENS, known.value);
            int row = first + i % PAGE_TOKENS;
            if constexpr (known.value == 16) {
                copy_async(shared_address(to.unit(first + i, unit)), from.unit(row, unit),
                           row < keys ? 16 : 0);
            } else {
                uint4 values = from.widened(row, unit);
                *to.unit(first + i, unit) = row < keys ? values : uint4{};
            }
        }
    });
}

template <int D>
__global__ void __launch_bounds__(THREADS<D>, 2 / SHARES<D>)
    attend_tiles(const __grid_constant__ attention work) {
    constexpr int WARP_QUERIES = QUERIES<D> / 4, M = WARP_QUERIES / 16, DIMS = D / SHARES<D>;
    extern __shared__ __align__(128) uint4 shared[];
    const tile_block<QUERIES<D>> block(work);
    await_earlier_kernels();
    if (block.count <= 0)
        return;

    shared_rows<D> queries = {shared};
    for (int i = threadIdx.x; i < QUERIES<D> * D / 8; i += THREADS<D>) {
        int query = i / (D / 8), unit = i % (D / 8);
        copy_async(shared_address(queries.unit(query, unit)), block.prepared(query, D) + unit * 8);
    }
    int warp_first = threadIdx.x / WARP % 4 * WARP_QUERIES, lane_first = warp_first + threadIdx.x % WARP / 4;
    int first_dim = SHARES<D> > 1 ? threadIdx.x / WARP / 4 * DIMS : 0;
    int next_span = block.second_span_page();
    running_softmax<D, M, PAGE_TOKENS, DIMS> softmax;
    merged_spans<M, DIMS> spans;
    auto attend = [&](shared_rows<D> keys, int page) {
        if (page == next_span) {
            spans.take_totals(softmax);
            spans.take_results(softmax);
            next_span += block.span_pages();
        }
        softmax.score(queries.after(warp_first), keys);
        if (work.relative_bias) {
            UNROLL
            for (int q = 0; q < 2 * M; q++) {
                position_bias biased = block.bias(lane_first + 8 * q);
                softmax.each_score(
                    q, [&](int key, float &score) { score = biased(page * PAGE_TOKENS + key, score); });
            }
        }
        if (block.needs_mask(page)) {
            UNROLL
            for (int q = 0; q < 2 * M; q++)
                softmax.mask(q, block.visible(lane_first + 8 * q), page * PAGE_TOKENS);
        }
        if (softmax.raise_tops(work.scale * LOG2_E))
            softmax.shrink_results();
        softmax.weigh_scores(work.scale * LOG2_E);
        softmax.add_values(keys.after(PAGE_TOKENS), first_dim);
    };
#pragma unroll 1
    for (int page = block.first_page - STAGES<D>; page < block.end_page; page++) {
        int next = page + STAGES<D>;
        shared_rows<D> stage = queries.after(QUERIES<D> + next % STAGES<D> * 2 * PAGE_TOKENS);
        if (page >= block.first_page) {
            await_copies<STAGES<D> - 1>();
            __syncthreads();
            attend(stage, page);
            __syncthreads();
        }
        if (next < block.end_page)
            fetch_page(stage, block.cached(next), block.at.end - next * PAGE_TOKENS, work.cache_bits);
        end_copy_group();
    }
    block.finish(softmax, spans, lane_first, first_dim);
}

} // namespace

bool attention_tiles_fit(const gpu *on, int head_size) {
    return with_size(head_size, [&](auto size) { return BYTES<size.value> <= on->block_shared; });
}

void launch_tile_attention(const gpu *on, const attention *work) {
    with_size(work->head_size, [&](auto size) {
        constexpr int D = size.value;
        launch<attend_tiles<D>>(on, tile_grid<QUERIES<D>>(*work), THREADS<D>, BYTES<D>, *work);
    });
}
