/* A KV head in a page: key codes, value codes, and if those are quantized, key scales and value scales. The
 * position comes first in each. Latent attention has only keys, whose first RANK values are the value. */
layout(constant_id = 0) const int SIZE = 64; /* of a padded head */
layout(constant_id = 1) const int BITS = 16;
layout(constant_id = 4) const int RANK = 0;

const int EIGHTS = SIZE / 8, CODE_BYTES = EIGHTS * BITS, SCALE_BYTES = BITS < 16 ? SIZE / 16 : 0;
/* Added to a position in a page, these give a vector's number. */
const int KEYS = 0, VALUES = RANK > 0 ? 0 : PAGE_TOKENS;
const int VECTORS = VALUES + PAGE_TOKENS, HEAD_BYTES = VECTORS * (CODE_BYTES + SCALE_BYTES);
const int VALUE_SIZE = RANK > 0 ? RANK : SIZE;

/* See first_spilled_page(). */
address head_in_page(cache_view cache, device_row row, int page, int kv_head) {
    int spilled = page - (row.start / PAGE_TOKENS + 2);
    if (cache.ring_pages == 0)
        return item_at(addresses(cache.pages).at[row.table + page] + uint(cache.offset), kv_head, HEAD_BYTES);
    if (spilled >= 0)
        return item_at(cache.spilled, (row.spill + spilled) * cache.kv_heads + kv_head, HEAD_BYTES);
    return item_at(row.state + uint(cache.offset), page % cache.ring_pages * cache.kv_heads + kv_head,
                   HEAD_BYTES);
}

address codes_of(address head, int vector) {
    return head + uint(vector * CODE_BYTES);
}

words scales_of(address head, int vector) {
    return words(head + uint(VECTORS * CODE_BYTES + vector * SCALE_BYTES));
}

/* As f16. Codes are stored 128 or 8 above their levels. */
uvec4 cached_eight(address head, int vector, int eight) {
    address codes = codes_of(head, vector);
    if (BITS == 16)
        return word_quads(codes).at[eight];
    float scale = unpackHalf2x16(scales_of(head, vector).at[eight / 8])[eight / 4 % 2];
    uvec2 bits =
        BITS == 8 ? word_pairs(codes).at[eight] : uvec2(words(codes).at[eight]) >> uvec2(0, 4) & 0x0f0f0f0fu;
    vec4 low = (vec4(uvec4(bits.x) >> uvec4(0, 8, 16, 24) & 255) - (1 << BITS - 1)) * scale;
    vec4 high = (vec4(uvec4(bits.y) >> uvec4(0, 8, 16, 24) & 255) - (1 << BITS - 1)) * scale;
    return uvec4(round_halves(low.xy), round_halves(low.zw), round_halves(high.xy), round_halves(high.zw));
}

float_quads partial_at(address partials, int index) {
    return float_quads(item_at(partials, index, 4 * (VALUE_SIZE + 4)));
}
