#include "calibrate/refine.h"

#include <math.h>
#include <string.h>

#include "base/half.h"
#include "base/report.h"
#include "calibrate/backward.h"
#include "calibrate/divergence.h"

/* The first step's size, in the logarithm of a factor: for a block, as a fraction of its type's relative
 * error, and for a norm, of the square root of the model's KL. It falls to nothing by the last step. */
#define BLOCK_RATE 0.01f
#define NORM_RATE 0.004f
#define MOMENTUM 0.7f
#define SQUARES_MOMENTUM 0.95f
/* Below this KL, rounding has left too little that is systematic to be worth the time. */
#define LEAST_KL 0.05

enum {
    MOST_STEPS = 24, /* in the one pass over the text */
    TASK_BLOCKS = 1 << 13,
};

/* The logarithm of a factor, and Adam's two moments of its gradient. */
typedef struct parameter {
    float value, mean, square;
} parameter;

typedef struct tuned_block {
    parameter gain;
    uint16_t units[2]; /* d and dmin as they were rounded */
} tuned_block;

typedef struct refiner {
    rounded_model *rounded;
    const cut_model *model;
    calibration_text text;
    compute *on;
    tuned_block **blocks; /* for each of the source's tensors, or NULL */
    parameter **norms;    /* for each tuned norm */
    float norm_rate;
    int step, steps;
    sublayer_run teacher;
    device_arena mem;
} refiner;

/* What one step does to all the parameters that have the same rate. */
typedef struct adam_step {
    float rate, squares_correction, momentum;
} adam_step;

static adam_step step_at(const refiner *r, float rate) {
    float left = 1 - (float)r->step / (float)r->steps, count = (float)r->step + 1;
    return (adam_step){rate * left / (1 - powf(MOMENTUM, count)), 1 / (1 - powf(SQUARES_MOMENTUM, count)),
                       MOMENTUM};
}

/* Returns the new factor. */
static float descend(parameter *p, float gradient, adam_step step) {
    p->mean += (1 - step.momentum) * (gradient - p->mean);
    p->square += (1 - SQUARES_MOMENTUM) * (gradient * gradient - p->square);
    if (p->square > 0 && isfinite(p->square))
        p->value -= step.rate * p->mean / sqrtf(p->square * step.squares_correction);
    return expf(p->value);
}

typedef enum block_action {
    BLOCKS_REMEMBER,
    BLOCKS_DESCEND,
    BLOCKS_RESTORE,
} block_action;

typedef struct block_loop {
    block_action action;
    const tensor *planned;
    uint8_t *data;
    tuned_block *blocks;
    const float *gradients;
    adam_step step;
} block_loop;

static size_t count_blocks(const tensor *t) {
    return t->size / (size_t)type_layout_of(t->type)->block_bytes;
}

static void visit_blocks(void *context, size_t task, int worker) {
    (void)worker;
    const block_loop *loop = context;
    tensor_type type = loop->planned->type;
    size_t bytes = (size_t)type_layout_of(type)->block_bytes, units = quant_grid(type)->has_offsets ? 2 : 1;
    uint8_t *first = loop->data + quant_unit_offset(type);
    for (size_t i = task * TASK_BLOCKS, end = MIN(i + TASK_BLOCKS, count_blocks(loop->planned)); i < end;
         i++) {
        tuned_block *block = &loop->blocks[i];
        if (loop->action == BLOCKS_REMEMBER)
            block->gain = (parameter){0};
        float factor =
            loop->action == BLOCKS_DESCEND ? descend(&block->gain, loop->gradients[i], loop->step) : 1;
        for (size_t k = 0; k < units; k++) {
            uint8_t *stored = first + i * bytes + k * sizeof(uint16_t);
            if (loop->action == BLOCKS_REMEMBER)
                memcpy(&block->units[k], stored, sizeof(uint16_t));
            uint16_t unit = f32_to_f16(f16_to_f32(block->units[k]) * factor);
            memcpy(stored, &unit, sizeof unit);
        }
    }
}

/* A block's relative error is about 1.6 / 2^bits. */
static void act_on_blocks(refiner *r, size_t index, block_action action, const float *gradients) {
    const tensor *t = &r->rounded->weights.planned[index];
    const type_layout *layout = type_layout_of(t->type);
    float rate = BLOCK_RATE * 1.6f * exp2f(-8.0f * (float)layout->block_bytes / (float)layout->block_values);
    block_loop loop = {action,           t,         r->rounded->weights.blocks[index],
                       r->blocks[index], gradients, step_at(r, rate)};
    if (loop.blocks)
        pool_run(r->on->workers, CEIL_DIV(count_blocks(t), TASK_BLOCKS), visit_blocks, &loop);
}

