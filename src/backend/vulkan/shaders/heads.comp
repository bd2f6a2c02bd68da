/* Norms and rotates a row's heads. A workgroup makes one query, or caches one key and its value. */
#version 460
#include "common.glsl"
#include "cache.glsl"
#include "rotation.glsl"
#include "workgroup.glsl"

layout(local_size_x = HEAD_THREADS) in;
JOB(heads_job);

shared bool overflows;

int thread, row_index;

/* The places of a pair of values, which RoPE rotates if it is among the first `pairs`. */
ivec2 pair_at(int pair, int pairs) {
    return job.rope_pairs < 0 && pair < pairs ? ivec2(pair, pair + pairs) : ivec2(2 * pair, 2 * pair + 1);
}

void store_pair(int first, int pair, int pairs, vec2 x) {
    floats rope = floats(item_at(job.rope, row_index, 8 * pairs));
    vec2 turn = pair < pairs ? vec2(rope.at[pair], rope.at[pairs + pair]) : vec2(1, 0);
    ivec2 at = first + pair_at(pair, pairs);
    heads[at.x] = x.x * turn.x - x.y * turn.y;
    heads[at.y] = x.x * turn.y + x.y * turn.x;
}

/* A latent, or an absorbed query, and then the values that RoPE rotates. The key follows the last query. */
void load_latent(int head) {
    bool is_key = head == job.heads;
    int rotated = job.cache.head_size - RANK,
        end = head * job.query_stride + (is_key ? job.cache.head_size : job.query_stride);
    floats row = floats(item_at(job.qkv, row_index, 4 * job.qkv_stride));
    floats from = floats(is_key ? item_at(address(row), head, 4 * job.query_stride)
                                : item_at(job.norms[0], row_index * job.heads + head, 4 * RANK));
    float factor = 1;
    if (is_key) {
        float squares = 0;
        for (int i = thread; i < RANK; i += HEAD_THREADS)
            squares = fma(from.at[i], from.at[i], squares);
        factor = inversesqrt(workgroup_sum(squares) / RANK + job.epsilons[1]);
    }
    for (int i = thread; i < RANK; i += HEAD_THREADS)
        heads[i] = is_key ? from.at[i] * factor * floats(job.norms[1]).at[i] : from.at[i];
    for (int pair = thread, pairs = abs(job.rope_pairs); pair < (SIZE - RANK) / 2; pair += HEAD_THREADS) {
        ivec2 at = end - rotated + pair_at(pair, pairs);
        store_pair(RANK, pair, pairs, at.y < end ? vec2(row.at[at.x], row.at[at.y]) : vec2(0));
    }
}

/* `kind` is 0 for queries, 1 for keys and 2 for values. */
void load_head(int kind, int head, int first) {
    int size = job.cache.head_size, stride = kind == 0 ? job.query_stride : size;
    int column = kind == 0 ? 0 : job.heads * job.query_stride + (kind - 1) * job.cache.kv_heads * size;
    floats from = floats(item_at(job.qkv, row_index, 4 * job.qkv_stride) + 4 * uint(column));
    address weight = kind == 0 ? job.norms[0] : kind == 1 ? job.norms[1] : job.norms[2];
    bool spans = job.norms_span_heads != 0 && kind < 2;
    float factor = 1;
    if (weight != 0) {
        int count = spans ? (kind == 0 ? job.heads : job.cache.kv_heads) * size : size;
        float squares = 0;
        for (int i = thread; i < count; i += HEAD_THREADS) {
            float x = from.at[(spans ? i / size : head) * stride + i % size];
            squares = fma(x, x, squares);
        }
        float epsilon = kind == 0 ? job.epsilons[0] : kind == 1 ? job.epsilons[1] : job.epsilons[2];
        factor = inversesqrt(workgroup_sum(squares) / count + epsilon);
    }
    for (int pair = thread, pairs = kind < 2 ? abs(job.rope_pairs) : 0; pair < SIZE / 2;
         pair += HEAD_THREADS) {
        ivec2 at = pair_at(pair, pairs);
        vec2 x = vec2(0);
        if (at.y < size) {
            x = vec2(from.at[head * stride + at.x], from.at[head * stride + at.y]) * factor;
            ivec2 place = at + (spans ? head * size : 0);
            if (weight != 0)
                x *= vec2(floats(weight).at[place.x], floats(weight).at[place.y]);
        }
        store_pair(first, pair, pairs, x);
    }
}

