/* A request's body, given to every endpoint. Input that is not JSON is an image, EXIF data, a header's value
 * and a model's name. */
#include "fuzz.h"

#include <math.h>

#include "format/gguf_writer.h"
#include "hub/hub.h"
#include "image/formats.h"
#include "server/embeddings.h"
#include "server/guard.h"
#include "server/ollama.h"
#include "server/reply.h"
#include "server/tokens.h"

enum {
    MOST_GENERATED = 96,
    PATIENCE_SECONDS = 60,
};

static session *generator, *encoder, *ranker;
/* The generator, with a template for each of three ways of writing a call. */
static session callers[3];

static session *open_session(const char *path) {
    session_options options = {.backend = {.device = DEVICE_CPU, .threads = 1, .cache_tokens = 4096},
                               .engine = {.max_running = 4, .max_waiting = 4, .snapshot_memory = 1 << 16},
                               .vision.max_tokens = 16,
                               .may_embed = true};
    session *run = session_open(path, &options, &failure);
    check(run);
    return run;
}

static session *open_encoder(pooling kind) {
    const model *fixture = fixture_model();
    metadata meta = {0};
    meta_set_all(&meta, &fixture->file->meta);
    json_t *config = json_pack("{ss si si si si}", "model_type", "bert", "num_hidden_layers", 1,
                               "hidden_size", 32, "intermediate_size", 32, "num_attention_heads", 1);
    model_shape shape;
    check(shape_from_config(&shape, config, "", &failure));
    shape.pooling = kind;
    shape_to_metadata(&shape, &meta);
    meta_set_u32(&meta, "tokenizer.ggml.seperator_token_id", 0);
    model *m = model_invent(&meta, fixture->shape.vocabulary, TYPE_F32, 0x3c);
    const char *path = scratch_path(kind == POOLING_RANK ? "ranker.gguf" : "encoder.gguf");
    check(m && gguf_save(path, &meta, m->file->tensors, m->file->tensor_count, &failure));
    model_close(m);
    json_decref(config);
    meta_free(&meta);
    return open_session(path);
}

/* Stands in for the model's arithmetic, which would take nine tenths of the time. */
static bool run_nothing(backend *self, const batch *work, batch_result *result, error *err) {
    (void)self, (void)err;
    static ARRAY(float) logits;
    static ARRAY(int32_t) sampled;
    size_t vocabulary = tokenizer_size(generator->tok), outputs = (size_t)work->output_count;
    check(array_reserve(&logits, outputs * vocabulary) && array_reserve(&sampled, outputs));
    for (int row = 0; row < work->rows; row++)
        check((size_t)work->tokens[row] < vocabulary);
    uint64_t random = (uint64_t)work->tokens[0] << 32 | (uint64_t)work->segments->position;
    for (size_t i = 0; i < outputs * vocabulary; i++)
        logits.items[i] = 8 * random_unit(&random);
    for (size_t i = 0; i < outputs; i++)
        sampled.items[i] = (int32_t)(random_next(&random) % vocabulary);
    *result = (batch_result){.logits = logits.items, .sampled = sampled.items};
    return true;
}

static session with_template(const char *path) {
    session run = *generator;
    buffer source = {0};
    check(file_read_text(&source, path, CHAT_TEMPLATE_SIZE_LIMIT, &failure));
    run.chat = chat_template_compile(source.data, source.size, path, &failure);
    run.format = run.chat ? chat_format_create(run.tok, run.chat, &failure) : NULL;
    check(run.format && run.format->calls.name);
    buffer_free(&source);
    return run;
}

static void open_sessions(void) {
    generator = open_session(FIXTURE_MODEL);
    check(generator->vision_encoder);
    /* backend_watch_file() has given the backend a table of its own. */
    ((backend_calls *)generator->device->calls)->run = run_nothing;
    generator->device->takes_requests = false; /* so the engine applies masks and penalties to those logits */
    /* Any three tokens will do for filling in the middle. */
    metadata *meta = &generator->model->file->meta;
    meta_set_u32(meta, "tokenizer.ggml.fim_pre_token_id", 5);
    meta_set_u32(meta, "tokenizer.ggml.fim_suf_token_id", 6);
    meta_set_u32(meta, "tokenizer.ggml.fim_mid_token_id", 7);
    meta_set_u32(meta, "tokenizer.ggml.fim_sep_token_id", 8);
    callers[0] = *generator;
    callers[1] = with_template(FIXTURE("../fuzz/seeds/template/tagged.jinja"));
    callers[2] = with_template(FIXTURE("../fuzz/seeds/template/bare.jinja"));
    encoder = open_encoder(POOLING_MEAN);
    ranker = open_encoder(POOLING_RANK);
}