static const tensor *find_norm(const cut_model *m, const float *weight) {
    const gguf *file = m->model->file;
    for (const tensor *t = file->tensors; weight && t < file->tensors + file->tensor_count; t++)
        if (t->data == weight)
            return t;
    return NULL;
}

size_t refine_norm_tensor(const cut_model *m, const tuned_norm *tuned) {
    return (size_t)(find_norm(m, tuned->original) - m->model->file->tensors);
}

/* A norm whose weights the program has scaled, or made up, is no tensor's, and stays as it is. */
static void tune_norm(refiner *r, const norm *how) {
    const tensor *t = find_norm(r->model, how->weight);
    weight_set *weights = &r->rounded->weights;
    if (!t || weights->planned[t - r->model->model->file->tensors].type != TYPE_F32)
        return;
    size_t count = t->dims[0] * tensor_rows(t);
    tuned_norm next = {how->weight, HOST_NEW(&r->rounded->mem, float, count),
                       HOST_NEW(&r->rounded->mem, float, count), count};
    r->norms[weights->norms.count] = HOST_NEW(&r->mem, parameter, count);
    if (next.values && compute_note(r->on, array_push(&weights->norms, next), NULL))
        memcpy(next.values, next.original, count * sizeof(float));
}

/* The embedding's rows get too few gradients to be tuned, and the head is too costly. */
static void choose_parameters(refiner *r) {
    const cut_model *m = r->model;
    r->blocks = HOST_NEW(&r->mem, tuned_block *, m->src->tensors.count);
    r->norms = HOST_NEW(&r->mem, parameter *, (m->sublayers.count * SUBLAYER_MAX_OPS * 2));
    for (const sublayer *s = m->sublayers.items + 1;
         !r->on->failed && s < m->sublayers.items + m->sublayers.count; s++) {
        for (const op *o = s->ops; o < s->ops + s->op_count; o++) {
            if (o->kind == OP_NORM)
                tune_norm(r, &o->norm);
            if (o->kind == OP_ATTENTION) {
                tune_norm(r, &o->attention.query_norm);
                tune_norm(r, &o->attention.key_norm);
            }
        }
        for (int weight = 0; !cut_is_head(m, s) && weight < s->weight_count; weight++) {
            size_t index = s->weights[weight];
            if (!r->rounded->is_fitted[index])
                continue;
            r->blocks[index] =
                spill_take(&r->mem, count_blocks(&r->rounded->weights.planned[index]) * sizeof(tuned_block));
            act_on_blocks(r, index, BLOCKS_REMEMBER, NULL);
        }
    }
}

static void descend_norms(refiner *r) {
    const weight_set *weights = &r->rounded->weights;
    adam_step step = step_at(r, r->norm_rate);
    for (size_t i = 0; i < weights->norms.count; i++) {
        const tuned_norm *n = &weights->norms.items[i];
        for (size_t j = 0; j < n->count; j++) {
            n->values[j] = n->original[j] * descend(&r->norms[i][j], n->gradient[j] * n->values[j], step);
            n->gradient[j] = 0;
        }
    }
}

/* `teacher` has the rows that the pass has. */
static void descend_sublayer(refiner *r, backward_pass *pass, size_t index, activations teacher,
                             text_rows rows) {
    sublayer_run run;
    backward_enter(pass, index, &run);
    const sublayer *s = run.sublayer;
    for (int weight = 0; weight < s->weight_count; weight++)
        if (r->blocks[s->weights[weight]])
            run.weights.gain_gradients[weight] =
                matrix_zeros(&run.mem, tensor_rows(&run.weights.tensors[weight]),
                             count_blocks(&run.weights.tensors[weight]) /
                                 tensor_rows(&run.weights.tensors[weight]))
                    .values;
    for (text_rows chunk = {0}; sublayer_next_batch(&run, rows, &chunk);) {
        variable out = sublayer_apply(&run, pass->in, chunk);
        if (cut_is_head(r->model, s)) {
            matrix_view wanted = sublayer_apply(&r->teacher, teacher, chunk).value,
                        kl = matrix_new(&run.pass.tape.mem, chunk.count, 1);
            ALGEBRA_MAP(r->on, divergence, wanted, 0, kl, wanted, out.value, gradient_of(out), 1);
            tape_clear(&r->teacher.pass.tape);
        }
        sublayer_back(&run, pass->gradients, chunk);
    }
    for (int weight = 0; weight < s->weight_count; weight++) {
        float *on_device = run.weights.gain_gradients[weight];
        const float *gradients =
            on_device ? matrix_read(&run.mem, dense(on_device, 1, count_blocks(&run.weights.tensors[weight])))
                      : NULL;
        if (gradients && !r->on->failed)
            act_on_blocks(r, s->weights[weight], BLOCKS_DESCEND, gradients);
    }
    sublayer_close(&run);
}

