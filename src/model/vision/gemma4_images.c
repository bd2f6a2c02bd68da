#include "model/vision/gemma4_images.h"

#include <math.h>

#include "base/util.h"
#include "model/config.h"

#define BIDIRECTIONAL_KEY "ingot.vision.bidirectional"

enum {
    USUAL_MERGE = 3,
    USUAL_TOKENS = 280,
    MOST_TOKENS = 1120,      /* that the models were trained for */
    UNUSED_IMAGE_SIZE = 224, /* llama.cpp insists on the key */
};

static void set_attention(vision_shape *s, bool bidirectional) {
    s->attention = bidirectional ? IMAGE_BIDIRECTIONAL_IN_WINDOWS : IMAGE_CAUSAL;
}

bool gemma4_read_config(vision_shape *s, const json_t *config, const json_t *processor, bool bidirectional,
                        error *err) {
    static const config_key budget[] = {{"max_soft_tokens", 0, KEY_INT, USUAL_TOKENS}, {0}};
    const json_t *given = json_object_get(json_member(config, "text_config"), "use_bidirectional_attention");
    set_attention(s, given ? json_is_string(given) : bidirectional);
    int tokens;
    if (!config_read_keys(&tokens, processor, budget, err))
        return false;
    if (tokens < 1 || tokens > MOST_TOKENS)
        return fail(err, "the image processor's max_soft_tokens must be from 1 to %d", MOST_TOKENS);
    s->max_pixels = (int)fmin(tokens * pow((double)s->patch * s->merge, 2), INT32_MAX);
    return vision_read_text_width(s, config, 2304, err);
}

void gemma4_read_file(vision_shape *s, const gguf *file) {
    const tensor *table = gguf_find_tensor(file, "v.position_embd.weight");
    s->table_side = table ? (int)MIN(table->dims[1], INT32_MAX) : 0;
    s->merge = vision_file_merge(&file->meta, USUAL_MERGE);
    /* llama.cpp's files do not say. Only E2B and E4B are causal, and they are known by their widths. */
    bool bidirectional = s->out_width != 1536 && s->out_width != 2560;
    meta_get_bool(&file->meta, BIDIRECTIONAL_KEY, &bidirectional);
    set_attention(s, bidirectional);
}

void gemma4_write_keys(const vision_shape *s, metadata *meta) {
    meta_set_u32(meta, VISION_KEY("image_size"), UNUSED_IMAGE_SIZE);
    meta_set_u32(meta, VISION_MERGE_KEY, s->merge);
    meta_set_bool(meta, BIDIRECTIONAL_KEY, s->attention != IMAGE_CAUSAL);
}

grid_limits gemma4_limit(const vision_shape *s, const vision_options *wanted, bool on_gpu) {
    (void)on_gpu;
    int own = s->max_pixels / (patches_token_side(s) * patches_token_side(s));
    int tokens = wanted->max_tokens ? wanted->max_tokens : MAX(own ? own : USUAL_TOKENS, wanted->min_tokens);
    return patches_limit(s, MIN(tokens, MOST_TOKENS));
}

vision_layout gemma4_lay_out(const vision_shape *s, grid_limits limits, int height, int width) {
    const int side = patches_token_side(s);
    double scale = sqrt(limits.max_pixels / ((double)height * width));
    int rows = (int)(scale * height / side), columns = (int)(scale * width / side);
    if (!rows || !columns) { /* a thin picture gets one line of tokens */
        rows = MAX(height / width, 1);
        columns = MAX(width / height, 1);
    }
    int longest = MIN(MIN(limits.most_tokens, s->table_side / s->merge), IMAGE_MAX_SIDE / side);
    return (vision_layout){.grid = {MIN(rows, longest), MIN(columns, longest)}};
}

struct axis_swap gemma4_channels_first(const vision_shape *s) {
    return (struct axis_swap){(size_t)s->patch * s->patch, 3, 1};
}

void gemma4_add_positions(const vision_shape *s, const tensor *table, vision_job *job) {
    for (size_t i = 0; i < (size_t)patches_count(job->grid, s); i++) {
        const int32_t *at = job->mrope_positions + i * ROPE_AXES;
        float *row = job->residual + i * s->width;
        patches_add_entry(row, table, at[AXIS_COLUMN], 1, job->normed);
        patches_add_entry(row, table, (size_t)s->table_side + at[AXIS_ROW], 1, job->normed);
    }
}
