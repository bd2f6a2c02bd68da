/* Packed weights times many rows, with sm_90a's wgmma.
 *
 * Blocks stay on their processors and take one "item" after another: a group of up to 128 rows, by eight
 * bands. Four warps find items, and fetch tiles and staged inputs into rings. Each of two warpgroups unpacks
 * four bands into the registers that wgmma takes as its left matrix, while its last products are running. */
#include <algorithm>
#include <cstddef>

#include "backend/cuda/kernels/product.cuh"
#include "backend/cuda/kernels/warpgroup.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP + WARPGROUP;
constexpr int LINE_BYTES = STAGED_LINE * sizeof(half_bits), CHUNK_LINES = TILE_INPUTS / STAGED_LINE;
constexpr int SLOT_BYTES = WGMMA_ROWS * LINE_BYTES, MAX_SLOTS = 12, MAX_STAGES = 4, QUEUE = 2;

struct item {
    row_group group; /* without rows after the last */
    int column;      /* which of the group's items */
};

struct barrier_pair {
    uint64_t full, empty;
};

/* The end of a block's shared memory. */
struct control {
    barrier_pair slots[MAX_SLOTS], stages[2][MAX_STAGES], queue[QUEUE], exchange;
    item items[QUEUE];
};

struct wgmma_plan {
    int group_rows, groups, columns, chunks;
    bool paired;
    /* Where there would be too few items, each has only four bands, and the warpgroups take alternate
     * strands. Each then has its own half of the slots. */
    bool splits;
    /* Shared memory has slots of inputs, the exchange, stages of a tile for each warp, and codebooks. */
    int slots, stages, tile_bytes;
    int exchange_at, stages_at, codebooks_at, control_at;
};

#ifdef HAS_WARPGROUPS

constexpr int SUMS = WGMMA_ROWS / 2; /* of a thread */

extern __shared__ __align__(1024) uint8_t shared[];

