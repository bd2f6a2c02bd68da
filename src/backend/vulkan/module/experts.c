/* The steps that route rows to experts. A shared expert's gate is a router with one expert. */
#include "backend/offload/host_weights.h"
#include "backend/vulkan/module/state.h"

enum {
    LEAST_LISTED_ROUTES = 4, /* for the average expert; with fewer, each route is multiplied alone */
};

_Static_assert(sizeof(host_route) == 8 && EXPERTS_MAX == 1024 && EXPERTS_MAX_USED == 32, "as in common.glsl");

static bool has_router(const op *o) {
    return o->kind == OP_EXPERTS || (o->kind == OP_FFN && o->ffn.share);
}

static void load_share(vulkan_backend *self, step *s) {
    size_t width = (size_t)s->source->in_width;
    tensor *share = backend_memory(self, 1, sizeof *share);
    if (!share)
        return;
    *share = (tensor){.type = TYPE_F32,
                      .dims = {width, 1, 1, 1},
                      .size = width * sizeof(float),
                      .data = s->source->ffn.share};
    s->router = describe_matrix(self, (linear){share, NULL}, 0, 1);
    s->route = (route_job){.experts = 1, .used = 1, .sigmoid = true};
    load_weights(self, &s->router);
}

void load_router(vulkan_backend *self, step *s) {
    const experts_op *e = &s->source->experts;
    if (s->source->kind != OP_EXPERTS) {
        if (has_router(s->source))
            load_share(self, s);
        return;
    }
    s->router = describe_matrix(self, (linear){e->router, e->router_bias}, 0, 1);
    load_weights(self, &s->router);
    s->norm = load_norm(self, &e->router_norm, self->prog->width);
    s->route = (route_job){.experts = s->router.outputs,
                           .used = e->used,
                           .among_used = e->among_used,
                           .sigmoid = e->routing.sigmoid,
                           .groups = e->routing.groups,
                           .groups_used = e->routing.groups_used};
    s->route.selection_bias = load_floats(self, e->routing.selection_bias, (size_t)s->route.experts);
    s->route.scales = load_floats(self, e->scales, (size_t)s->route.experts);
}

/* Each expert may leave one list part full. */
static int most_lists(int routes, int experts, int list_rows) {
    return routes / list_rows + MIN(experts, routes);
}

void load_expert_buffers(vulkan_backend *self) {
    device_queue *q = &self->queue;
    size_t rows = (size_t)self->base.max_rows;
    int experts = 0, used = 0, results = 0, router_input = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        const op *o = s->source;
        if (is_latent(o)) {
            experts = MAX(experts, o->attention.heads);
            used = MAX(used, o->attention.heads);
            results = MAX(results, MAX(o->attention.heads * o->attention.latent.rank, o->out_width));
        }
        if (!has_router(o))
            continue;
        experts = MAX(experts, s->route.experts);
        used = MAX(used, s->route.used);
        results = MAX(results, s->route.used * o->out_width);
        router_input =
            o->kind == OP_EXPERTS && o->experts.router_norm.weight ? self->prog->width : router_input;
    }
    size_t routes = rows * used;
    self->router_input = device_buffer(q, rows * operand_row_bytes(router_input));
    self->scores = device_buffer(q, rows * experts * sizeof(float));
    self->routes = device_buffer(q, routes * sizeof(host_route));
    self->lists = device_buffer(q, (2 * routes + (size_t)experts * (2 + panel_rows_for(self, (int)rows))) *
                                       sizeof(int32_t));
    self->expert_results = device_buffer(q, rows * results * sizeof(float));
}

void choose_experts(pass *p, const step *s) {
    const vulkan_backend *self = p->self;
    address operand = take_operand(p, s->source);
    if (s->norm.weight) {
        norm_job job = s->norm;
        job.from = p->values[SLOT_RESIDUAL];
        operand = job.operand = self->router_input;
        run_norm_job(p, job);
    }
    if (s->source->kind == OP_EXPERTS)
        tap_product(p, &s->router, 1, operand, 1);
    project(p, &s->router, (row_source){0}, operand, self->scores);
    route_job job = s->route;
    job.scores = self->scores;
    job.routes = self->routes;
    DISPATCH(p->queue, (kernel){.code = SHADER_ROUTE}, ((grid){p->rows, 1, 1}), job);
}

row_source list_routes(const pass *p, int used, int experts) {
    int routes = p->rows * used;
    row_source from = {.used = used};
    if (p->self->exact || p->rows <= FEW_ROWS || routes < LEAST_LISTED_ROUTES * experts)
        return from;
    from.list_rows = panel_rows_for(p->self, routes / experts);
    from.list_count = most_lists(routes, experts, from.list_rows);
    list_job job = {p->self->routes, p->self->lists, routes, experts, from.list_rows, from.list_count};
    DISPATCH(p->queue, (kernel){.code = SHADER_LISTS}, ((grid){1, 1, 1}), job);
    return from;
}

void combine_experts(const pass *p, const step *s, address places) {
    const op *o = s->source;
    run_map(p, (map_job){p->self->expert_results, p->values[o->out], .routes = p->self->routes,
                         .places = places, .kind = MAP_COMBINE, .width = o->out_width,
                         .from_stride = o->out_width, .used = s->route.used, .adds = o->add});
}

void run_experts(pass *p, const step *s) {
    choose_experts(p, s);
    run_mlp(p, s, &s->matrices, list_routes(p, s->route.used, s->route.experts), p->self->expert_results,
            false);
    tap_experts(p, s);
    combine_experts(p, s, 0);
}

void run_ffn(pass *p, const step *s, const matrix_set *weights) {
    const op *o = s->source;
    if (!o->ffn.share) {
        run_mlp(p, s, weights, (row_source){0}, p->values[o->out], o->add);
        return;
    }
    choose_experts(p, s);
    run_mlp(p, s, weights, (row_source){0}, p->self->expert_results, false);
    combine_experts(p, s, 0);
}