vec4 quad_at(int i) {
    return vec4(heads[i], heads[i + 1], heads[i + 2], heads[i + 3]);
}

float scale_of_block(int first) {
    float extreme = 0;
    for (int i = first; i < first + 32; i++)
        extreme = abs(heads[i]) > abs(extreme) ? heads[i] : extreme;
    return BITS == 8 ? abs(extreme) / 127 : extreme / -8;
}

uint four_codes(vec4 x, float scale) {
    float middle = 1 << BITS - 1;
    uvec4 codes = uvec4(clamp(roundEven(scale != 0 ? x / scale : vec4(0)) + middle, 0, 2 * middle - 1));
    return codes.x | codes.y << 8 | codes.z << 16 | codes.w << 24;
}

/* A tile multiplies later rows' values by zero. So where f16 cannot hold a key or a value, the value is
 * cached as zeros and the key as NaN, which the causal mask does hide. A latent is both, so attend.comp sees
 * to it. */
void cache_eight(address head, int vector, int first, int eight) {
    uint damage = vector < PAGE_TOKENS ? HALF_NANS : 0;
    vec4 low = quad_at(first + 8 * eight), high = quad_at(first + 8 * eight + 4);
    address codes = codes_of(head, vector);
    if (BITS == 16) {
        word_quads(codes).at[eight] = overflows ? uvec4(damage) : uvec4(to_halves(low), to_halves(high));
        return;
    }
    int blocks = first + eight / 8 * 64;
    uint scales =
        overflows ? damage : round_halves(vec2(scale_of_block(blocks), scale_of_block(blocks + 32)));
    float scale = unpackHalf2x16(scales)[eight / 4 % 2];
    if (eight % 8 == 0)
        scales_of(head, vector).at[eight / 8] = scales;
    if (BITS == 8)
        word_pairs(codes).at[eight] = uvec2(four_codes(low, scale), four_codes(high, scale));
    else
        words(codes).at[eight] = four_codes(low, scale) | four_codes(high, scale) << 4;
}

void main() {
    thread = int(gl_LocalInvocationID.x);
    row_index = int(gl_WorkGroupID.y);
    device_row row = row_array(job.cache.rows).at[row_index];
    bool is_query = gl_WorkGroupID.x < job.heads;
    int head = int(gl_WorkGroupID.x) - (is_query ? 0 : job.heads), count = is_query || RANK > 0 ? 1 : 2;
    address cached = is_query ? 0 : head_in_page(job.cache, row, row.position / PAGE_TOKENS, head);
    if (thread == 0)
        overflows = false;
    if (RANK > 0)
        load_latent(int(gl_WorkGroupID.x));
    [[dont_unroll]] for (int i = 0; RANK == 0 && i < count; i++)
        load_head(is_query ? 0 : 1 + i, head, i * SIZE);
    barrier();
    for (int i = 0; BITS == 4 && i < count; i++)
        rotate(i * SIZE);
    if (is_query) {
        float factor = job.growth != 0 ? 1 + job.growth * log(float(1 + row.position / job.growth_step)) : 1;
        word_pairs to = word_pairs(item_at(job.queries, row_index * job.heads + head, 2 * SIZE));
        for (int i = thread; i < SIZE / 4; i += HEAD_THREADS)
            to.at[i] = to_halves(quad_at(4 * i) * factor);
        return;
    }
    for (int i = thread; i < count * SIZE; i += HEAD_THREADS)
        if (!fits_half(heads[i]))
            overflows = true;
    barrier();
    for (int i = thread; i < count * EIGHTS; i += HEAD_THREADS)
        cache_eight(cached, i / EIGHTS * VALUES + row.position % PAGE_TOKENS, i / EIGHTS * SIZE, i % EIGHTS);
}
