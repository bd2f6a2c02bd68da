#include "support.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "convert/convert.h"
#include "convert/kept_codes.h"
#include "convert/packed_layouts.h"
#include "quant/blocks.h"
#include "quant/quant.h"

static const char *save_safetensors(const char *header, const void *data, size_t size) {
    buffer bytes = {0};
    buffer_append(&bytes, &(uint64_t){strlen(header)}, sizeof(uint64_t));
    buffer_puts(&bytes, header);
    buffer_append(&bytes, data, size);
    const char *path = scratch_file("model.safetensors", bytes.data, bytes.size);
    buffer_free(&bytes);
    return path;
}

static void damaged_safetensors_headers(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"[2]", "[0,4]", "its shape needs 8"},
        {"[4]", "[0,16]", "ends at byte"},
        {"[1]", "[9223372036854775803,9223372036854775807]", "ends at byte"},
        {"[1]", "[4,0]", "damaged"},
        {"[-1]", "[0,4]", "damaged"},
        {"[4294967296,4294967296]", "[0,0]", "damaged"},
        {"[1,1,1,1,1,1,1,1,1]", "[0,4]", "damaged"},
        {"null", "[0,4]", "damaged"},
        {"[1", "[0,4]", "damaged"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char header[256];
        snprintf(header, sizeof header, "{\"w\":{\"dtype\":\"F32\",\"shape\":%s,\"data_offsets\":%s}}",
                 cases[i][0], cases[i][1]);
        error err;
        safetensors set;
        assert_fails(safetensors_open_file(&set, save_safetensors(header, "12345678", 8), &err), &err,
                     cases[i][2]);
        safetensors_close(&set);
    }
}

static void fp8_blocks_read_either_way_round(void **state) {
    (void)state;
    static const struct {
        float scales[4];
        uint8_t codes[9]; /* 1, 2, -1; 0, the least, the greatest; 1, 1, 1.5 */
    } data = {{1, 10, 100, 1000}, {0x38, 0x40, 0xb8, 0x00, 0x01, 0x7e, 0x38, 0x38, 0x3c}};
    static const float expected[3][3] = {{1, 2, -10}, {0, 0x1p-9f, 4480}, {100, 100, 1500}};
    const char *path =
        save_safetensors("{\"w_scale_inv\":{\"dtype\":\"F32\",\"shape\":[2,2],\"data_offsets\":[0,16]},"
                         "\"w\":{\"dtype\":\"F8_E4M3\",\"shape\":[3,3],\"data_offsets\":[16,25]}}",
                         &data, 25);
    error err;
    safetensors set;
    stored_matrix matrix;
    read_scratch scratch = {0};
    assert_ok(safetensors_open_file(&set, path, &err), &err);
    assert_fails(packed_assemble(&set, NULL, &err), &err, "block size");
    json_t *config = json_pack("{s{s[ii]}}", "quantization_config", "weight_block_size", 2, 2);
    assert_ok(packed_assemble(&set, config, &err), &err);
    const safe_tensor *values = safetensors_find(&set, "w");
    for (int transposed = 0; transposed < 2; transposed++) {
        float rows[2][3];
        assert_ok(stored_matrix_bind(&matrix, values, transposed, &err) &&
                      stored_matrix_read(&matrix, 1, 2, &rows[0][0], &scratch, &err),
                  &err);
        for (int r = 1; r < 3; r++)
            for (int c = 0; c < 3; c++)
                assert_true(rows[r - 1][c] == (transposed ? expected[c][r] : expected[r][c]));
    }
    json_decref(config);
    read_scratch_free(&scratch);
    safetensors_close(&set);
}

