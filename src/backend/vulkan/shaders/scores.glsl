/* Which keys a query sees, and what their scores are. */
JOB(attend_job);

/* The first position, and one past the last. Neither falls as `position` grows, so a tile's first and last
 * rows bound its keys. */
ivec2 seen_by(device_row row, int position) {
    bool sees_range = position >= row.range_start && (job.window != 0 || row.range_needs_window == 0);
    int end = job.bidirectional == 0 ? max(position + 1, sees_range ? row.range_end : 0)
              : job.window != 0      ? min(position + job.window, row.end)
                                     : row.end;
    return ivec2(job.window != 0 ? max(position - job.window + 1, 0) : 0, end);
}

bool is_within(int position, ivec2 range) {
    return position >= range.x && position < range.y;
}

float score_of(float product, int head, int distance) {
    if (job.relative_bias == 0)
        return product * job.scale;
    int at =
        head * (2 * job.bias_reach + 1) + job.bias_reach + clamp(distance, -job.bias_reach, job.bias_reach);
    return fma(product, job.scale, floats(job.relative_bias).at[at]);
}

/* Positions outside the range may hold anything, so they read as zeros. */
uvec4 seen_eight(address head, int kind, int position, int eight, ivec2 range) {
    uvec4 bits = cached_eight(head, kind + position % PAGE_TOKENS, eight);
    return is_within(position, range) ? bits : uvec4(0);
}

/* Its first row and its count of rows. */
ivec2 tile_at(int index) {
    return ivec2(ints(job.list).at[2 * index], ints(job.list).at[2 * index + 1]);
}