static void check_json(const buffer *text) {
    json_t *value = json_parse(text->data, text->size, "the reply", &failure);
    check(value);
    json_decref(value);
}

/* A refusal blames the request, and can be sent. */
static void check_refusal(const problem *why, void (*write)(buffer *out, const problem *why)) {
    fail(&failure, "%s", why->message);
    check(why->status >= 400 && why->status != 500);
    explained(false);
    buffer out = {0};
    (write ? write : problem_write)(&out, why);
    check_json(&out);
    buffer_free(&out);
}

static void generate(const dialect *api, session *run, const json_t *body) {
    problem why = {0};
    buffer out = {0};
    reply *answer = reply_start(api, body, run, "tiny", &why);
    bool ok = answer;
    while (ok && !reply_is_complete(answer) && reply_counts(answer).generated < MOST_GENERATED)
        ok = reply_advance(answer, PATIENCE_SECONDS, &out, &why);
    if (!ok) {
        check_refusal(&why, api->write_problem);
    } else if (!reply_is_streamed(answer) && reply_is_complete(answer)) {
        check_json(&out);
    } else if (reply_is_streamed(answer) && !reply_is_complete(answer)) {
        refuse(&why, 503, "shutting_down", "enough");
        reply_break_off(answer, &why, &out);
    }
    reply_free(answer);
    buffer_free(&out);
}

static bool never(void *context) {
    (void)context;
    return false;
}

static void pool(bool (*answer)(const pooled_call *call), const session *run, const json_t *body) {
    problem why = {0};
    buffer out = {0};
    if (answer(&(pooled_call){run, "tiny", body, {.is_cancelled = never}, &out, &why, NULL}))
        check_json(&out);
    else
        check_refusal(&why, NULL);
    buffer_free(&out);
}

static void try_body(const json_t *body) {
    static const dialect *const dialects[] = {&openai_chat,        &openai_completions, &openai_responses,
                                              &anthropic_messages, &ollama_chat,        &ollama_generate,
                                              &editor_infill};
    if (!generator)
        open_sessions();
    for (size_t i = 0; i < COUNT_OF(dialects); i++)
        for (size_t k = 0; k < (json_member(body, "tools") ? COUNT_OF(callers) : 1); k++)
            generate(dialects[i], &callers[k], body);
    pool(embeddings_answer, encoder, body);
    pool(rerank_answer, ranker, body);
    json_t *copy = json_copy((json_t *)body);
    pool(ollama_embed, encoder, copy);
    pool(ollama_embed_one, encoder, copy);
    json_decref(copy);
    double seconds = 0;
    check(!ollama_read_keep_alive(body, &seconds, &(problem){0}) || !isnan(seconds));
    json_decref(tokens_encode(generator, body, &(problem){0}));
    json_decref(tokens_decode(generator, body, &(problem){0}));
}

/* libpng skips a chunk whose CRC is wrong. */
static void mend_png(uint8_t *data, size_t size) {
    for (size_t at = 8, length; at + 12 <= size; at += 12 + length) {
        length = (size_t)data[at + 1] << 16 | data[at + 2] << 8 | data[at + 3];
        if (length > size - at - 12)
            return;
        uint32_t crc = UINT32_MAX;
        for (size_t bit = 0; bit < 8 * (4 + length); bit++)
            crc = crc >> 1 ^ ((crc ^ data[at + 4 + bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
        for (int i = 0; i < 4; i++)
            data[at + 8 + length + i] = (uint8_t)(~crc >> (24 - 8 * i));
    }
}

static void try_image(const uint8_t *data, size_t size) {
    int orientation = exif_orientation(data, size);
    check(orientation >= 1 && orientation <= 8);
    uint8_t *copy = malloc(size + !size);
    check(copy);
    memcpy(copy, data, size);
    if (size && *data == 0x89)
        mend_png(copy, size);
    image picture, small = {0};
    if (explained(image_decode(&picture, copy, size, &failure)) && picture.width * picture.height < 1 << 16)
        check(image_resize(&small, &picture, 8, 16, IMAGE_LANCZOS, &failure));
    image_free(&small);
    image_free(&picture);
    free(copy);
}

static void try_words(const char *text) {
    const name_list names = {(const char *const[]){"secret", "http://a.example"}, 2};
    const guard access = {names, names, names};
    guard_check_host(&access, text, &(problem){0});
    guard_check_origin(&access, text, &(problem){0});
    guard_check_key(&access, text, NULL, &(problem){0});
    hub_reference reference;
    explained(hub_parse(&reference, text, &input_memory, &failure));
}

void fuzz_request(const uint8_t *data, size_t size, json_t *json) {
    if (json_is_object(json)) {
        try_body(json);
    } else {
        try_image(data, size);
        try_words(arena_copy(&input_memory, data, size));
    }
}
