/* What becomes of a product's sums: the scale, the bias, the activation and the residual. */
JOB(product_job);

bool is_gated() {
    return job.weights[1] != 0;
}

/* Of a row that is a route. */
int expert_of(int row) {
    return int_or(0, job.routes, 2 * row, job.operand);
}

vec4 scaled_and_biased(vec4 sums, address scales, address bias, int expert, int first) {
    sums *= job.factor * float_or(1, scales, expert, job.operand);
    if (bias != 0)
        [[unroll]] for (int i = 0; i < 4; i++)
            sums[i] += floats(bias).at[expert * job.outputs + min(first + i, job.outputs - 1)];
    return sums;
}

/* Takes four outputs from `first` on. `second` counts only in a gated product. */
void finish(int row, int expert, int first, vec4 sums, vec4 second) {
    sums = scaled_and_biased(sums, job.scales[0], job.biases[0], expert, first);
    if (job.end == END_ACTIVATE) {
        second =
            is_gated() ? scaled_and_biased(second, job.scales[1], job.biases[1], expert, first) : vec4(1);
        [[unroll]] for (int i = 0; i < 4; i++)
            sums[i] = activate(job.function, sums[i], second[i]) / HIDDEN_SCALE;
        word_pairs(item_at(job.to, row, 2 * job.to_stride)).at[first / 4] = to_halves(sums);
        return;
    }
    address to = item_at(job.to, row, 4 * job.to_stride) + 4 * uint(first);
    if (uint(to) % 16 == 0 && first + 4 <= job.outputs) {
        float_quads(to).at[0] = job.end == END_ADD ? float_quads(to).at[0] + sums : sums;
        return;
    }
    for (int i = 0; i < min(4, job.outputs - first); i++, sums = sums.yzwx)
        floats(to).at[i] = job.end == END_ADD ? floats(to).at[i] + sums.x : sums.x;
}

float_quads partial_row(address partials, int part, int row) {
    return float_quads(item_at(partials, part * job.rows + row, 4 * operand_stride(job.outputs)));
}

void leave_sums(int row, int expert, int first, vec4 sums, vec4 second, int split, int splits) {
    if (first >= job.outputs)
        return;
    if (job.end != END_PARTIAL) {
        finish(row, expert, first, sums, second);
        return;
    }
    partial_row(job.to, split, row).at[first / 4] = sums;
    if (is_gated())
        partial_row(job.to, splits + split, row).at[first / 4] = second;
}
