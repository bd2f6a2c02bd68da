/* The steps whose matrices are in host memory. The CPU multiplies a matrix that has few rows, and one with
 * many crosses the bus. The GPU caches the experts that are used most, and runs them while the CPU runs the
 * rest. */
#include "backend/offload/expert_cache.h"
#include "backend/vulkan/module/stream.h"
#include "base/system.h"

enum {
    PIECE_BYTES = 128 << 20, /* of the experts that cross the bus together */
    MOST_COPIERS = 8,
    ALIGNMENT = 256,
};

struct offload {
    streamer stream;
    expert_cache *caches; /* one a step */
    int slots;
    address piece, places;
    size_t piece_bytes;
    host_memory operand, routes, results;
    float *inputs;
};

static int index_of(const vulkan_backend *self, const step *s) {
    return (int)(s - self->steps);
}

/* A step's matrices with room for so many experts, side by side from `start`. Returns their bytes. */
static size_t lay_out(matrix_set *set, int count, address start) {
    size_t bytes = 0;
    for (matrix *m = set->parts; m < set->parts + set->count; m++) {
        m->count = count;
        m->weights = start + bytes;
        bytes += ROUND_UP(matrix_bytes(m), ALIGNMENT);
    }
    return bytes;
}

static size_t bytes_of_one(const step *s) {
    matrix_set set = s->matrices;
    return lay_out(&set, 1, 0);
}

static void load_cache(vulkan_backend *self, step *s) {
    expert_cache *cache = &self->offload->caches[index_of(self, s)];
    cache->experts = s->route.experts;
    cache->slots = backend_memory(self, (size_t)cache->experts, sizeof *cache->slots);
    cache->scores = backend_memory(self, (size_t)cache->experts, sizeof *cache->scores);
    for (matrix *m = s->matrices.parts; m < s->matrices.parts + s->matrices.count; m++) {
        m->count = MIN(self->offload->slots, cache->experts);
        m->weights = device_buffer(&self->queue, matrix_bytes(m));
    }
}

void offload_load(vulkan_backend *self, int expert_slots, gpu_needs *needs) {
    device_queue *q = &self->queue;
    offload *off = self->offload = backend_memory(self, 1, sizeof *off);
    if (!off || !(off->caches = backend_memory(self, (size_t)self->prog->op_count, sizeof *off->caches)))
        return;
    size_t rows = (size_t)self->base.max_rows, largest_part = 1;
    int inputs = 0, outputs = 0, used = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        if (!s->is_offloaded)
            continue;
        const op *o = s->source;
        size_t each = bytes_of_one(s);
        inputs = MAX(inputs, o->in_width);
        outputs = MAX(outputs, o->out_width);
        off->piece_bytes = MAX(off->piece_bytes, each);
        if (o->kind != OP_EXPERTS)
            continue;
        used = MAX(used, s->route.used);
        largest_part = MAX(largest_part, each);
        off->piece_bytes = MAX(off->piece_bytes, MIN(each * s->route.experts, PIECE_BYTES));
        /* On unified memory a cached expert would be held twice. */
        needs->slot_bytes += device_is_integrated(q->on) ? 0 : each;
    }
    off->slots = (int)MIN((size_t)expert_slots, q->on->largest_buffer / largest_part);
    for (step *s = self->steps; s < self->steps + self->prog->op_count; s++)
        if (s->is_offloaded && s->source->kind == OP_EXPERTS)
            load_cache(self, s);
    off->stream = (streamer){self, .landing = device_buffer(q, STAGING_BYTES)};
    off->piece = device_buffer(q, off->piece_bytes);
    off->places = device_buffer(q, EXPERTS_MAX * sizeof(int32_t));
    off->operand = host_buffer(q, rows * operand_row_bytes(inputs));
    off->routes = host_buffer(q, rows * used * sizeof(host_route));
    off->results = host_buffer(q, rows * outputs * sizeof(float));
    off->inputs = is_live(q) ? backend_memory(self, rows * inputs, sizeof(float)) : NULL;
}

/* The piece's matrices, and how many experts they have room for. */
static int take_piece(const vulkan_backend *self, const step *s, matrix_set *piece) {
    int most = s->source->kind == OP_EXPERTS ? s->route.experts : 1;
    int count = (int)MIN(self->offload->piece_bytes / MAX(bytes_of_one(s), 1), (size_t)most);
    *piece = s->matrices;
    lay_out(piece, count, self->offload->piece);
    return count;
}

