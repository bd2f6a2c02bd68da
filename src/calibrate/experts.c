#include "calibrate/experts.h"

#include "calibrate/gptq.h"

/* An expert with fewer than ROWS_A_COLUMN rows for each column of its input gets stand-ins to make up the
 * number: rows from all over the text, put through it as if they had been routed there. Each counts for
 * STAND_IN_WEIGHT of a real one, so they decide for an expert that was never reached, and fade as it is. */
#define STAND_IN_WEIGHT 0.25

enum {
    ROWS_A_COLUMN = 2,
};

typedef struct rounder {
    const experts_job *job;
    const sublayer *sublayer;
    const experts_op *spec; /* with the source's weights */
    size_t rows, used;
    matrix_view inputs[2]; /* of the experts, in each model */
    int32_t *experts;      /* [row][rank], like the weights */
    float *weights, stand_in_weight;
    /* The current expert's samples. */
    size_t expert, count;
    int32_t *sample_rows;
    float *sample_weights;
    device_arena mem;
} rounder;

static tensor_sensitivity *measured(const rounder *r, int weight) {
    return &r->job->measured->tensors[r->sublayer->weights[weight]];
}

static void note_routes(rounder *r, sublayer_run *run, text_rows chunk) {
    const routes *routed = &run->pass.routed;
    const float *all = matrix_read(&run->pass.tape.mem, routed->weights),
                *of_tokens = measured(r, r->sublayer->routed.first)->token_weights;
    for (size_t i = 0, at = chunk.first * r->used; !r->mem.on->failed && i < chunk.count * r->used;
         i++, at++) {
        float routing_weight = all[i / r->used * routed->weights.columns + (size_t)routed->experts[i]];
        r->experts[at] = routed->experts[i];
        r->weights[at] = routing_weight * routing_weight * of_tokens[at / r->used];
        r->job->counts[routed->experts[i]]++;
    }
}

static void observe(rounder *r, int version) {
    sublayer_run *run = r->job->runs[version];
    run->pass.until_routes = true;
    for (text_rows chunk = {0}; sublayer_next_batch(run, r->job->fitted, &chunk);) {
        sublayer_apply(run, r->job->rows[version], chunk);
        algebra_set(r->mem.on, rows_of(r->inputs[version], chunk.first, chunk.count), 1,
                    run->pass.routed.input.value, NO_MATRIX);
        if (version == ROUNDED)
            note_routes(r, run, chunk);
    }
    run->pass.until_routes = false;
    tape_clear(&run->pass.tape);
}

static void add_sample(rounder *r, size_t row, float weight) {
    r->sample_rows[r->count] = (int32_t)row;
    r->sample_weights[r->count++] = weight;
}

static void choose_samples(rounder *r) {
    r->count = 0;
    for (size_t i = 0; i < r->rows * r->used; i++)
        if ((size_t)r->experts[i] == r->expert && !routes_repeat(r->experts, i, r->used))
            add_sample(r, i / r->used, r->weights[i]);
    size_t wanted = MIN(ROWS_A_COLUMN * MAX(r->spec->down->dims[0], r->spec->down->dims[1]), r->rows);
    size_t missing = wanted - MIN(r->count, wanted), start = mix64(r->expert) % r->rows;
    for (size_t i = 0; i < missing; i++)
        add_sample(r, (start + i * r->rows / missing) % r->rows, r->stand_in_weight);
}

/* The weight as the rounded model has it, which for the expert's gate and up is in host memory by now. */
static tensor as_rounded(const rounder *r, const tensor *exact) {
    int weight = tape_find_weight(&r->job->runs[EXACT]->pass.tape, exact);
    if (weight < 0)
        return *exact;
    tensor t = r->job->runs[ROUNDED]->weights.tensors[weight];
    size_t index = r->sublayer->weights[weight];
    if (r->job->is_fitted[index])
        cut_point_tensor(&t, r->job->out->planned[index].type, r->job->out->blocks[index]);
    return t;
}