/* As gpt-oss stores its experts, with the rows of gate and up in turn. */
static void every_other_row_of_mxfp4_blocks_keeps_its_codes(void **state) {
    (void)state;
    enum {
        EXPERTS = 2,
        ROWS = 4,
        COLUMNS = 64,
        BLOCKS = EXPERTS * ROWS * COLUMNS / 32
    };
    static const float levels[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, 0, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    struct {
        uint8_t codes[BLOCKS * 16], exponents[BLOCKS];
    } data;
    for (size_t i = 0; i < sizeof data.codes; i++)
        data.codes[i] = (uint8_t)mix64(i);
    for (size_t i = 0; i < sizeof data.exponents; i++)
        data.exponents[i] = (uint8_t)(120 + i);
    const char *path =
        save_safetensors("{\"w_blocks\":{\"dtype\":\"U8\",\"shape\":[2,4,2,16],\"data_offsets\":[0,256]},"
                         "\"w_scales\":{\"dtype\":\"U8\",\"shape\":[2,4,2],\"data_offsets\":[256,272]}}",
                         &data, sizeof data);
    error err;
    safetensors set;
    stored_matrix experts[EXPERTS];
    assert_ok(safetensors_open_file(&set, path, &err) && packed_assemble(&set, NULL, &err), &err);
    assert_int_equal(set.tensors.count, 1);
    for (size_t e = 0; e < EXPERTS; e++) {
        assert_ok(stored_matrix_bind(&experts[e], safetensors_find(&set, "w"), true, &err), &err);
        experts[e].rows = ROWS / 2;
        experts[e].row_step = 2;
        experts[e].top = e * ROWS + 1;
    }
    source_tensor up = {.info = {"up", TYPE_F32, 3, .dims = {COLUMNS, ROWS / 2, EXPERTS, 1}},
                        .spec = &(tensor_spec){.dims = {COLUMNS}},
                        .matrix = experts[0],
                        .experts = experts};
    assert_int_equal(kept_type(&up), TYPE_MXFP4);
    read_scratch scratch = {0};
    block_mxfp4 blocks[BLOCKS / 2];
    float decoded[BLOCKS * 16], kept[BLOCKS * 16];
    assert_ok(source_read_rows(&up, 0, ROWS, decoded, &scratch, &err) &&
                  kept_read_rows(&up, TYPE_MXFP4, 0, ROWS, blocks, &scratch, &err),
              &err);
    quant_decode(TYPE_MXFP4, blocks, kept, COUNT_OF(kept));
    for (size_t i = 0; i < COUNT_OF(kept); i++) {
        size_t at = (i / COLUMNS * 2 + 1) * COLUMNS + i % COLUMNS;
        float expected = ldexpf(levels[data.codes[at / 2] >> at % 2 * 4 & 15], data.exponents[at / 32] - 127);
        assert_true(decoded[i] == expected && kept[i] == expected);
    }
    read_scratch_free(&scratch);
    safetensors_close(&set);
}

static void rows_and_columns_of_floats_can_be_skipped(void **state) {
    (void)state;
    float data[16], out[2][2];
    for (size_t i = 0; i < COUNT_OF(data); i++)
        data[i] = (float)i;
    const char *path = save_safetensors("{\"w\":{\"dtype\":\"F32\",\"shape\":[4,4],\"data_offsets\":[0,64]}}",
                                        data, sizeof data);
    error err;
    safetensors set;
    read_scratch scratch = {0};
    assert_ok(safetensors_open_file(&set, path, &err), &err);
    for (size_t form = 0; form < 8; form++) {
        stored_matrix m = {
            set.tensors.items,          2, 2, form & 1, .top = 1, .left = 1, .row_step = 1 + form / 2 % 2,
            .column_step = 1 + form / 4};
        assert_ok(stored_matrix_read(&m, 0, 2, &out[0][0], &scratch, &err), &err);
        for (size_t i = 0; i < 4; i++) {
            size_t row = 1 + i / 2 * m.row_step, column = 1 + i % 2 * m.column_step;
            assert_true(out[i / 2][i % 2] == data[m.transposed ? column * 4 + row : row * 4 + column]);
        }
    }
    read_scratch_free(&scratch);
    safetensors_close(&set);
}

static void a_truncated_dat_imatrix_is_refused(void **state) {
    (void)state;
    static const struct {
        int32_t entries, name_size;
        char name[4];
        int32_t calls, count;
        float sums[2];
    } dat = {1, 4, {'n', 'a', 'm', 'e'}, 4, 2, {2, 6}};
    error err;
    imatrix matrix;
    for (size_t size = 0; size < sizeof dat; size++) {
        assert_fails(imatrix_read(&matrix, scratch_file("im.dat", &dat, size), &err), &err, "cut short");
        imatrix_free(&matrix);
    }
    assert_ok(imatrix_read(&matrix, scratch_file("im.dat", &dat, sizeof dat), &err), &err);
    float means[2];
    imatrix_means(imatrix_find(&matrix, "name"), 0, 2, means);
    assert_true(means[0] == 0.5f && means[1] == 1.5f);
    imatrix_free(&matrix);
}

enum {
    COLUMNS = 256,
    ROWS = 520, /* of one expert: more than a chunk */
    EXPERTS = 2,
};

static const char expert_name[] = "blk.0.ffn_up_exps.weight";
static float weights[EXPERTS][ROWS * COLUMNS], importance[EXPERTS][COLUMNS];

static void save_experts(float last_value) {
    error err;
    uint64_t seed = 1;
    imatrix matrix = {0};
    imatrix_entry *entry = imatrix_add(&matrix, expert_name, COLUMNS, EXPERTS);
    require(entry);
    for (int e = 0; e < EXPERTS; e++) {
        for (int i = 0; i < ROWS * COLUMNS; i++)
            weights[e][i] = random_unit(&seed) - 0.5f;
        entry->counts[e] = 4;
        for (int i = 0; i < COLUMNS; i++) {
            importance[e][i] = random_unit(&seed);
            entry->sums[e * COLUMNS + i] = 4 * importance[e][i];
        }
    }
    weights[EXPERTS - 1][ROWS * COLUMNS - 1] = last_value;
    metadata meta = {0};
    meta_set_string(&meta, "general.architecture", "any");
    tensor t = {expert_name, TYPE_F32, 3, {COLUMNS, ROWS, EXPERTS, 1}, .data = weights};
    assert_ok(gguf_save(scratch_path("source.gguf"), &meta, &t, 1, &err) &&
                  imatrix_write(&matrix, scratch_path("im.gguf"), &err),
              &err);
    meta_free(&meta);
    imatrix_free(&matrix);
}

static bool convert_experts(const char *out, error *err) {
    source *src = source_open(&(model_source){SOURCE_GGUF, .path = scratch_path("source.gguf")}, NULL, err);
    assert_ok(src, err);
    recipe r = {mix_find("q8_0", err), .tensor_types = (const char *[]){"up_ex.s=q4_k"},
                .tensor_type_count = 1};
    conversion c;
    bool ok = conversion_open(&c, src, scratch_path("im.gguf"), err) &&
              conversion_add(&c, &r, scratch_path(out), (gguf_split){0}, err) && conversion_run(&c, 3, err);
    conversion_close(&c);
    source_close(src);
    return ok;
}

static void each_expert_is_encoded_with_its_own_importance(void **state) {
    (void)state;
    error err;
    save_experts(0);
    assert_ok(convert_experts("out.gguf", &err), &err);
    gguf *file = gguf_open(scratch_path("out.gguf"), &err);
    assert_ok(file, &err);
    static uint8_t expected[EXPERTS][ROWS * 144];
    for (int e = 0; e < EXPERTS; e++)
        quant_encode(TYPE_Q4_K, weights[e], expected[e], ROWS, COLUMNS, importance[e]);
    assert_int_equal(file->tensors[0].size, sizeof expected);
    assert_memory_equal(file->tensors[0].data, expected, sizeof expected);
    gguf_close(file);
}

static void a_failure_leaves_no_file(void **state) {
    (void)state;
    error err;
    save_experts(NAN);
    assert_fails(convert_experts("never.gguf", &err), &err, "ffn_up_exps.weight: holds NaN");
    save_experts(1e30f);
    assert_fails(convert_experts("never.gguf", &err), &err, "too large for q4_k");
    save_experts(0);
    report_cancel(true);
    assert_fails(convert_experts("never.gguf", &err), &err, "interrupted");
    report_cancel(false);
    assert_false(file_exists(scratch_path("never.gguf")));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(damaged_safetensors_headers),
        cmocka_unit_test(fp8_blocks_read_either_way_round),
        cmocka_unit_test(every_other_row_of_mxfp4_blocks_keeps_its_codes),
        cmocka_unit_test(rows_and_columns_of_floats_can_be_skipped),
        cmocka_unit_test(a_truncated_dat_imatrix_is_refused),
        cmocka_unit_test(each_expert_is_encoded_with_its_own_importance),
        cmocka_unit_test(a_failure_leaves_no_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
