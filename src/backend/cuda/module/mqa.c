/* The steps of latent, sparse and compressed attention. */
#include "backend/cuda/module/pass.h"

enum {
    EXACT_DEAL_BITS = 3, /* a split costs as much as several tiles, and under --exact prompts have them too */
};

/* Gives every processor a block. A tap sees results that are whole. */
static void choose_splits(const pass *p, mqa *work) {
    bool exact = p->self->exact;
    int group = work->heads / work->kv_heads;
    int blocks =
        work->kv_heads * CEIL_DIV(group, MQA_QUERIES) * CEIL_DIV(work->batch.count, work->block_rows);
    int keys = work->window.size ? work->window.size + work->choice.most
                                 : (work->choice.most + 1) * work->choice.run;
    int wanted = exact ? EXACT_SPLITS : MIN(p->self->device.processors / blocks, MQA_MAX_SPLITS);
    work->deal_bits = exact ? EXACT_DEAL_BITS : 0;
    work->splits = p->tap ? 1 : MAX(MIN(wanted, CEIL_DIV(keys, MQA_KEYS << work->deal_bits)), 1);
}

/* The step's launches for some of the batch's rows. */
static mqa_step for_rows(const pass *p, const step *s, int first, int count) {
    const backend *base = &p->self->base;
    mqa_step m = s->multi_query;
    batch_view *view = &m.prepare.batch;
    view->rows = p->tables.rows + first;
    view->pages = p->tables.pages;
    view->first = first;
    view->count = count;
    view->in = p->values[s->source->in] + (size_t)first * view->in_stride;
    view->rope_table += (size_t)first * view->rope_pairs * 2;
    m.index.batch = m.attend.batch = *view;
    if (m.attend.choice.chosen)
        m.attend.choice.chosen +=
            s->source->attention.indexer.top_k ? (size_t)first * m.attend.choice.most : 0;
    m.index.choice = m.attend.choice;
    m.index.keys.stride = m.attend.keys.stride = base->page_bytes;
    for (int i = 0; i < m.prepare.job_count; i++)
        m.prepare.jobs[i].cache.stride = base->page_bytes;
    m.prepare.inputs.stride = m.attend.window.ring.stride = base->state_bytes;
    m.index.has_long_segments = p->rows >= 2 * p->shape.segments;
    int fitting_rows = MQA_QUERIES / (m.attend.heads / m.attend.kv_heads);
    m.attend.block_rows = m.index.has_long_segments && !m.attend.window.size ? MAX(fitting_rows, 1) : 1;
    choose_splits(p, &m.attend);
    m.attend.next_weights = m.value_up.weights;
    m.attend.next_bytes =
        count <= PACKED_ROWS ? m.attend.heads * head_weight_count(&m.value_up) * sizeof(half_bits) : 0;
    return m;
}

/* A grouped matmul takes each run of its input as a row. */
static int groups_of_reader(const pass *p, const step *s) {
    const op *next = s->source + 1, *end = p->self->prog->ops + p->self->prog->op_count;
    return next < end && next->kind == OP_MATMUL && next->in == s->source->out ? MAX(next->matmul.groups, 1)
                                                                               : 1;
}

static void run_rows(pass *p, const step *s, int first, int count) {
    const gpu *on = &p->self->device;
    const op *o = s->source;
    const attention_op *spec = &o->attention;
    mqa_step m = for_rows(p, s, first, count);
    int groups = groups_of_reader(p, s);
    half_bits *operand =
        p->self->operands[o->out] + (size_t)first * groups * operand_stride(o->out_width / groups);
    launch_prepare(on, &m.prepare);
    if (spec->latent.rank)
        launch_absorb(on, &m.attend, &m.key_up, m.key_up.inputs + spec->head_size - spec->latent.rank,
                      p->self->multi_query.queries);
    if (m.index.heads)
        launch_indexer(on, &m.index);
    launch_mqa(on, &m.attend);
    if (!spec->latent.rank) {
        launch_end_heads(on, &m.attend,
                         &(mqa_ending){spec->head_size, spec->gated, operand, groups, m.prepare.inputs});
        return;
    }
    launch_expand(on, &m.attend, &m.value_up, operand);
    if (p->tap && p->tap->see_expert)
        tap_latent(p, s, &m.attend);
}

void run_mqa(pass *p, const step *s) {
    int most = p->self->multi_query.rows;
    for (int first = 0; first < p->rows; first += most)
        run_rows(p, s, first, MIN(most, p->rows - first));
}