/* Whether this is the one lane that acts for its warp. */
DEVICE bool is_elected() {
    int elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

/* A place in a ring, for those that fill it or for those that empty it. */
struct ring {
    uint32_t barriers;
    int end, first = 0, at = first, parity = 0;

    DEVICE uint32_t full() const {
        return barriers + at * sizeof(barrier_pair);
    }
    DEVICE uint32_t empty() const {
        return full() + sizeof(uint64_t);
    }
    DEVICE void await_full() const {
        await_bulk(full(), parity);
    }
    /* A fresh barrier counts as past a phase of parity 1. */
    DEVICE void await_empty() const {
        await_bulk(empty(), parity ^ 1);
    }
    DEVICE void advance() {
        if (++at == end)
            at = first, parity ^= 1;
    }
    /* Each thread that has read the place calls this. If one arrived for its warp, racecheck could not
     * follow. */
    DEVICE void leave() {
        arrive(empty());
        advance();
    }
};

/* One lane acts for its warp where only wgmma has read. */
DEVICE void release(uint32_t empty) {
    if (is_elected())
        arrive(empty);
}

/* The rows that wgmma takes for a group. */
DEVICE int padded_rows(int count) {
    return count <= 32 ? 32 : count <= 64 ? 64 : WGMMA_ROWS;
}

/* An activating warpgroup makes one line of each row of the next operand. */
DEVICE int line_of(const wgmma_plan &plan, int column, int warp) {
    return plan.paired ? column : 2 * column + warp / 4;
}

/* A line has 16 values from each quarter of a chunk, so the warps that make one take every fourth band. */
DEVICE band_place band_of(const product &work, const wgmma_plan &plan, int column, int warp) {
    if (work.end != END_ACTIVATE) {
        band_place first = place_of_block(work, column, WARPS >> plan.splits);
        return {first.part, first.band + (plan.splits ? warp % 4 : warp)};
    }
    int line = line_of(plan, column, warp);
    return {plan.paired ? warp / 4 : 0, line / 4 * 16 + warp % 4 * 4 + line % 4};
}

/* One warp's walk over the groups that have rows. Items that run together share an expert's inputs, or else a
 * dense matrix's weights. */
struct item_finder {
    const product &work;
    const wgmma_plan &plan;
    int scanned = 0, passed = 0;
    unsigned filled = 0; /* a bit for each of the last 32 groups scanned */

    /* `index` grows from one call to the next. */
    DEVICE item find(int index) {
        if (!work.routed.groups) {
            int first = index % plan.groups * plan.group_rows, column = index / plan.groups;
            return {{0, first, column < plan.columns ? min(work.rows - first, plan.group_rows) : 0}, column};
        }
        int wanted = index / plan.columns, lane = threadIdx.x % WARP;
        while (passed + __popc(filled) <= wanted) {
            if (scanned >= plan.groups)
                return {};
            passed += __popc(filled);
            filled = __ballot_sync(ALL_LANES,
                                   scanned + lane < plan.groups && work.routed.groups[scanned + lane].count);
            scanned += WARP;
        }
        unsigned from_it_on = __ballot_sync(ALL_LANES, passed + __popc(filled << (WARP - 1 - lane)) > wanted);
        return {work.routed.groups[scanned - WARP + __ffs(from_it_on) - 1], index % plan.columns};
    }
};

/* Experts' groups differ in size, so a block takes the next item that no other has. */
DEVICE void post_items(const product &work, const wgmma_plan &plan, control &common) {
    item_finder items = {work, plan};
    ring queue = {shared_address(common.queue), QUEUE};
    bool routed = work.routed.groups;
    if (routed)
        await_earlier_kernels();
    for (int index = blockIdx.x;; queue.advance()) {
        item next = items.find(index);
        if (threadIdx.x % WARP == 0) {
            common.items[queue.at] = next;
            arrive(queue.full());
        }
        if (!next.group.count)
            return;
        ring later = queue;
        later.advance();
        later.await_empty();
        if (routed && threadIdx.x % WARP == 0)
            index = atomicAdd(item_counters(&work) + work.input_is_staged, 1);
        index = __shfl_sync(ALL_LANES, index, 0) + gridDim.x;
    }
}

/* A whole warp's reading of the items that post_items() finds. */
struct item_reader {
    const control &common;
    ring queue = {shared_address(common.queue), QUEUE};

    /* False after the last. A reduction leaves each field in a uniform register. */
    DEVICE bool next(item &out) {
        queue.await_full();
        const item &posted = common.items[queue.at];
        auto uniform = [](int field) { return __reduce_max_sync(ALL_LANES, field); };
        out = {{uniform(posted.group.expert), uniform(posted.group.first), uniform(posted.group.count),
                uniform(posted.group.slot)},
               uniform(posted.column)};
        queue.leave();
        return out.group.count;
    }
};

DEVICE ring slots_of(const wgmma_plan &plan, const control &common, int warpgroup) {
    int count = plan.slots >> plan.splits, first = plan.splits ? warpgroup * count : 0;
    return {shared_address(common.slots), first + count, first};
}

DEVICE void fetch_lines(const product &work, ring &slots, row_group group, int chunk) {
    const half_bits *staged = work.input_is_staged ? work.operand : work.scratch;
    int line_bytes = padded_rows(group.count) * LINE_BYTES, bytes = group.count * LINE_BYTES, filled = 0;
    UNROLL
    for (int line = 0; line < CHUNK_LINES; line++) {
        if (!filled)
            slots.await_empty();
        if (is_elected()) {
            if (!filled)
                arrive_expecting(slots.full(), (group.count <= 32 ? 4 : group.count <= 64 ? 2 : 1) * bytes);
            copy_bytes(shared_address(shared) + slots.at * SLOT_BYTES + filled,
                       staged + staged_at(&work, chunk * CHUNK_LINES + line, group.first), bytes,
                       slots.full());
        }
        filled = (filled + line_bytes) % SLOT_BYTES;
        if (!filled)
            slots.advance();
    }
}

DEVICE void fetch_inputs(const product &work, const wgmma_plan &plan, const control &common) {
    ring slots[2] = {slots_of(plan, common, 0), slots_of(plan, common, 1)};
    item_reader items = {common};
    await_earlier_kernels();
    for (item next; items.next(next);) {
        for (int chunk = 0; chunk < plan.chunks; chunk = next_chunk(chunk, plan.chunks, 1 + plan.splits)) {
            fetch_lines(work, slots[0], next.group, chunk);
            if (plan.splits && chunk + 1 < plan.chunks)
                fetch_lines(work, slots[1], next.group, chunk + 1);
        }
    }
}

DEVICE int tile_at(const wgmma_plan &plan, const ring &stages, int warp) {
    return plan.stages_at + (stages.at * WARPS + warp) * plan.tile_bytes;
}

/* For the warpgroup that starts at `warp`. */
DEVICE void fetch_tiles(const product &work, const wgmma_plan &plan, ring &stages, item next, int warp) {
    const packed_matrix &matrix = work.parts[band_of(work, plan, next.column, warp).part];
    const uint8_t *bands[4];
    UNROLL
    for (int i = 0; i < 4; i++)
        bands[i] = band_at(matrix, next.group.slot,
                           min(band_of(work, plan, next.column, warp + i).band, bands_of(matrix) - 1));
    int bytes = matrix.tile_bytes;
    for (int chunk = plan.splits ? warp / 4 : 0; chunk < plan.chunks;
         chunk = next_chunk(chunk, plan.chunks, 1 + plan.splits), stages.advance()) {
        stages.await_empty();
        if (is_elected()) {
            arrive_expecting(stages.full(), 4 * bytes);
            UNROLL
            for (int i = 0; i < 4; i++)
                copy_bytes(shared_address(shared) + tile_at(plan, stages, warp + i), bands[i] + chunk * bytes,
                           bytes, stages.full());
        }
    }
}

/* A lane's weights for one line of inputs. */
struct line_weights {
    eight_weights low, high;

    /* The compiler must not put off any of the work until the products have begun. */
    template <class Weights>
    DEVICE line_weights(const Weights &weights, int line)
        : low(weights, 16 * line), high(weights, 16 * line + 8) {
        UNROLL
        for (int i = 0; i < 4; i++)
            asm volatile(""
                         : "+r"(low.first[i]), "+r"(low.second[i]), "+r"(high.first[i]),
                           "+r"(high.second[i]));
    }

    template <int Count>
    DEVICE void multiply(float (&strand)[Count], uint32_t address, bool continues) const {
        uint64_t inputs = describe_lines(address);
        begin_products();
        start_product(strand, low.first, inputs, continues);
        start_product(strand, low.second, inputs + 2, true);
        start_product(strand, high.first, inputs + 4, true);
        start_product(strand, high.second, inputs + 6, true);
        end_product_group();
    }
};

/* A thread has outputs g and g + 8 of its warp's band, for rows 2t and 2t + 1 of every eight. */
struct consumer {
    const product &work;
    const wgmma_plan &plan;
    ring slots, stages, handover;
    int warp;
    float totals[SUMS];
    unsigned thread; /* within the warpgroup */

    /* Each line is unpacked while the one before is multiplied, for as many lines as the registers hold. The
     * other warpgroup fills the pause after those. */
    template <int Rows, class Weights>
    DEVICE void multiply_tile(float (&strand)[Rows / 2], decoder_tag<Weights> tag,
                              const packed_matrix &matrix, bool continues) {
        constexpr int SLOT_LINES = WGMMA_ROWS / Rows;
        /* Tiles of 8 and 16 bits would not fit beside the sums, so each line reads only its own part. */
        constexpr bool REREADS = sizeof(Weights) > 40 * sizeof(uint32_t);
        constexpr int HELD_LINES = Rows == WGMMA_ROWS && REREADS ? 2 : CHUNK_LINES;
        const uint8_t *tile = shared + tile_at(plan, stages, warp);
        stages.await_full();
        Weights weights = read_tile(tag, matrix, tile, shared + plan.codebooks_at);
        uint32_t in_use[CHUNK_LINES], address = 0;
        UNROLL
        for (int line = 0; line < CHUNK_LINES; line++, address += Rows * LINE_BYTES) {
            if (REREADS && line)
                weights = read_tile(tag, matrix, tile, shared + plan.codebooks_at);
            if (line % SLOT_LINES == 0) {
                slots.await_full();
                address = shared_address(shared) + slots.at * SLOT_BYTES;
                in_use[line % HELD_LINES / SLOT_LINES] = slots.empty();
                slots.advance();
            }
            line_weights(weights, line).multiply(strand, address, line || continues);
            /* Only now has every load of the tile been used, so that the next copy cannot overtake one. */
            if (line == CHUNK_LINES - 1)
                stages.leave();
            if (line % HELD_LINES < HELD_LINES - 1)
                continue;
            await_products<0>();
            UNROLL
            for (int i = 0; i < HELD_LINES / SLOT_LINES; i++)
                release(in_use[i]);
        }
    }

    /* The second warpgroup hands its strands to the first, which adds them in their order. */
    template <int Count> DEVICE void exchange(const float (&strand)[Count]) {
        float4 *handed = (float4 *)(shared + plan.exchange_at) + threadIdx.x % WARPGROUP;
        warp < 4 ? handover.await_full() : handover.await_empty();
        UNROLL
        for (int i = 0; i < Count; i += 4, handed += WARPGROUP) {
            if (warp >= 4) {
                *handed = {strand[i], strand[i + 1], strand[i + 2], strand[i + 3]};
            } else {
                float4 other = *handed;
                totals[i] += other.x, totals[i + 1] += other.y, totals[i + 2] += other.z,
                    totals[i + 3] += other.w;
            }
        }
        arrive(warp < 4 ? handover.empty() : handover.full());
        handover.advance();
    }

    template <int Rows> DEVICE void multiply(const packed_matrix &matrix) {
        bool splits = Rows < WGMMA_ROWS && plan.splits;
        float strand[Rows / 2] = {};
#pragma unroll 1
        for (int first = splits ? warp / 4 : 0; first < min(plan.chunks, STRANDS); first += 1 + splits) {
            with_decoder(matrix.type, [&](auto tag) {
#pragma unroll 1
                for (int chunk = first; chunk < plan.chunks; chunk += STRANDS) {
                    pin(strand);
                    multiply_tile<Rows>(strand, tag, matrix, chunk != first);
                    pin(strand);
                }
            });
            UNROLL
            for (int i = 0; i < Rows / 2; i++)
                totals[i] += strand[i];
            if (splits && (first | 1) < plan.chunks)
                exchange(strand);
        }
    }

    /* Calls use(total, its index, 0 for output g or 1 for g + 8, row), for whole octets of rows. */
    template <class Use> DEVICE void each(int count, Use use) {
        UNROLL
        for (int octet = 0; octet < SUMS / 4; octet++) {
            if (octet % 4 == 0 && octet * OCTET >= count)
                break;
            UNROLL
            for (int i = 0; i < 4; i++)
                use(totals[4 * octet + i], 4 * octet + i, i / 2,
                    octet * OCTET + (int)(thread % 4 * 2) + i % 2);
        }
    }

    DEVICE void make_values(int part, int output, row_group group) {
        const packed_matrix &matrix = work.parts[part];
        int outputs[2] = {min(output, matrix.outputs - 1), min(output + 8, matrix.outputs - 1)};
        float scale = scale_of(matrix, group.expert, work.scale);
        float biases[2] = {bias_of(matrix, group.expert, outputs[0]),
                           bias_of(matrix, group.expert, outputs[1])};
        each(group.count,
             [&](float &total, int, int side, int) { total = fmaf(total, scale, biases[side]); });
        if (work.addends)
            each(group.count, [&](float &total, int, int side, int row) {
                total =
                    with_addend(work, part, group.first + min(row, group.count - 1), outputs[side], total);
            });
    }

    DEVICE void put_sums(const packed_matrix &matrix, int output, row_group group) {
        float *out = (float *)work.out + (size_t)group.first * work.out_stride + matrix.column + output;
        int counts[2] = {output < matrix.outputs ? group.count : 0,
                         output + 8 < matrix.outputs ? group.count : 0};
        auto put = [&](auto write) {
            each(group.count, [&](float total, int, int side, int row) {
                if (row < counts[side])
                    write(out + row * work.out_stride + 8 * side, total);
            });
        };
        if (work.end == END_ADD)
            put([](float *to, float value) { atomicAdd(to, value); });
        else
            put([](float *to, float value) { *to = value; });
    }

    /* In a paired product, these totals are up's. */
    template <activation Function> DEVICE void activate_totals(const float *gates, int count) {
        each(count, [&](float &total, int i, int, int) {
            total =
                hidden_value(Function, plan.paired ? gates[i * WARPGROUP] : total, plan.paired ? total : 1);
        });
    }

    /* The warps' values are interleaved in a line, so they meet in shared memory. */
    DEVICE void put_line(int line, int output, row_group group, uint4 *image) {
        int g = thread % WARP / 4, barrier = 1 + warp / 4;
        int unit = work.stages_output ? g / 2 : warp % 4,
            element = work.stages_output ? warp % 4 * 2 + g % 2 : g;
        meet(barrier, WARPGROUP);
        each(group.count, [&](float total, int, int side, int row) {
            ((half_bits *)(image + row * 8 + ((4 * side + unit) ^ (row & 7))))[element] =
                output + 8 * side < work.parts[0].outputs ? to_half(total) : 0;
        });
        meet(barrier, WARPGROUP);
        half_bits *out = (half_bits *)work.out;
#pragma unroll 2
        for (int i = thread; i < group.count * 8; i += WARPGROUP) {
            size_t at = work.stages_output ? staged_at(&work, line, group.first) + 8 * i
                                           : (size_t)(group.first + i / 8) * work.out_stride +
                                                 line * STAGED_LINE + 8 * (i % 8 ^ i / 8 % 8);
            *(uint4 *)(out + at) = image[i];
        }
    }

    /* The gate's warpgroup leaves its values to up's, and has the tensor cores to itself meanwhile. */
    DEVICE void put_hidden(int column, int output, row_group group) {
        float *gates = (float *)(shared + plan.exchange_at) + thread;
        if (plan.paired && warp < 4) {
            handover.await_empty();
            each(group.count, [&](float total, int i, int, int) { gates[i * WARPGROUP] = total; });
            arrive(handover.full());
            return handover.advance();
        }
        if (plan.paired)
            handover.await_full();
        if (work.function == ACTIVATION_SILU)
            activate_totals<ACTIVATION_SILU>(gates, group.count);
        else if (work.function == ACTIVATION_GELU_TANH)
            activate_totals<ACTIVATION_GELU_TANH>(gates, group.count);
        else if (work.function == ACTIVATION_GELU_ERF)
            activate_totals<ACTIVATION_GELU_ERF>(gates, group.count);
        else if (work.function == ACTIVATION_CLAMPED_SILU)
            activate_totals<ACTIVATION_CLAMPED_SILU>(gates, group.count);
        else
            activate_totals<ACTIVATION_CLAMPED_SWIGLU>(gates, group.count);
        put_line(line_of(plan, column, warp), output, group,
                 (uint4 *)(shared + plan.exchange_at + warp / 4 * SLOT_BYTES));
        if (plan.paired)
            handover.leave();
    }

    DEVICE void take(item next) {
        int count = next.group.count;
        band_place at = band_of(work, plan, next.column, warp);
        const packed_matrix &matrix = work.parts[at.part];
        UNROLL
        for (int i = 0; i < SUMS; i++)
            totals[i] = 0;
        if (padded_rows(count) == WGMMA_ROWS)
            multiply<WGMMA_ROWS>(matrix);
        else if (padded_rows(count) == 64)
            multiply<64>(matrix);
        else
            multiply<32>(matrix);
        if (plan.splits && warp >= 4)
            return;
        /* The compiler would otherwise work out every row's place once, and keep those in registers. */
        thread = threadIdx.x % WARPGROUP;
        asm volatile("" : "+r"(thread));
        int output = at.band * TILE_OUTPUTS + thread % WARP / 4;
        make_values(at.part, output, next.group);
        if (work.end == END_ACTIVATE)
            put_hidden(next.column, output, next.group);
        else
            put_sums(matrix, output, next.group);
        __syncwarp(); /* or the compiler counts the warp as divided from here on */
    }
};

#endif

__global__ void __launch_bounds__(THREADS, 1)
    multiply_items(const __grid_constant__ product work, const __grid_constant__ wgmma_plan plan) {
#ifdef HAS_WARPGROUPS
    control &common = *(control *)(shared + plan.control_at);
    if (threadIdx.x < offsetof(control, items) / sizeof(barrier_pair)) {
        barrier_pair *pair = (barrier_pair *)&common + threadIdx.x;
        init_barrier(shared_address(&pair->full), pair == &common.exchange ? WARPGROUP : 1);
        int readers = pair < common.stages[0]                           ? WARPS >> plan.splits
                      : pair >= common.queue && pair < &common.exchange ? THREADS - WARP
                                                                        : WARPGROUP;
        init_barrier(shared_address(&pair->empty), readers);
        publish_shared();
    }
    for (int i = 0; i < work.part_count; i++)
        if (!i || work.parts[i].codebook != work.parts[i - 1].codebook)
            fetch_codebook(work.parts[i], shared + plan.codebooks_at);
    await_copies<0>();
    __syncthreads();
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    ring stages = {shared_address(common.stages[warp < WARPS ? warp / 4 : warp % 2]), plan.stages};
    item_reader items = {common};
    item next;
    if (warp < WARPS) {
        raise_registers<232>();
        consumer self = {
            work, plan, slots_of(plan, common, warp / 4), stages, {shared_address(&common.exchange), 1},
            warp};
        await_earlier_kernels();
        while (items.next(next))
            self.take(next);
    } else {
        /* A dense matrix's tiles are on their way before the inputs exist. */
        lower_registers<40>();
        if (warp == WARPS + 3)
            post_items(work, plan, common);
        else if (warp == WARPS + 2)
            fetch_inputs(work, plan, common);
        else
            while (items.next(next))
                fetch_tiles(work, plan, stages, next, warp % 2 * 4);
        await_earlier_kernels();
    }
#endif
}

int columns_of(const product &work, bool splits) {
    if (work.end == END_ACTIVATE)
        return work.out_stride / STAGED_LINE / (is_paired(work) ? 1 : 2);
    return blocks_for(work, WARPS >> splits);
}

/* Smaller items give more processors work, but do less for each weight that they unpack or input that they
 * fetch. The times are an H100's, in hundredths of a microsecond. */
void choose_dense_items(const gpu *on, const product &work, wgmma_plan *plan) {
    constexpr struct {
        int rows;
        bool splits;
        int chunk_time;
    } SIZES[] = {{WGMMA_ROWS, false, 140}, {64, false, 97}, {32, false, 85}, {64, true, 56}, {32, true, 47}};
    constexpr int ITEM_TIME = 120;
    int64_t best = INT64_MAX;
    for (auto size : SIZES) {
        int waves = CEIL_DIV(CEIL_DIV(work.rows, size.rows) * columns_of(work, size.splits), on->processors);
        int64_t time = (int64_t)waves * (plan->chunks * size.chunk_time + ITEM_TIME);
        if (time < best && !(size.splits && work.end == END_ACTIVATE))
            best = time, plan->group_rows = size.rows, plan->splits = size.splits;
    }
}

/* Small groups wait for weights, and large ones for inputs. */
void divide_shared(const gpu *on, wgmma_plan *plan, int exchange_bytes, int codebook_bytes) {
    int room = on->block_shared - exchange_bytes - codebook_bytes - (int)sizeof(control);
    int stage_bytes = WARPS * plan->tile_bytes,
        wanted_slots = plan->group_rows == WGMMA_ROWS || plan->splits ? 8 : 5;
    int least_stages = room - 2 * stage_bytes >= CHUNK_LINES * SLOT_BYTES ? 2 : 1;
    plan->stages = std::clamp((room - wanted_slots * SLOT_BYTES) / stage_bytes, least_stages, MAX_STAGES);
    plan->slots = std::min((room - plan->stages * stage_bytes) / SLOT_BYTES, MAX_SLOTS);
    plan->exchange_at = plan->slots * SLOT_BYTES;
    plan->stages_at = plan->exchange_at + exchange_bytes;
    plan->codebooks_at = plan->stages_at + plan->stages * stage_bytes;
    plan->control_at = plan->codebooks_at + ROUND_UP(codebook_bytes, 16);
}

} // namespace

void launch_wgmma(const gpu *on, const product *work, const norm_job *before) {
    if (!work->input_is_staged)
        launch_stage(on, work, before);
    product placed = *work;
    bool activates = work->end == END_ACTIVATE, routed = work->routed.groups;
    wgmma_plan plan = {};
    plan.paired = is_paired(*work);
    plan.chunks = chunks_of(work->parts[0]);
    plan.tile_bytes = largest_tile_of(*work);
    plan.group_rows = WGMMA_ROWS;
    if (!routed)
        choose_dense_items(on, *work, &plan);
    plan.columns = columns_of(*work, plan.splits);
    plan.groups = routed ? routed_groups(&work->routed) : CEIL_DIV(work->rows, plan.group_rows);
    divide_shared(on, &plan,
                  activates     ? 2 * SLOT_BYTES
                  : plan.splits ? SLOT_BYTES
                                : 0,
                  place_codebooks(&placed));
    launch<multiply_items>(on, std::min(plan.groups * plan.columns, on->processors), THREADS,
                           ROUND_UP(plan.control_at + sizeof(control), 1024), placed, plan);
}
