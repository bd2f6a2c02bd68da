/* LoRA adapters: loads their factors, and runs them beside the products that they change. */
#include <stdlib.h>

#include "backend/cuda/module/pass.h"
#include "backend/op_weights.h"
#include "base/half.h"

/* `change` has the part's rows of b. */
static lora_factors upload_factors(cuda_backend *self, const low_rank *change, const packed_matrix *part) {
    int ranks = ROUND_UP(change->rank, LORA_RANKS), inputs = operand_stride(part->inputs),
        outputs = ROUND_UP(part->outputs, LORA_WARP_SPAN);
    size_t a_count = (size_t)ranks * inputs, b_count = (size_t)ranks * outputs;
    half_bits *a = calloc(a_count + b_count, sizeof *a);
    if (!a) {
        note(self, cudaErrorMemoryAllocation);
        return (lora_factors){0};
    }
    half_bits *b = a + a_count;
    for (int rank = 0; !self->counting && rank < change->rank; rank++) {
        for (int i = 0; i < part->inputs; i++)
            a[lora_a_place(inputs, rank, i)] = f32_to_f16(change->a[(size_t)rank * part->inputs + i]);
        for (int i = 0; i < part->outputs; i++)
            b[lora_b_place(outputs, rank, i)] = f32_to_f16(change->b[(size_t)i * change->rank + rank]);
    }
    size_t bytes = (a_count + b_count) * sizeof *a;
    lora_factors factors = {upload_bytes(self, a, bytes), ranks, (int)bytes};
    free(a);
    return factors;
}

/* Fills the part's place in each adapter's factors, and returns the most ranks. */
static int load_part(cuda_backend *self, const projection *weights, int index, lora_factors *factors) {
    const tensor *source = weights->sources[index];
    const packed_matrix *part = &weights->work.parts[index];
    int ranks = 0;
    for (int i = 0; source && i < self->prog->adapter_count; i++) {
        const low_rank *found = adapter_change(&self->prog->adapters[i], source);
        if (!found)
            continue;
        low_rank change = *found;
        if ((size_t)part->outputs < source->dims[1]) /* gate and up in one tensor */
            change.b += (size_t)part->column * change.rank;
        lora_factors *mine = &factors[(i + 1) * MATMUL_MAX_PARTS + index];
        *mine = upload_factors(self, &change, part);
        ranks = MAX(ranks, mine->ranks);
    }
    return ranks;
}

static lora_site load_site(cuda_backend *self, const projection *weights) {
    const product *work = &weights->work;
    size_t count = ((size_t)self->prog->adapter_count + 1) * MATMUL_MAX_PARTS;
    lora_factors *factors = calloc(count, sizeof *factors);
    lora_site site = {.inputs = work->parts[0].inputs, .part_count = work->part_count};
    note(self, factors ? cudaSuccess : cudaErrorMemoryAllocation);
    for (int i = 0; factors && i < work->part_count; i++) {
        site.parts[i] = (lora_part){work->parts[i].outputs, work->parts[i].column,
                                    load_part(self, weights, i, factors), site.ranks};
        site.ranks += site.parts[i].ranks;
    }
    if (site.ranks) {
        site.factors = upload_bytes(self, factors, count * sizeof *factors);
        site.number = ++self->lora.site_count;
    }
    free(factors);
    return site;
}

void load_adapters(cuda_backend *self) {
    lora_memory *memory = &self->lora;
    *memory = (lora_memory){.adapter_count = self->prog->adapter_count};
    if (!memory->adapter_count)
        return;
    size_t rows = (size_t)self->base.max_rows, addends = 0;
    lora_site *last = NULL;
    for (step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        for (projection *p = s->projections; p < s->projections + STEP_PROJECTIONS; p++) {
            p->lora = load_site(self, p);
            if (!p->lora.ranks)
                continue;
            if (last)
                last->following = p->lora.factors;
            last = &p->lora;
            memory->term_count = MAX(memory->term_count, rows * lora_terms(&p->lora));
            if (p->work.end == END_ACTIVATE)
                addends = MAX(addends, (size_t)p->outputs);
        }
    }
    memory->groups = zeroed_buffer(self, rows * sizeof *memory->groups);
    memory->terms = zeroed_buffer(self, memory->term_count * sizeof *memory->terms);
    memory->epoch = zeroed_buffer(self, sizeof *memory->epoch);
    self->addends = values_buffer(self, self->base.max_rows, addends);
}

static void adapt(pass *p, const lora_job *job) {
    gpu on = p->self->device;
    if (p->grouped_rows != p->rows) {
        launch_lora_groups(&on, &p->self->lora,
                           p->rows < p->shape.rows ? p->tables.output_adapters : p->tables.adapters, p->rows);
        p->grouped_rows = p->rows;
        on.overlaps = false;
    }
    launch_lora(&on, &p->self->lora, job);
}

/* The kernels for few rows let the next one start only once their operand is complete. */
static void adapt_after(pass *p, const projection *plain, product_input input, lora_job *job) {
    job->adds = true;
    job->early = p->rows <= ADAPTED_BANDED_ROWS;
    if (input.before.in && job->early) {
        launch_norm(&p->self->device, &input.before, p->rows);
        input.before.in = NULL;
    }
    project(p, plain, input, job->out);
    adapt(p, job);
}

/* An activation needs the adapters' terms beforehand. Any other product gets them afterwards, so that they
 * are computed while it ends. */
void project_adapted(pass *p, const projection *weights, product_input input, void *out) {
    const gpu *on = &p->self->device;
    projection plain = *weights;
    product work = weights->work;
    plain.lora = (lora_site){0};
    work.rows = p->rows;
    work.operand = input.operand;
    work.out = out;
    if (takes_wgmma(p, weights) && !p->tap && !weights->rotation.block)
        choose_wgmma(p, &work);
    lora_job job = {.site = weights->lora,
                    .rows = p->rows,
                    .operand = input.operand,
                    .is_staged = work.input_is_staged,
                    .scale = work.scale,
                    .out = out,
                    .out_stride = work.out_stride};
    if (work.end != END_ACTIVATE) {
        adapt_after(p, &plain, input, &job);
        return;
    }
    plain.work.addends = work.addends = job.out = p->self->addends;
    plain.work.addend_stride = work.addend_stride = job.out_stride = weights->outputs;
    if (takes_blas(p, weights)) {
        job.out = p->self->gate_and_up;
        job.stores_halves = true;
        job.scale /= HIDDEN_SCALE;
    }
    if (work.scratch)
        launch_stage(on, &work, input.before.in ? &input.before : NULL);
    else if (input.before.in)
        launch_norm(on, &input.before, p->rows);
    adapt(p, &job);
    if (work.scratch) {
        work.operand = work.scratch;
        work.input_is_staged = true;
        launch_wgmma(on, &work, NULL);
    } else {
        project(p, &plain, (product_input){.operand = input.operand}, out);
    }
}