/* Of what the samples give the expert's gate and up, or else its down. */
static void gather_hessian(rounder *r, bool of_down, hessian *H) {
    tape *t = &r->job->runs[EXACT]->pass.tape;
    tensor gate = as_rounded(r, r->spec->gate), up = as_rounded(r, r->spec->up);
    experts_op specs[2] = {*r->spec, *r->spec};
    specs[ROUNDED].gate = &gate;
    specs[ROUNDED].up = r->spec->gate == r->spec->up ? &gate : &up;
    t->precise = false;
    for (size_t most = r->mem.on->device->batch_rows, at = 0; at < r->count; at += most, tape_clear(t)) {
        size_t count = MIN(most, r->count - at);
        const int32_t *rows = device_upload(&t->mem, r->sample_rows + at, count * sizeof *rows);
        variable x[2];
        for (int version = EXACT; version <= ROUNDED; version++) {
            x[version] = tape_gather(t, constant(r->inputs[version]), rows, count);
            if (of_down)
                x[version] = forward_expert_hidden(t, &specs[version], r->expert, x[version]);
        }
        algebra_add(r->mem.on, x[EXACT].value, -1, x[ROUNDED].value, NO_MATRIX);
        hessian_add(H, x[ROUNDED].value, r->sample_weights + at, x[EXACT].value);
    }
}

/* Rounds the expert's part of the weights from `first` up to `end`, which have the same input. */
static void round_readers(rounder *r, int first, int end) {
    const sublayer_run *exact = r->job->runs[EXACT];
    hessian H = {0};
    error why;
    for (int weight = first; !r->mem.on->failed && weight < end; weight++) {
        const tensor *t = &exact->weights.tensors[weight];
        size_t index = r->sublayer->weights[weight];
        if (!r->job->is_fitted[index])
            continue;
        bool ok = true;
        if (!H.values.rows) {
            hessian_open(&H, r->mem.on, t->dims[0], t->dims[0]);
            gather_hessian(r, end == r->sublayer->routed.end, &H);
            ok = hessian_damp(&H, &why) && hessian_regress(&H, &why);
        }
        gptq_job job = {&exact->pass.tape,
                        t,
                        r->expert,
                        &H,
                        true,
                        &measured(r, weight)->feedback,
                        r->job->out->planned[index].type};
        uint8_t *blocks = (uint8_t *)r->job->out->blocks[index] +
                          r->expert * t->dims[1] * type_row_bytes(job.type, t->dims[0]);
        sublayer_note(exact, weight, ok && gptq_quantize(&job, blocks, &why), &why);
    }
    hessian_close(&H);
}

void experts_round(const experts_job *job) {
    const sublayer_run *exact = job->runs[EXACT];
    const sublayer_input routed = exact->sublayer->routed;
    rounder r = {job, exact->sublayer, &exact->ops[exact->sublayer->routed_op].experts, job->fitted.count,
                 .mem.on = exact->mem.on};
    r.used = (size_t)r.spec->used;
    size_t route_count = r.rows * r.used;
    r.experts = HOST_NEW(&r.mem, int32_t, route_count);
    r.weights = HOST_NEW(&r.mem, float, route_count);
    r.sample_rows = HOST_NEW(&r.mem, int32_t, route_count + r.rows);
    r.sample_weights = HOST_NEW(&r.mem, float, route_count + r.rows);
    for (int version = EXACT; version <= ROUNDED; version++) {
        r.inputs[version] = matrix_new(&r.mem, r.rows, r.spec->gate->dims[0]);
        observe(&r, version);
    }
    double sum = 0;
    for (size_t i = 0; r.weights && i < route_count; i++)
        sum += r.weights[i];
    r.stand_in_weight = (float)(STAND_IN_WEIGHT * sum / (double)route_count);
    for (; r.weights && !r.mem.on->failed && r.expert < r.spec->down->dims[2]; r.expert++) {
        choose_samples(&r);
        round_readers(&r, routed.first, routed.end - 1);
        round_readers(&r, routed.end - 1, routed.end);
    }
    device_arena_free(&r.mem);
}
