#include "calibrate/algebra.h"

enum {
    CHOLESKY_PANEL = 8 * ARRAY_CORNER, /* rows that update the rest of a large matrix together */
};

matrix_view matrix_new(device_arena *mem, size_t rows, size_t columns) {
    return dense(device_take(mem, rows * columns * sizeof(float)), rows, columns);
}

matrix_view matrix_zeros(device_arena *mem, size_t rows, size_t columns) {
    matrix_view m = matrix_new(mem, rows, columns);
    algebra_set(mem->on, m, 0, NO_MATRIX, NO_MATRIX);
    return m;
}

matrix_view matrix_upload(device_arena *mem, const float *values, size_t rows, size_t columns) {
    return dense(device_upload(mem, values, rows * columns * sizeof *values), rows, columns);
}

matrix_view matrix_upload_row(device_arena *mem, const float *values, size_t columns) {
    return (matrix_view){device_upload(mem, values, columns * sizeof *values), 1, columns, 0};
}

float *matrix_read(device_arena *mem, matrix_view m) {
    float *values = HOST_NEW(mem, float, (m.rows * m.columns));
    size_t mark = mem->blocks.count;
    matrix_view packed = m;
    if (m.rows > 1 && m.stride != m.columns) {
        packed = matrix_new(mem, m.rows, m.columns);
        algebra_set(mem->on, packed, 1, m, NO_MATRIX);
    }
    compute_read(mem->on, values, packed.values, matrix_bytes(m));
    device_arena_rewind(mem, mark);
    return values;
}

void algebra_map(compute *c, span_kernel kernel, const void *job, matrix_view shape, size_t span) {
    if (!c->failed && shape.rows && shape.columns)
        c->device->calls->map(
            c->device, &(span_launch){kernel, job, shape.rows, shape.columns, span ? span : shape.columns});
}

static void combine(compute *c, matrix_view out, float factor, matrix_view a, matrix_view b, bool adds) {
    bool by_span = b.columns && b.columns < out.columns;
    ALGEBRA_MAP(c, combine, out, by_span ? out.columns / b.columns : 0, out, a, b, factor, adds, by_span);
}

void algebra_set(compute *c, matrix_view out, float factor, matrix_view a, matrix_view b) {
    combine(c, out, factor, a, b, false);
}

void algebra_add(compute *c, matrix_view out, float factor, matrix_view a, matrix_view b) {
    combine(c, out, factor, a, b, true);
}

void algebra_add_sums(compute *c, matrix_view out, float factor, matrix_view a, matrix_view b) {
    if (out.stride && out.columns == a.columns) {
        algebra_add(c, out, factor, a, b);
    } else if (out.stride) {
        ALGEBRA_MAP(c, dot, a, a.columns / out.columns, out, a, b, .factor = factor, .adds = true);
    } else {
        device_arena mem = {.on = c};
        matrix_view terms = matrix_new(&mem, a.rows, a.columns), ones = matrix_new(&mem, 1, a.rows);
        algebra_set(c, terms, 1, a, b);
        algebra_set(c, ones, 1, NO_MATRIX, NO_MATRIX);
        algebra_multiply(c, (matrix_product){dense(out.values, 1, out.columns), ones, terms, .factor = factor,
                                             .adds = true, .precise = true});
        device_arena_free(&mem);
    }
}

float *algebra_row_squares(device_arena *mem, matrix_view a, matrix_view weights) {
    matrix_view sums = matrix_new(mem, a.rows, 1);
    ALGEBRA_MAP(mem->on, dot, a, 0, sums, a, a, weights, .factor = 1);
    return matrix_read(mem, sums);
}

void algebra_multiply(compute *c, matrix_product job) {
    if (!c->failed && job.out.rows && job.out.columns && job.a.rows && job.a.columns)
        c->device->calls->multiply(c->device, &job);
}

void algebra_solve(compute *c, triangular_solve job) {
    if (!c->failed && job.x.rows && job.x.columns)
        c->device->calls->solve(c->device, &job);
}

/* Takes what some finished rows of U explain from the next `rows` rows of the matrix. */
static void eliminate(compute *c, matrix_view symmetric, size_t first, size_t end, size_t rows) {
    matrix_view done = columns_of(rows_of(symmetric, first, end - first), end, SIZE_MAX);
    matrix_view rest = columns_of(rows_of(symmetric, end, rows), end, SIZE_MAX);
    algebra_multiply(c, (matrix_product){rest, columns_of(done, 0, rest.rows), done, .a_transposed = true,
                                         .factor = -1, .adds = true, .precise = true,
                                         .upper = rest.rows == rest.columns});
}

float *algebra_cholesky(device_arena *mem, matrix_view symmetric) {
    compute *c = mem->on;
    for (size_t first = 0, n = symmetric.rows; !c->failed && first < n; first += ARRAY_CORNER) {
        size_t end = MIN(first + ARRAY_CORNER, n), panel_end = MIN(ROUND_UP(end, CHOLESKY_PANEL), n);
        matrix_view band = rows_of(symmetric, first, ARRAY_CORNER),
                    corner = columns_of(band, first, ARRAY_CORNER);
        c->device->calls->cholesky(c->device, corner);
        algebra_solve(c, (triangular_solve){columns_of(band, end, SIZE_MAX), corner, .from_left = true,
                                            .transposed = true});
        if (end < panel_end)
            eliminate(c, symmetric, first, end, panel_end - end);
        else
            eliminate(c, symmetric, first - first % CHOLESKY_PANEL, end, SIZE_MAX);
    }
    float *pivots = matrix_read(mem, diagonal_of(symmetric));
    for (size_t i = 0; pivots && i < symmetric.rows; i++)
        if (!(pivots[i] > 0))
            return NULL;
    return pivots;
}

void algebra_decode(compute *c, matrix_view out, tensor_type type, const void *blocks, bool on_device) {
    device_arena mem = {.on = c};
    if (!on_device && !c->device->is_host)
        blocks = device_upload(&mem, blocks, out.rows * type_row_bytes(type, out.columns));
    if (!c->failed && out.rows && out.columns)
        c->device->calls->decode(c->device, type, blocks, out.values, out.rows * out.columns);
    device_arena_free(&mem);
}
