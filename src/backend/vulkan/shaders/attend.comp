/* Attention for a few queries that share a KV head: heads of one row, or rows of a tile. Page p belongs to
 * split p % splits, so a query's bits depend only on their number. */
#version 460
#include "common.glsl"
#include "cache.glsl"
#include "scores.glsl"

layout(local_size_x = ATTEND_THREADS) in;
layout(constant_id = 2) const int QUERIES = 4; /* a multiple of 4 */
layout(constant_id = 3) const bool IS_TILED = false;

const int QUADS = QUERIES / 4, VALUE_EIGHTS = VALUE_SIZE / 8;
const int KEY_LOADS = IS_TILED ? 1 : SIZE / 64 * 64 < SIZE ? 1 : 4; /* that a thread has in flight */
const int PARTS = ATTEND_THREADS / QUERIES;          /* threads that share a query's softmax */
const int SLICES = ATTEND_THREADS / VALUE_EIGHTS / QUADS; /* threads that divide a page's values */

shared vec4 queries[QUERIES * SIZE / 4];
shared vec4 scratch[QUADS > 2 ? 2 * PAGE_TOKENS * QUADS : 2 * ATTEND_THREADS]; /* products, and then sums */
shared float weights[PAGE_TOKENS * QUERIES];
shared uint tops[QUERIES]; /* the orders of the largest scores so far */

int thread, first_row, first_head, count;

/* Its row and its head. A query past the last repeats it. */
ivec2 query_at(int index) {
    index = min(index, count - 1);
    return IS_TILED ? ivec2(first_row + index, first_head) : ivec2(first_row, first_head + index);
}

/* Two threads share a key. */
void multiply_keys(address head) {
    int key = thread / 2, side = thread % 2;
    vec4 sums[QUADS];
    [[unroll]] for (int q = 0; q < QUADS; q++)
        sums[q] = vec4(0);
    [[dont_unroll]] for (int first = side; first < EIGHTS; first += 2 * KEY_LOADS) {
        [[unroll]] for (int i = 0; i < 2 * KEY_LOADS; i += 2) {
            uvec4 bits = cached_eight(head, KEYS + key, first + i);
            [[unroll]] for (int q = 0; q < QUERIES; q++) {
                int at = q * (SIZE / 4) + 2 * (first + i);
                sums[q / 4][q % 4] =
                    add_products(add_products(sums[q / 4][q % 4], from_halves(bits.xy), queries[at]),
                                 from_halves(bits.zw), queries[at + 1]);
            }
        }
    }
    [[unroll]] for (int q = 0; q < QUADS; q++)
        scratch[(side * PAGE_TOKENS + key) * QUADS + q] = sums[q];
}

float_quads partial_of(int index) {
    ivec2 query = query_at(index);
    int row = IS_TILED ? query.x : int(gl_WorkGroupID.x);
    return partial_at(job.partials,
                      (row * job.heads + query.y) * int(gl_NumWorkGroups.z) + int(gl_WorkGroupID.z));
}

void find_queries(int group) {
    int index = int(gl_WorkGroupID.x), block = int(gl_WorkGroupID.y);
    if (IS_TILED) {
        ivec2 tile = tile_at(index / (TILE_ROWS / QUERIES));
        int skipped = index % (TILE_ROWS / QUERIES) * QUERIES;
        first_row = tile.x + skipped;
        first_head = job.first_head + block;
        count = min(tile.y - skipped, QUERIES);
    } else {
        int blocks = ceil_div(group, QUERIES), skipped = block % blocks * QUERIES;
        first_row = int_or(index, job.list, index, job.queries);
        first_head = block / blocks * group + skipped;
        count = min(group - skipped, QUERIES);
    }
}

