/* What a file that was accepted goes on to do: a fault in its checks often shows only there. */
#include "fuzz.h"

#include "chat/chat_format.h"
#include "engine/embedder.h"
#include "quant/quant.h"

enum {
    ROWS = 5,
    MOST_VALUES = 1 << 20,
    MOST_TENSORS = 400,
};

const backend_options small_backend = {
    .device = DEVICE_CPU, .threads = 1, .max_rows = 16, .max_outputs = 4, .cache_tokens = 256, .states = 1};

bool specs_are_tiny(const tensor_specs *specs) {
    double values = 0;
    for (size_t i = 0; i < specs->count; i++) {
        const uint64_t *dims = specs->items[i].dims;
        values += (double)dims[0] * (double)dims[1] * (double)dims[2];
    }
    return values <= MOST_VALUES && specs->count <= MOST_TENSORS;
}

static model *adopt_specs(const metadata *meta, const tensor_specs *specs, tensor_type type, uint8_t fill) {
    tensor *tensors = calloc(specs->count + 1, sizeof *tensors);
    check(tensors);
    size_t count = 0;
    for (const tensor_spec *spec = specs->items; spec < specs->items + specs->count; spec++) {
        bool fits = spec->dim_count > 1 && spec->dims[0] % type_layout_of(type)->block_values == 0;
        tensor t = {spec->name, fits ? type : TYPE_F32, spec->dim_count, .data = NULL};
        memcpy(t.dims, spec->dims, sizeof t.dims);
        if (!tensor_set_size(&t, NULL) || (spec->optional && fill % 2))
            continue;
        void *data = arena_alloc(&input_memory, t.size, 1);
        check(data);
        t.data = memset(data, fill, t.size);
        tensors[count++] = t;
    }
    gguf *file = gguf_adopt("invented", meta, tensors, count, &failure);
    return file ? model_adopt(file, &failure) : NULL;
}

model *model_invent(const metadata *meta, int vocabulary, tensor_type type, uint8_t fill) {
    model_shape shape;
    if (!explained(shape_from_metadata(&shape, meta, "invented", &failure)))
        return NULL;
    shape.vocabulary = vocabulary;
    tensor_specs specs = {0};
    model *m = NULL;
    if (explained(shape_complete(&shape, &failure) &&
                  shape_list_tensors(&shape, &input_memory, &specs, &failure)) &&
        specs_are_tiny(&specs)) {
        m = adopt_specs(meta, &specs, type, fill);
        explained(m);
    }
    free(specs.items);
    return m;
}

void backend_exercise(backend *runner, const model *m, int position) {
    static const int32_t pages[] = {0, 1, 2, 3};
    const int32_t tokens[ROWS] = {0, m->shape.vocabulary - 1};
    const float *residual = ARENA_NEW(&input_memory, float, (size_t)ROWS * m->shape.width);
    for (int rows = ROWS; rows > 0; position += rows, rows -= ROWS - 1) {
        segment part = {.rows = rows, .position = position, .pages = pages};
        batch work = {.segments = &part,
                      .segment_count = 1,
                      .rows = rows,
                      .tokens = tokens,
                      .residual = m->first ? residual : NULL,
                      .outputs = &(int32_t){rows - 1},
                      .output_count = m->end == m->shape.layers};
        batch_result result;
        if (!explained(runner->calls->run(runner, &work, &result, &failure)))
            return;
    }
}

static void embed(backend *runner, model *m) {
    embedder *pooled = embedder_create(m, runner, &failure);
    if (!explained(pooled))
        return;
    embedder_input input = {(const int32_t[]){0, m->shape.vocabulary - 1, 0}, 3, 2};
    float *out = ARENA_NEW(&input_memory, float, embedder_size(pooled));
    explained(embedder_run(pooled, &input, 1, out, (cancel_token){0}, &failure));
    embedder_destroy(pooled);
}

void model_exercise(model *m) {
    backend_options options = small_backend;
    options.context = MIN(m->shape.context, 256);
    options.cache = (cache_type)(m->shape.context % 4);
    backend *runner = (m->shape.pooling ? embedder_start_backend : model_start)(m, &options, &failure);
    if (!explained(runner))
        return;
    if (m->shape.pooling)
        embed(runner, m);
    else
        backend_exercise(runner, m, 0);
    backend_destroy(runner);
    if (model_has_mtp(m))
        explained(model_mtp(m, options.context, &failure));
}

static void use_tokenizer(const tokenizer *tok) {
    static const char sample[] =
        "<s> It's 1234 ab  aab\tÉcole, 日本語 \xff\xe2\x96\x81\r\n<|im_end|> [CLS]<think>x ";
    token_list tokens = {0};
    for (int special = 0; special < 2; special++) {
        encode_options how = {.add_special = special, .parse_special = special};
        explained(tokenizer_encode(tok, sample, sizeof sample - 1, how, &tokens, &failure));
    }
    for (size_t i = 0; i < tokens.count; i++)
        check(tokens.items[i] >= 0 && (size_t)tokens.items[i] < tokenizer_size(tok));
    buffer text = {0};
    for (int32_t id = -1; id < (int32_t)MIN(tokenizer_size(tok) + 1, 400); id++)
        check(array_push(&tokens, id));
    tokenizer_decode(tok, tokens.items, tokens.count, true, &text);
    tokens.count = 0;
    explained(tokenizer_encode(tok, buffer_text(&text), text.size, (encode_options){.parse_special = true},
                               &tokens, &failure));
    buffer_free(&text);
    free(tokens.items);
}

void tokenizer_exercise(const metadata *meta) {
    tokenizer *tok = tokenizer_load(meta, &failure);
    if (!explained(tok))
        return;
    use_tokenizer(tok);
    chat_template *chat = chat_template_load(meta, NULL);
    chat_format *format = chat_format_create(tok, chat, &failure);
    if (explained(format))
        explained(chat_format_trie(format, &failure));
    chat_format_free(format);
    chat_template_free(chat);
    tokenizer_free(tok);
}