/* The corpus comes before the varied text, so the order is mixed. */
static size_t *shuffle(refiner *r, size_t count) {
    size_t *order = HOST_NEW(&r->mem, size_t, count);
    uint64_t seed = 1;
    for (size_t i = 0; order && i < count; i++) {
        size_t other = random_next(&seed) % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

static bool train(refiner *r, error *err) {
    const cut_model *m = r->model;
    size_t fitted = (size_t)r->text.fitted, each = CEIL_DIV(fitted, MOST_STEPS), length = m->length;
    size_t *order = shuffle(r, fitted), values = length * m->width;
    int32_t *tokens = HOST_NEW(&r->mem, int32_t, (each * length));
    activations teacher = {tokens, .residual = stash_take(&r->mem, each * values * sizeof(float))};
    backward_pass pass;
    backward_open(&pass, m, &r->rounded->weights, each * length);
    r->steps = (int)CEIL_DIV(fitted, each);
    progress shown = {.label = "refining", .unit = "tokens", .total = (size_t)r->steps * each * length};
    bool ok = compute_check(r->on, err) && progress_set(&shown, 0, err);
    for (r->step = 0; ok && r->step < r->steps; r->step++) {
        for (size_t i = 0; i < each; i++) {
            size_t sequence = order[((size_t)r->step * each + i) % fitted];
            memcpy(tokens + i * length, r->text.tokens + sequence * length, length * sizeof *tokens);
            compute_copy(r->on, teacher.residual + i * values,
                         r->rounded->teacher.residual + sequence * values, values * sizeof(float));
        }
        backward_begin(&pass, tokens, m->sublayers.count - 1);
        for (size_t index = m->sublayers.count; !r->on->failed && --index > 0;)
            descend_sublayer(r, &pass, index, teacher, pass.rows);
        ok = compute_check(r->on, err) && progress_set(&shown, shown.done + each * length, err);
        if (ok)
            descend_norms(r);
    }
    progress_end(&shown);
    backward_close(&pass);
    return ok;
}

static void measure(refiner *r, float *divergences) {
    const cut_model *m = r->model;
    const text_rows held_out = held_out_rows(r->text);
    activations rows = activations_new(m, r->text.tokens, held_out, &r->mem);
    for (size_t i = 0; i < m->sublayers.count; i++) {
        sublayer_run run;
        sublayer_open(&run, m, i, &r->rounded->weights);
        if (cut_is_head(m, run.sublayer))
            divergence_measure((prediction){&r->teacher, r->rounded->teacher, NULL},
                               &(prediction){&run, rows, divergences}, 1, r->text);
        else
            sublayer_advance(&run, rows, rows.residual, held_out);
        sublayer_close(&run);
    }
}

static bool wins_on_every_kind(const float *refined, const float *before, const refine_job *job) {
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++) {
        kl_estimate change = divergence_of_kind(refined, before, job->counts, job->text, kind);
        if (change.count && !(change.mean < 0))
            return false;
    }
    return true;
}

static double mean_kl(const rounded_model *rounded, const refine_job *job) {
    size_t counted = 0;
    double sum = 0;
    for (size_t row = 0; row < held_out_rows(job->text).count; row++) {
        counted += job->counts[row];
        sum += job->counts[row] ? rounded->divergences[row] : 0;
    }
    return sum / (double)MAX(counted, 1);
}

bool refine(rounded_model *rounded, const refine_job *job, bool *was_kept, error *err) {
    const cut_model *m = job->model;
    double kl = mean_kl(rounded, job);
    *was_kept = false;
    if (kl < LEAST_KL)
        return true;
    refiner r = {rounded, m, job->text, m->on, .steps = 1, .mem.on = m->on};
    /* A power of two, so that the held-out text leaves hardly a trace in the file. */
    r.norm_rate = NORM_RATE * exp2f(roundf(log2f((float)kl) / 2));
    float *divergences = HOST_NEW(&rounded->mem, float, held_out_rows(job->text).count);
    choose_parameters(&r);
    sublayer_open(&r.teacher, m, m->sublayers.count - 1, NULL);
    bool ok = train(&r, err);
    if (ok)
        measure(&r, divergences);
    ok = ok && compute_check(r.on, err);
    *was_kept = ok && wins_on_every_kind(divergences, rounded->divergences, job);
    if (*was_kept)
        rounded->divergences = divergences;
    else
        rounded->weights.norms.count = 0;
    for (size_t i = 0; ok && !*was_kept && i < m->src->tensors.count; i++)
        act_on_blocks(&r, i, BLOCKS_RESTORE, NULL);
    sublayer_close(&r.teacher);
    device_arena_free(&r.mem);
    return ok;
}
