/* Turns rows that crossed the bus as the host holds them into the layout of weights.glsl. A thread writes a
 * word. backend/offload/band_code.h describes the CPU's packed bands. */
#version 460
#include "common.glsl"

layout(local_size_x = ROW_THREADS) in;
JOB(restore_job);

const int BAND_ROWS = 16, BAND_CODE_WORDS = 64;

/* As band_read_word(). */
uint band_word(address unit, int row, int index) {
    words code = words(job.code);
    uint terms = code.at[1 + 2 * index], bits = code.at[2 + 2 * index];
    for (uint i = terms & 0xffff; i < (terms & 0xffff) + (terms >> 16); i++) {
        uint term = code.at[1 + 2 * BAND_CODE_WORDS + 2 * i], mask = code.at[2 + 2 * BAND_CODE_WORDS + 2 * i];
        uint at = (term & 0xffff) + uint(row) * (term >> 16 & 255), rotation = term >> 24;
        uint field = words(unit).at[at / 4] >> at % 4 * 8;
        bits ^= (field << rotation | field >> (32 - rotation & 31)) & mask;
    }
    return bits;
}

/* The stored row's bytes from `at` to the end of a word. `count` says how many of them there are. */
uint stored_bytes(int row, int at, out int count) {
    if (job.code == 0) {
        int place = row * job.from_row_bytes + at;
        count = at < job.from_row_bytes ? min(4 - place % 4, job.from_row_bytes - at) : 4;
        return at < job.from_row_bytes ? words(job.from).at[place / 4] >> place % 4 * 8 : 0;
    }
    int unit_bytes = ints(job.code).at[0], within = at % unit_bytes, band = row / BAND_ROWS;
    int bands_before = band % 2 * ceil_div(job.rows, 2 * BAND_ROWS) + band / 2;
    address unit = item_at(job.from, bands_before * job.from_row_bytes + at - within, BAND_ROWS);
    count = min(4 - within % 4, unit_bytes - within);
    return band_word(unit, row % BAND_ROWS, within / 4) >> within % 4 * 8;
}

void main() {
    int blocks = job.rows * job.row_blocks, first = 4 * int(gl_GlobalInvocationID.x);
    bool is_head = first >= blocks * job.body_bytes;
    int size = is_head ? job.head_bytes : job.body_bytes;
    int start = !is_head ? job.body_at : job.body_at == 0 ? job.body_bytes : 0;
    first -= is_head ? blocks * job.body_bytes : 0;
    if (first >= blocks * size)
        return;
    uint word = 0;
    for (int done = 0, count; done < 4 && first + done < blocks * size; done += count) {
        int block = (first + done) / size, within = (first + done) % size;
        uint bits =
            stored_bytes(block / job.row_blocks,
                         block % job.row_blocks * (job.body_bytes + job.head_bytes) + start + within, count);
        count = min(count, size - within);
        word |= (bits & ~0u >> 32 - 8 * count) << 8 * done;
    }
    words(is_head ? job.heads : job.bodies).at[first / 4] = word;
}
