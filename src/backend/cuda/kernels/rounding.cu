/* The search of quant/search.h, with a warp for each row. For even and IQ4 levels a lane runs whole trials.
 * With a codebook, a lane has one column, and the lanes share out all the points. */
#include "backend/cuda/kernels/arrays.h"
#include "backend/cuda/kernels/common.cuh"
#include "quant/grids.h"

namespace {

constexpr int ROWS = 4, THREADS = ROWS * WARP; /* of a block */
constexpr int PADDED = WARP + 4;

struct panel_job {
    rounding_job job;
    code_grid grid;
    float levels[8]; /* of its points */
    int block;       /* values */
    int first, end;
};

struct range {
    float low, high;
};

struct trial {
    float scale, min, loss;
};

DEVICE float from_lane(float value, int lane) {
    return __shfl_sync(ALL_LANES, value, lane);
}

DEVICE float rounded_to_f16(float value) {
    return __half2float(__float2half_rn(value));
}

DEVICE float inverse_or_zero(float value) {
    return value != 0 ? 1 / value : 0;
}

DEVICE float nearest_within(float value, int low, int high) {
    return rintf(fminf(fmaxf(value, (float)low), (float)high));
}

/* Over the lanes that have a column. */
DEVICE range range_of(float value, bool has_column) {
    return {-warp_reduce(has_column ? -value : -INFINITY, max_of()),
            warp_reduce(has_column ? value : -INFINITY, max_of())};
}

DEVICE float covering_step(const code_grid &grid, range r, bool negative) {
    return negative ? fminf(r.high / grid.lowest, r.low / grid.highest)
                    : fmaxf(r.low / grid.lowest, r.high / grid.highest);
}

DEVICE float reachable_low(const code_grid &grid, range r) {
    return grid.most_scale ? fminf(r.low, 0) : r.low;
}

DEVICE float estimate_step(const code_grid &grid, float value, bool has_column) {
    float fourths = warp_reduce(has_column ? value * value * (value * value) : 0, sum_of());
    return sqrtf(sqrtf(fourths / grid.group)) / grid.points.typical_level;
}

/* Floats that are not negative have the order of their bits. */
DEVICE void raise(float *most, float value) {
    atomicMax((int *)most, __float_as_int(fabsf(rounded_to_f16(value))));
}

__global__ void widen_units(panel_job p) {
    await_earlier_kernels();
    const code_grid &grid = p.grid;
    const matrix_view W = p.job.weights;
    const size_t groups = W.columns / grid.group, at = (size_t)blockIdx.x * ROWS + threadIdx.x / WARP;
    const size_t row = at / groups, first = at % groups * grid.group;
    const int lane = threadIdx.x % WARP;
    if (row >= W.rows)
        return;
    const bool has_column = lane < grid.group;
    const float value = has_column ? W.values[row * W.stride + first + lane] : 0;
    const range r = range_of(value, has_column);
    const float unit =
        grid.points.levels
            ? estimate_step(grid, value, has_column) * UNIT_HEADROOM / (2 * grid.most_scale + 1)
        : grid.has_offsets
            ? (r.high - reachable_low(grid, r)) / grid.highest / grid.most_scale
            : fminf(covering_step(grid, r, false), -covering_step(grid, r, true)) / grid.most_scale;
    scale_pair *units = p.job.units + (row * W.columns + p.job.columns[first]) / p.block;
    if (lane == 0) {
        raise(&units->scale, unit);
        raise(&units->min, reachable_low(grid, r) / grid.most_scale);
    }
}

/* One row's group. The arrays are in shared memory, and the lane's own column is in registers too. */
struct group_state {
    const float (
        *shares)[PADDED]; /* [i][j]: the fraction of column i's error that column j takes, for j < i */
    const float *weights, *targets;
    float weight, target;
    float unit, min_unit;
    int lane;
};

/* What a lane's column comes to. */
struct rounded_column {
    float value, loss;
    int code;
};

/* Feeds on the error of column i, whose lane has given it this value. */
DEVICE void feed(const group_state &g, int i, float value, float &target) {
    float error = from_lane(g.weight - value, i);
    target = g.lane < i ? fmaf(g.shares[i][g.lane], error, target) : target;
}

/* The values of the columns from `first` up to `end` that would give zero error. */
DEVICE float ideal_values(const group_state &g, float target, int first, int end) {
    for (int i = end - 1; i > first; i--)
        feed(g, i, target, target);
    return target;
}

DEVICE float storable(const code_grid &grid, float wanted, float unit) {
    return grid.most_scale ? nearest_within(wanted * inverse_or_zero(unit), grid.least_scale, grid.most_scale)
                           : rounded_to_f16(wanted);
}

DEVICE trial propose(const code_grid &grid, const group_state &g, range r, int index) {
    const trial_shape shape = shape_of_trial(&grid, index);
    if (!grid.has_offsets)
        return {storable(grid, covering_step(grid, r, index % 2) * shape.factor, g.unit), 0, 0};
    const float low = reachable_low(grid, r), reach = r.high - low;
    const float min = storable(grid, low + reach * shape.low, g.min_unit);
    return {storable(grid, (r.high - reach * shape.high - min * g.min_unit) / shape.steps, g.unit), min, 0};
}

template <bool Uneven> DEVICE float nearest_level(const code_grid &grid, float wanted, int &code) {
    if (!Uneven) {
        float level = nearest_within(wanted, grid.lowest, grid.highest);
        code = (int)level + grid.code_bias;
        return level;
    }
    constexpr int LEVELS[] = IQ4_LEVELS;
    float level = LEVELS[0];
    code = 0;
    UNROLL
    for (int k = 1; k < 16; k++) {
        bool is_above = wanted > 0.5f * (LEVELS[k - 1] + LEVELS[k]);
        level = is_above ? LEVELS[k] : level;
        code += is_above;
    }
    return level;
}

template <int Group, bool Uneven> DEVICE float loss_of(const code_grid &grid, const group_state &g, trial t) {
    const float step = t.scale * g.unit, inverse = inverse_or_zero(step), offset = t.min * g.min_unit;
    float targets[Group], loss = 0;
    UNROLL
    for (int j = 0; j < Group; j++)
        targets[j] = g.targets[j];
    UNROLL
    for (int i = Group - 1; i >= 0; i--) {
        int code;
        const float value =
            fmaf(step, nearest_level<Uneven>(grid, (targets[i] - offset) * inverse, code), offset);
        const float miss = targets[i] - value, error = g.weights[i] - value;
        loss = fmaf(g.shares[i][i] * miss, miss, loss);
        UNROLL
        for (int j = 0; j < i; j++)
            targets[j] = fmaf(g.shares[i][j], error, targets[j]);
    }
    return loss;
}

/* The first lane with the least of these. NaN counts as infinite. */
DEVICE int best_lane(float loss) {
    loss = fminf(loss, INFINITY);
    return __ffs(__ballot_sync(ALL_LANES, loss == -warp_reduce(-loss, max_of()))) - 1;
}

template <int Group, bool Uneven>
DEVICE rounded_column search_levels(const code_grid &grid, const group_state &g, trial &best) {
    const range r = range_of(ideal_values(g, g.target, 0, Group), g.lane < Group);
#pragma unroll 1
    for (int index = g.lane; index < ROUND_UP(TRIALS, WARP); index += WARP) {
        trial next = propose(grid, g, r, min(index, TRIALS - 1));
        next.loss = loss_of<Group, Uneven>(grid, g, next);
        if (index < WARP || next.loss < best.loss)
            best = next;
    }
    const int winner = best_lane(best.loss);
    best = {from_lane(best.scale, winner), from_lane(best.min, winner), 0};
    const float step = best.scale * g.unit, inverse = inverse_or_zero(step), offset = best.min * g.min_unit;
    float target = g.target;
    rounded_column own;
    /* A lane's target stops changing once its column has had its turn. */
    for (int i = Group - 1; i >= 0; i--) {
        own.value = fmaf(step, nearest_level<Uneven>(grid, (target - offset) * inverse, own.code), offset);
        feed(g, i, own.value, target);
    }
    own.loss = g.lane < Group ? g.shares[g.lane][g.lane] * (target - own.value) * (target - own.value) : 0;
    return own;
}

struct point_list {
    const uint16_t *points;
    int count;
    const float *levels; /* in shared memory */
};

DEVICE point_list points_of(tensor_type type, const float *levels) {
    switch (type) {
    case TYPE_IQ2_XXS:
        return {iq2_xxs_grid, COUNT_OF(iq2_xxs_grid), levels};
    case TYPE_IQ2_XS:
        return {iq2_xs_grid, COUNT_OF(iq2_xs_grid), levels};
    case TYPE_IQ2_S:
        return {iq2_s_grid, COUNT_OF(iq2_s_grid), levels};
    case TYPE_IQ3_XXS:
        return {iq3_xxs_grid, COUNT_OF(iq3_xxs_grid), levels};
    default:
        return {iq3_s_grid, COUNT_OF(iq3_s_grid), levels};
    }
}

template <int Cell> DEVICE float level_in(const point_list &book, unsigned point, int i) {
    return book.levels[Cell == 8 ? point >> 2 * i & 3 : point >> 4 * i & 7];
}

/* The index of the point with the least weighted error from the magnitudes that the lanes from `first` have.
 */
template <int Cell>
DEVICE int nearest_point(const point_list &book, float magnitude, float cost, float step, int first,
                         int lane) {
    float x[Cell], costs[Cell], least = INFINITY;
    int best = lane;
    UNROLL
    for (int i = 0; i < Cell; i++)
        x[i] = from_lane(magnitude, first + i), costs[i] = from_lane(cost, first + i);
    for (int index = lane; index < book.count; index += WARP) {
        const unsigned point = book.points[index];
        float loss = 0;
        UNROLL
        for (int i = 0; i < Cell; i++) {
            float miss = fmaf(step, level_in<Cell>(book, point, i), -x[i]);
            loss = fmaf(costs[i] * miss, miss, loss);
        }
        best = loss < least ? index : best;
        least = fminf(loss, least);
    }
    return __shfl_sync(ALL_LANES, best, best_lane(least));
}

/* Rounds the group an octet at a time, with one step. The codes are as pack.h describes. */
template <int Group, int Cell>
DEVICE rounded_column try_step(const code_grid &grid, const group_state &g, const point_list &book,
                               float cost, float step) {
    rounded_column own = {};
    float target = g.target;
#pragma unroll 1
    for (int first = Group - OCTET; first >= 0; first -= OCTET) {
        const int place = g.lane - first;
        const bool is_mine = place >= 0 && place < OCTET;
        const float ideal = ideal_values(g, target, first, first + OCTET);
        unsigned signs = __ballot_sync(ALL_LANES, is_mine && ideal < 0) >> first;
        const int cheapest = best_lane(is_mine ? cost * fabsf(ideal) : INFINITY) - first;
        if (grid.points.even_signs && __popc(signs) % 2)
            signs ^= 1 << (cheapest & (OCTET - 1));
        const float sign = is_mine && signs >> place & 1 ? -1 : 1;
        own.code = place == OCTET_SIGNS ? signs : own.code;
        UNROLL
        for (int cell = 0; cell < OCTET / Cell; cell++) {
            const int index =
                nearest_point<Cell>(book, sign * ideal, cost, step, first + cell * Cell, g.lane);
            if (is_mine && place / Cell == cell)
                own.value = sign * step * level_in<Cell>(book, book.points[index], place % Cell);
            if (is_mine && (place - OCTET_INDEXES) / 2 == cell)
                own.code = index >> place % 2 * 8 & 255;
        }
        for (int i = first + OCTET - 1; i >= first; i--)
            feed(g, i, own.value, target);
    }
    own.loss = g.lane < Group ? g.shares[g.lane][g.lane] * (target - own.value) * (target - own.value) : 0;
    return own;
}

template <int Group, int Cell>
DEVICE rounded_column search_points(const code_grid &grid, const group_state &g, const point_list &book,
                                    trial &best) {
    /* Of a unit of squared error in the lane's column, if the rest of its octet has none. */
    const int i = min(g.lane, Group - 1);
    float cost = g.shares[i][i];
    for (int j = i - i % OCTET; j < i; j++)
        cost += g.shares[j][j] * g.shares[i][j] * g.shares[i][j];
    const float step = estimate_step(grid, ideal_values(g, g.target, 0, Group), g.lane < Group);
    const float middle = nearest_within(0.5f * (step * inverse_or_zero(g.unit) - 1), SCALE_REACH,
                                        grid.most_scale - SCALE_REACH);
    rounded_column kept;
#pragma unroll 1
    for (int offset = -SCALE_REACH; offset <= SCALE_REACH; offset++) {
        const rounded_column own =
            try_step<Group, Cell>(grid, g, book, cost, g.unit * (2 * (middle + offset) + 1));
        const float loss = warp_reduce(own.loss, sum_of());
        if (offset == -SCALE_REACH || loss < best.loss)
            best = {middle + offset, 0, loss}, kept = own;
    }
    return kept;
}

/* `Cell` is 0 without a codebook. A warp past the last row repeats that, and stores nothing. */
template <int Group, bool Uneven, int Cell>
__global__ void __launch_bounds__(THREADS) round_panel(panel_job p) {
    __shared__ __align__(16) float shares[WARP][PADDED], weights[ROWS][SUPER_BLOCK],
        targets[ROWS][SUPER_BLOCK];
    __shared__ float levels[8];
    await_earlier_kernels();
    const rounding_job &job = p.job;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, width = p.end - p.first;
    const size_t n = job.weights.columns, wanted = (size_t)blockIdx.x * ROWS + warp,
                 row = MIN(wanted, job.weights.rows - 1);
    float *W = job.weights.values + row * job.weights.stride + p.first, loss = 0;
    const float *U = job.feedback + p.first * (n + 1);
    if (threadIdx.x < 8)
        levels[threadIdx.x] = p.levels[threadIdx.x];
    for (int j = lane; j < width; j += WARP) {
        weights[warp][j] = W[j];
        targets[warp][j] = W[j] + ((size_t)p.end < n ? job.scratch[row * SUPER_BLOCK + j] : 0);
    }
    for (int first = width - Group; first >= 0; first -= Group) {
        __syncthreads();
        for (int j = warp; j < Group; j += ROWS)
            if (lane >= j && lane < Group)
                shares[lane][j] = U[(first + j) * n + first + lane];
        __syncthreads();
        const int column = first + min(lane, Group - 1);
        const scale_pair units = p.grid.most_scale
                                     ? job.units[(row * n + job.columns[p.first + first]) / p.block]
                                     : scale_pair{1, -1};
        const group_state g = {shares,
                               weights[warp] + first,
                               targets[warp] + first,
                               weights[warp][column],
                               targets[warp][column],
                               units.scale,
                               -units.min,
                               lane};
        trial best = {};
        rounded_column own;
        if constexpr (Cell != 0)
            own = search_points<Group, Cell>(p.grid, g, points_of(job.type, levels), best);
        else
            own = search_levels<Group, Uneven>(p.grid, g, best);
        loss += own.loss;
        __syncwarp();
        if (lane < Group)
            weights[warp][column] = g.weight - own.value;
        if (lane < Group && wanted == row) {
            W[column] = g.weight - own.value;
            job.codes[row * n + p.first + column] = (uint8_t)own.code;
        }
        if (lane == 0 && wanted == row)
            job.groups[(row * n + p.first + first) / Group] = {best.scale, best.min};
        __syncthreads();
        /* Each thread feeds all the block's rows, so that the factor is read once. */
        for (int j = threadIdx.x; j < first; j += THREADS) {
            float sums[ROWS] = {};
            UNROLL
            for (int i = 0; i < Group; i += 4) {
                const float4 four = *(const float4 *)(U + j * n + first + i);
                UNROLL
                for (int r = 0; r < ROWS; r++) {
                    const float *errors = weights[r] + first + i;
                    sums[r] = fmaf(
                        four.x, errors[0],
                        fmaf(four.y, errors[1], fmaf(four.z, errors[2], fmaf(four.w, errors[3], sums[r]))));
                }
            }
            UNROLL
            for (int r = 0; r < ROWS; r++)
                targets[r][j] += sums[r];
        }
    }
    loss = warp_reduce(loss, sum_of());
    if (lane == 0 && wanted == row)
        job.losses[row] += loss;
}

panel_job describe(const rounding_job *job, size_t first, size_t end) {
    panel_job p = {*job,    *quant_grid(job->type), {}, type_layout_of(job->type)->block_values, (int)first,
                   (int)end};
    if (p.grid.points.levels)
        memcpy(p.levels, p.grid.points.levels, sizeof p.levels);
    return p;
}

} // namespace