/* From the host's memory to the device's layout. The first try also compiles the shader. */
static double measure_bus(vulkan_backend *self) {
    const step *s = self->steps;
    while (!s->is_offloaded)
        s++;
    matrix_set piece;
    int count = take_piece(self, s, &piece);
    double best = 1;
    for (int try = 0; try < 2; try++) {
        double start = system_seconds();
        for (int expert = 0; expert < count; expert++)
            stream_matrices(&self->offload->stream, index_of(self, s), expert, &piece, expert);
        stream_flush(&self->offload->stream);
        queue_finish(&self->queue, NULL);
        double seconds = system_seconds() - start;
        best = MAX(best, (double)(count * bytes_of_one(s)) / MAX(seconds, 1e-7));
    }
    return best;
}

bool offload_start(vulkan_backend *self, error *err) {
    offload *off = self->offload;
    host_weights *host = self->host;
    off->stream.copiers = pool_create(MIN(host->threads, MOST_COPIERS), err);
    if (!off->stream.copiers)
        return false;
    size_t cached = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        expert_cache *cache = &off->caches[index_of(self, s)];
        expert_cache_reset(cache, off->slots);
        for (int expert = 0; expert < MIN(off->slots, cache->experts); expert++, cached += bytes_of_one(s))
            stream_matrices(&off->stream, index_of(self, s), expert, &s->matrices, expert);
    }
    stream_flush(&off->stream);
    if (queue_finish(&self->queue, NULL) && host->rates.bus == 0)
        host->rates.bus = measure_bus(self);
    self->base.weight_bytes += host->weight_bytes;
    self->base.stream_seconds =
        (double)(host->weight_bytes - MIN(cached, host->weight_bytes)) / host->rates.bus;
    return queue_finish(&self->queue, err);
}

void offload_destroy(offload *off) {
    if (off)
        pool_destroy(off->stream.copiers);
}

/* The host's threads either multiply or copy, so each matrix goes the way that is quicker for it alone. Only
 * the GPU gives the bits that --exact promises, and shows a tap its hidden values. */
static bool crosses_the_bus(const pass *p, int rows) {
    const offload_rates *rates = &p->self->host->rates;
    return p->self->exact || p->work->tap || rates->bus * MAX(1 / rates->read, rows / rates->multiply) > 1;
}

/* Brings the op's input, and any routes, to the host. */
static bool fetch_inputs(pass *p, const op *o, int used) {
    const offload *off = p->self->offload;
    address operand = take_operand(p, o);
    queue_copy(p->queue, off->operand.on_device, operand, p->rows * operand_row_bytes(o->in_width));
    queue_beside(p->queue);
    queue_copy(p->queue, off->routes.on_device, p->self->routes, (size_t)p->rows * used * sizeof(host_route));
    return queue_finish(p->queue, NULL);
}

/* The CPU takes the experts whose place is negative. */
static void run_on_cpu(const pass *p, const step *s, const int32_t *places, bool adds) {
    const offload *off = p->self->offload;
    const op *o = s->source;
    host_weights *host = p->self->host;
    widen_operand(off->operand.at, p->rows, o->in_width, off->inputs);
    for (int row = 0; row < p->rows; row += host->max_rows) {
        host_job job = {.op = index_of(p->self, s),
                        .rows = MIN(host->max_rows, p->rows - row),
                        .in = off->inputs + (size_t)row * o->in_width,
                        .out = (float *)off->results.at + (size_t)row * o->out_width,
                        .routes = places ? (host_route *)off->routes.at + (size_t)row * s->route.used : NULL,
                        .places = places};
        host->multiply(host, &job);
    }
    bool is_matmul = o->kind == OP_MATMUL;
    int width = is_matmul ? 0 : o->out_width, column = is_matmul ? o->matmul.column : 0;
    for (int i = 0; is_matmul && i < s->matrices.count; i++)
        width += s->matrices.parts[i].outputs;
    run_map(p,
            (map_job){off->results.on_device, p->values[o->out] + column * sizeof(float), .kind = MAP_COPY,
                      .width = width, .from_stride = o->out_width, .to_stride = o->out_width, .adds = adds});
}

