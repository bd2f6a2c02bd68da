/* Experts for a few rows, in two kernels. Each block repeats the choice of its row's experts. */
#include "backend/cuda/kernels/mixture.h"

#include "backend/cuda/kernels/choice.cuh"
#include "backend/cuda/kernels/tile_stream.cuh"

namespace {

constexpr int MAX_SLOTS = 16; /* the most experts for one row, with the shared one */
/* The first kernel's copies start only after the choice. With more in flight, the first tiles arrive later.
 */
constexpr int ENTERING_STAGES = 2;

/* A row's experts take its first "slots", by rank, and the shared one follows. */
HOST_AND_DEVICE int slots_of(const mixture &work) {
    return work.routed.used + work.has_shared;
}

struct slot_choice {
    int expert;
    int held; /* where its tiles are among the matrices'; negative if the GPU does not hold it */
};

/* The block's first warp fills `chosen` up to slot `last`. */
DEVICE void choose_slots(const mixture &work, int row, int last, slot_choice *chosen) {
    int ranks = min(last + 1, work.routed.used), expert = choose_experts(work.routed, row, ranks);
    if (threadIdx.x < MAX_SLOTS)
        chosen[threadIdx.x] = {expert, work.slots && threadIdx.x < ranks ? work.slots[expert] : expert};
}

/* The same warp asks for the tables that a choice reads. They are read once a step, so no cache has them. */
DEVICE void prefetch_tables(const mixture &work) {
    int first = threadIdx.x * (EXPERTS_MAX / WARP);
    if (work.routed.selection_bias && first < work.routed.experts)
        prefetch(work.routed.selection_bias + first);
    if (work.slots && first < work.routed.experts)
        prefetch(work.slots + first);
}

/* A unit is a band of one expert's gate, and the same of its up. */
__global__ void __launch_bounds__(STREAM_WARPS *WARP, 2)
    enter_experts(const __grid_constant__ mixture work, const __grid_constant__ stream_plan plan) {
    __shared__ slot_choice chosen[MAX_SLOTS];
    int row = blockIdx.y, first = plan.first_unit(), bands = 2 * plan.own_units();
    auto band_of = [&](int index) {
        unsigned unit = first + index / 2, each = bands_of(work.kinds[0].gate);
        int slot = min(unit / each, (unsigned)work.routed.used);
        const auto &kind = work.kinds[slot == work.routed.used];
        return block_band{index % 2 ? kind.up : kind.gate, (int)(unit - slot * each), slot};
    };
    tile_stream<false> stream(plan, bands, band_of);
    bool finishes = stream.warp * 2 < bands; /* a warp finishes a unit */
    block_band place = band_of(finishes ? threadIdx.x / TILE_OUTPUTS : 0);
    half_bits *hidden = work.hidden + (size_t)(row * slots_of(work) + place.slot) * work.hidden_stride;
    int last_slot = 0;
    if (stream.warp == 0) {
        last_slot = band_of(max(bands - 1, 0)).slot;
        prefetch_tables(work);
        preload_argument(work);
    }
    for (int kind = 0; plan.codebook_bytes && kind <= work.has_shared; kind++)
        fetch_codebooks(work.kinds[kind].gate, work.kinds[kind].up, block_memory + plan.codebooks_at);
    await_earlier_kernels_alone();
    stream.fetch_inputs(work.operand + (size_t)row * operand_stride(work.kinds[0].gate.inputs));
    if (stream.warp == 0)
        choose_slots(work, row, last_slot, chosen);
    await_copies<0>();
    __syncthreads();
    /* Any sooner, and the next kernel's copies would hold up these, which are needed first. */
    start_next_kernel();
    stream.start(chosen[stream.slot].held, false);
    band_output mine;
    if (finishes)
        mine.prepare(stream, place, chosen[place.slot].held < 0, chosen[place.slot].expert, 1);
    if (finishes && place.band == 0)
        clear_padding(hidden, place.matrix.outputs, stream.lane, WARP);
    stream.multiply();
    __syncthreads();
    if (!finishes)
        return;
    float value = mine.value(stream), up = __shfl_down_sync(ALL_LANES, value, TILE_OUTPUTS);
    if (mine.output >= 0 && stream.lane < TILE_OUTPUTS)
        put_hidden(hidden, mine.output, work.function, value, up);
}

/* One warp gives each slot its routing weight. */
DEVICE void weigh_slots(const mixture &work, int row, const slot_choice *chosen, float *weights) {
    const routing &routed = work.routed;
    int lane = threadIdx.x % WARP;
    float weight = weigh_experts(routed, row, lane < routed.used ? chosen[lane].expert : 0);
    if (lane == routed.used)
        weight = work.gates_shared ? sigmoid(__ldcg(scores_of(routed, row) + routed.experts)) : 1;
    if (lane < MAX_SLOTS)
        weights[lane] = weight;
}

/* A unit is one band of down, for all of a row's experts. The scores are there before it starts. */
__global__ void __launch_bounds__(STREAM_WARPS *WARP, 2)
    leave_experts(const __grid_constant__ mixture work, const __grid_constant__ stream_plan plan,
                  small_divisor slots) {
    __shared__ slot_choice chosen[MAX_SLOTS];
    __shared__ float routing_weights[MAX_SLOTS];
    /* This kernel is too short for the next to fetch its weights after the wait. */
    start_next_kernel();
    int row = blockIdx.y, first = plan.first_unit(), units = plan.own_units();
    int index = threadIdx.x / TILE_OUTPUTS, bands = units * slots.value, width = work.kinds[0].down.outputs;
    auto band_of = [&](int i) {
        int slot = slots.remainder(i);
        return block_band{work.kinds[slot == work.routed.used].down, first + slots.quotient(i), slot,
                          slot * work.hidden_stride};
    };
    if (threadIdx.x < WARP)
        choose_slots(work, row, work.routed.used, chosen);
    tile_stream<false> stream(plan, bands, band_of);
    if (plan.codebook_bytes)
        fetch_codebooks(work.kinds[0].down, work.kinds[work.has_shared].down,
                        block_memory + plan.codebooks_at);
    __syncthreads();
    stream.start(chosen[stream.slot].held, false);
    if (stream.warp == plan.warps - 1)
        weigh_slots(work, row, chosen, routing_weights);
    band_output mine;
    if (index < bands) {
        block_band place = band_of(index);
        mine.prepare(stream, place, chosen[place.slot].held < 0, chosen[place.slot].expert, HIDDEN_SCALE);
    }
    int output = first * TILE_OUTPUTS + threadIdx.x;
    float *out = index < units && output < width ? work.out + (size_t)row * width + output : nullptr;
    if (stream.warp == 0)
        preload_argument(work);
    await_earlier_kernels_alone();
    stream.fetch_inputs(work.hidden + (size_t)row * slots.value * work.hidden_stride);
    float sum = out && work.adds ? *out : 0;
    await_copies<0>();
    __syncthreads();
    stream.multiply();
    __syncthreads();
    /* Each result takes the place of its first strand's sum. */
    float *results = shared_at<float>(stream.memory + plan.sums_at) + threadIdx.x % TILE_OUTPUTS;
    if (index < bands)
        results[index * BAND_SUMS] = mine.value(stream);
    __syncthreads();
    if (!out)
        return;
#pragma unroll 4
    for (int slot = 0; slot < slots.value; slot++)
        sum = fmaf(routing_weights[slot], results[(index * slots.value + slot) * BAND_SUMS], sum);
    *out = sum;
}

/* Each plan also places the codebooks. The first claims over half of a processor's shared memory, and the
 * second the rest, so that a processor runs one block of each. */
stream_plan plan_entering(const gpu *on, mixture &work) {
    auto &routed = work.kinds[0], &other = work.kinds[work.has_shared];
    packed_matrix *matrices[] = {&routed.gate, &routed.up, &other.gate, &other.up};
    int units = work.routed.used * bands_of(routed.gate) + work.has_shared * bands_of(other.gate);
    int tile_bytes =
        std::max({routed.gate.tile_bytes, routed.up.tile_bytes, other.gate.tile_bytes, other.up.tile_bytes});
    return {on,
            {units, 2, chunks_of(routed.gate), tile_bytes, place_codebooks(matrices, 4), 1,
             operand_stride(routed.gate.inputs), work.routed.rows, ENTERING_STAGES, 99 - SHARED_PERCENT,
             true}};
}

stream_plan plan_leaving(const gpu *on, mixture &work) {
    packed_matrix *downs[] = {&work.kinds[0].down, &work.kinds[work.has_shared].down};
    return {on,
            {bands_of(*downs[0]), slots_of(work), work.hidden_stride / TILE_INPUTS,
             std::max(downs[0]->tile_bytes, downs[1]->tile_bytes), place_codebooks(downs, 2), 1,
             slots_of(work) * work.hidden_stride, work.routed.rows, STREAM_STAGES, SHARED_PERCENT, true}};
}

} // namespace

bool suits_mixture(const gpu *on, const mixture *work) {
    const routing &routed = work->routed;
    mixture placed = *work;
    return routed.rows <= OCTET && (routed.rows == 1 || 2 * routed.rows * routed.used <= routed.experts) &&
           slots_of(*work) <= MAX_SLOTS && plan_entering(on, placed).fits() &&
           plan_leaving(on, placed).fits();
}

void launch_mixture(const gpu *on, const mixture *work) {
    mixture placed = *work;
    stream_plan entering = plan_entering(on, placed), leaving = plan_leaving(on, placed);
    launch<enter_experts>(on, dim3(entering.blocks, work->routed.rows), entering.warps * WARP,
                          entering.shared_bytes, placed, entering);
    launch<leave_experts>(on, dim3(leaving.blocks, work->routed.rows), leaving.warps * WARP,
                          leaving.shared_bytes, placed, leaving, small_divisor(slots_of(*work)));
}