void main() {
    thread = int(gl_LocalInvocationID.x);
    int group = job.heads / job.cache.kv_heads;
    find_queries(group);
    if (count <= 0)
        return;
    device_row row = row_array(job.cache.rows).at[first_row];
    for (int i = thread; i < QUERIES * SIZE / 4; i += ATTEND_THREADS) {
        ivec2 query = query_at(i / (SIZE / 4));
        queries[i] = from_halves(
            word_pairs(item_at(job.queries, query.x * job.heads + query.y, 2 * SIZE)).at[i % (SIZE / 4)]);
    }
    if (thread < QUERIES)
        tops[thread] = order_of(LOWEST);
    barrier();

    /* A thread has one query in the softmax, and four queries and eight values in the sums. */
    int mine = thread % QUERIES, position = row.position + query_at(mine).x - first_row;
    int eight = thread % VALUE_EIGHTS, quad = thread / VALUE_EIGHTS % QUADS,
        slice = thread / VALUE_EIGHTS / QUADS;
    ivec2 seen = seen_by(row, position);
    ivec2 range =
        ivec2(seen_by(row, row.position).x, seen_by(row, row.position + query_at(count).x - first_row).y);
    float top = LOWEST, total = 0;
    vec4 quad_tops = vec4(LOWEST), sums[4][2];
    [[unroll]] for (int q = 0; q < 4; q++)
        sums[q][0] = sums[q][1] = vec4(0);

    int splits = int(gl_NumWorkGroups.z), page = range.x / PAGE_TOKENS;
    page += (int(gl_WorkGroupID.z) + splits - page % splits) % splits;
    [[dont_unroll]] for (; page * PAGE_TOKENS < range.y; page += splits) {
        address head = head_in_page(job.cache, row, page, first_head / group);
        int start = page * PAGE_TOKENS;
        multiply_keys(head);
        barrier();
        float best = LOWEST;
        for (int key = thread / QUERIES; key < PAGE_TOKENS; key += PARTS) {
            int at = key * QUADS + mine / 4;
            float product = scratch[at][mine % 4] + scratch[at + PAGE_TOKENS * QUADS][mine % 4];
            float score = is_within(start + key, seen)
                              ? score_of(product, query_at(mine).y, start + key - position)
                              : LOWEST;
            weights[key * QUERIES + mine] = score;
            best = max(best, score);
        }
        atomicMax(tops[mine], order_of(best));
        barrier();
        total *= exp(top - value_of(tops[mine]));
        top = value_of(tops[mine]);
        for (int key = thread / QUERIES; key < PAGE_TOKENS; key += PARTS) {
            float weight = is_within(start + key, seen) ? exp(weights[key * QUERIES + mine] - top) : 0;
            weights[key * QUERIES + mine] = weight;
            total += weight;
        }
        [[unroll]] for (int q = 0; q < 4; q++) {
            float now = value_of(tops[4 * quad + q]), factor = exp(quad_tops[q] - now);
            quad_tops[q] = now;
            sums[q][0] *= factor;
            sums[q][1] *= factor;
        }
        barrier();
        [[dont_unroll]] for (int first = slice; first < PAGE_TOKENS; first += 4 * SLICES) {
            [[unroll]] for (int i = 0; i < 4; i++) {
                int key = first + i * SLICES;
                uvec4 bits = seen_eight(head, VALUES, start + key, eight, range);
                if (RANK > 0 && IS_TILED && is_nan(unpackHalf2x16(bits.x).x))
                    bits = uvec4(0); /* see cache_eight() */
                [[unroll]] for (int q = 0; q < 4; q++) {
                    vec4 weight = vec4(weights[key * QUERIES + 4 * quad + q]);
                    sums[q][0] = fma(weight, from_halves(bits.xy), sums[q][0]);
                    sums[q][1] = fma(weight, from_halves(bits.zw), sums[q][1]);
                }
            }
        }
    }

    barrier();
    weights[thread] = total;
    [[unroll]] for (int q = 0; q < 4; q++) {
        scratch[2 * thread] = sums[q][0];
        scratch[2 * thread + 1] = sums[q][1];
        barrier();
        for (int i = thread; i < 2 * VALUE_EIGHTS * QUADS; i += ATTEND_THREADS) {
            vec4 sum = vec4(0);
            for (int from = i; from < 2 * ATTEND_THREADS; from += 2 * VALUE_EIGHTS * QUADS)
                sum += scratch[from];
            int index = i / (2 * VALUE_EIGHTS) * 4 + q;
            if (index < count)
                partial_of(index).at[i % (2 * VALUE_EIGHTS)] = sum;
        }
        barrier();
    }
    if (thread >= count)
        return;
    for (int part = 1; part < PARTS; part++)
        total += weights[part * QUERIES + thread];
    partial_of(thread).at[VALUE_SIZE / 4] = vec4(top, total, 0, 0);
}