void launch_begin_rounding(const gpu *on, const rounding_job *job) {
    const panel_job p = describe(job, 0, 0);
    const size_t values = job->weights.rows * job->weights.columns;
    cudaMemsetAsync(job->losses, 0, job->weights.rows * sizeof(float), on->stream);
    cudaMemsetAsync(job->units, 0, values / p.block * sizeof(scale_pair), on->stream);
    if (p.grid.most_scale)
        launch<widen_units>(on, (unsigned)CEIL_DIV(values / p.grid.group, ROWS), THREADS, 0, p);
}

void launch_round_panel(const gpu *on, const rounding_job *job, size_t first, size_t end) {
    const panel_job p = describe(job, first, end);
    const bool has_points = p.grid.points.levels, is_short = p.grid.group == 16;
    const auto start = job->type == TYPE_IQ3_XXS || job->type == TYPE_IQ3_S
                           ? launch<round_panel<32, false, 4>, panel_job>
                       : has_points && is_short ? launch<round_panel<16, false, 8>, panel_job>
                       : has_points             ? launch<round_panel<32, false, 8>, panel_job>
                       : p.grid.uneven          ? launch<round_panel<32, true, 0>, panel_job>
                       : is_short               ? launch<round_panel<16, false, 0>, panel_job>
                                                : launch<round_panel<32, false, 0>, panel_job>;
    start(on, (unsigned)CEIL_DIV(job->weights.rows, ROWS), THREADS, 0, p);
}