static void run_dense(pass *p, const step *s) {
    const op *o = s->source;
    if (!crosses_the_bus(p, p->rows)) {
        if (fetch_inputs(p, o, 0))
            run_on_cpu(p, s, NULL, o->add);
        return;
    }
    matrix_set piece;
    take_piece(p->self, s, &piece);
    stream_matrices(&p->self->offload->stream, index_of(p->self, s), 0, &piece, 0);
    stream_flush(&p->self->offload->stream);
    (o->kind == OP_FFN ? run_ffn : run_matmul)(p, s, &piece);
}

/* The routes of one step, and where their experts run. */
typedef struct division {
    const step *layer;
    row_source rows;
    int32_t loads[EXPERTS_MAX];
    int32_t on_gpu[EXPERTS_MAX]; /* not negative for those that the GPU has taken */
    int gpu_routes;
} division;

static address send_places(const pass *p, const division *d, const int32_t *places) {
    queue_write(p->queue, p->self->offload->places, places, (size_t)d->layer->route.experts * sizeof *places);
    return p->self->offload->places;
}

static void run_placed(pass *p, division *d, const matrix_set *weights, const int32_t *places) {
    int routes = 0;
    for (int expert = 0; expert < d->layer->route.experts; expert++) {
        routes += places[expert] >= 0 ? d->loads[expert] : 0;
        d->on_gpu[expert] = MAX(d->on_gpu[expert], places[expert]);
    }
    if (!routes)
        return;
    d->gpu_routes += routes;
    d->rows.places = send_places(p, d, places);
    run_mlp(p, d->layer, weights, d->rows, p->self->expert_results, false);
}

static void run_streamed(pass *p, division *d) {
    streamer *stream = &p->self->offload->stream;
    matrix_set piece;
    int experts = d->layer->route.experts, room = take_piece(p->self, d->layer, &piece);
    for (int expert = 0; expert < experts;) {
        int32_t places[EXPERTS_MAX];
        memset(places, -1, sizeof places);
        for (int count = 0; expert < experts && count < room; expert++) {
            if (!d->loads[expert] || d->on_gpu[expert] >= 0 || !crosses_the_bus(p, d->loads[expert]))
                continue;
            places[expert] = count++;
            stream_matrices(stream, index_of(p->self, d->layer), expert, &piece, places[expert]);
        }
        stream_flush(stream);
        run_placed(p, d, &piece, places);
    }
}

/* A fill crosses the bus while the CPU works. */
static void update_cache(const pass *p, const step *s, expert_cache *cache) {
    offload *off = p->self->offload;
    int hits = expert_cache_use(cache, off->routes.at, p->rows, s->route.used);
    if (p->rows <= FEW_ROWS) {
        p->self->base.experts.uses += (uint64_t)p->rows * s->route.used;
        p->self->base.experts.hits += (uint64_t)hits;
    }
    expert_fill fill;
    for (int fills = 0; fills < p->rows && expert_cache_evict(cache, &fill); fills++) {
        stream_matrices(&off->stream, index_of(p->self, s), fill.expert, &s->matrices, fill.slot);
        expert_cache_arrive(cache, fill);
        stream_flush(&off->stream);
    }
}

static void run_divided(pass *p, const step *s) {
    offload *off = p->self->offload;
    expert_cache *cache = &off->caches[index_of(p->self, s)];
    choose_experts(p, s);
    if (!p->rows || !fetch_inputs(p, s->source, s->route.used))
        return;
    const host_route *routes = off->routes.at;
    int count = p->rows * s->route.used;
    division d = {s, .rows = list_routes(p, s->route.used, s->route.experts)};
    memset(d.on_gpu, -1, sizeof d.on_gpu);
    for (int i = 0; i < count; i++)
        d.loads[routes[i].expert]++;
    run_placed(p, &d, &s->matrices, cache->slots);
    run_streamed(p, &d);
    tap_experts(p, s);
    if (d.gpu_routes)
        combine_experts(p, s, d.gpu_routes < count ? send_places(p, &d, d.on_gpu) : 0);
    if (d.gpu_routes < count)
        queue_submit(p->queue);
    update_cache(p, s, cache);
    if (d.gpu_routes < count)
        run_on_cpu(p, s, d.on_gpu, d.gpu_routes || s->source->add);
}

void run_offloaded(pass *p, const step *s) {
    (s->source->kind == OP_EXPERTS ? run_divided : run_dense)(p, s);
}
