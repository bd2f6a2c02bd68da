#include "server/metrics.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/util.h"

static const double bucket_limits[] = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300};

typedef struct histogram {
    uint64_t at_most[COUNT_OF(bucket_limits)], count;
    double sum;
} histogram;

typedef struct request_count {
    const char *route;
    int status;
    uint64_t count;
} request_count;

struct metrics {
    pthread_mutex_t lock;
    ARRAY(request_count) requests;
    histogram first_token, duration;
};

metrics *metrics_create(error *err) {
    metrics *self = calloc(1, sizeof *self);
    if (self)
        pthread_mutex_init(&self->lock, NULL);
    else
        fail_memory(err);
    return self;
}

void metrics_destroy(metrics *self) {
    if (!self)
        return;
    pthread_mutex_destroy(&self->lock);
    free(self->requests.items);
    free(self);
}

void metrics_count_request(metrics *self, const char *route, int status) {
    pthread_mutex_lock(&self->lock);
    size_t i = 0;
    while (i < self->requests.count &&
           (self->requests.items[i].route != route || self->requests.items[i].status != status))
        i++;
    if (i < self->requests.count || array_push(&self->requests, (request_count){route, status, 0}))
        self->requests.items[i].count++;
    pthread_mutex_unlock(&self->lock);
}

static void observe(histogram *times, double seconds) {
    for (size_t i = 0; i < COUNT_OF(bucket_limits); i++)
        times->at_most[i] += seconds <= bucket_limits[i];
    times->count++;
    times->sum += seconds;
}

void metrics_time_reply(metrics *self, double first_token_seconds, double seconds) {
    pthread_mutex_lock(&self->lock);
    observe(&self->first_token, first_token_seconds);
    observe(&self->duration, seconds);
    pthread_mutex_unlock(&self->lock);
}

static void write_heading(buffer *out, const char *name, const char *type, const char *help) {
    buffer_printf(out, "# HELP ingot_%s %s\n# TYPE ingot_%s %s\n", name, help, name, type);
}

static void write_histogram(buffer *out, const char *name, const char *help, const histogram *times) {
    write_heading(out, name, "histogram", help);
    for (size_t i = 0; i < COUNT_OF(bucket_limits); i++)
        buffer_printf(out, "ingot_%s_bucket{le=\"%g\"} %" PRIu64 "\n", name, bucket_limits[i],
                      times->at_most[i]);
    buffer_printf(out, "ingot_%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", name, times->count);
    buffer_printf(out, "ingot_%s_sum %.6f\ningot_%s_count %" PRIu64 "\n", name, times->sum, name,
                  times->count);
}

static void write_requests(metrics *self, buffer *out) {
    pthread_mutex_lock(&self->lock);
    write_heading(out, "requests_total", "counter", "Requests that have ended; 499 means the client left.");
    for (size_t i = 0; i < self->requests.count; i++) {
        const request_count *row = &self->requests.items[i];
        buffer_printf(out, "ingot_requests_total{route=\"%s\",status=\"%d\"} %" PRIu64 "\n", row->route,
                      row->status, row->count);
    }
    write_histogram(out, "time_to_first_token_seconds", "From a request's arrival to its first token.",
                    &self->first_token);
    write_histogram(out, "reply_seconds", "From a request's arrival to the end of its reply.",
                    &self->duration);
    pthread_mutex_unlock(&self->lock);
}

typedef struct series {
    const char *name, *type, *help;
    double value;
} series;

/* False past the last. */
static bool model_series(const model_status *status, size_t index, series *out) {
    const engine_stats *stats = &status->engine;
    const series all[] = {
        {"model_loaded", "gauge", "Whether the model is in memory.", status->loaded},
        {"model_loads_total", "counter", "Times that the model was loaded.", status->loads},
        {"sequences_running", "gauge", "Sequences in the batch.", stats->running},
        {"sequences_waiting", "gauge", "Sequences in the queue.", stats->waiting},
        {"pages", "gauge", "Cache pages in the pool.", stats->pages},
        {"pages_in_use", "gauge", "Pages that running sequences hold.", stats->pages_in_use},
        {"pages_cached", "gauge", "Pages that only the prefix cache holds.", stats->pages_cached},
        {"prompt_tokens_total", "counter", "Prompt tokens, cached or not.", stats->prompt_tokens},
        {"cached_tokens_total", "counter", "Prompt tokens taken from the prefix cache.",
         stats->cached_tokens},
        {"disk_tokens_total", "counter", "Cached tokens that were read from disk.", stats->disk_tokens},
        {"generated_tokens_total", "counter", "Tokens generated.", stats->generated_tokens},
        {"drafted_tokens_total", "counter", "Tokens that speculation proposed.", stats->drafted_tokens},
        {"accepted_tokens_total", "counter", "Drafted tokens that were right.", stats->accepted_tokens},
        {"steps_total", "counter", "Batches run.", stats->steps},
        {"preemptions_total", "counter", "Sequences set aside for want of pages or slots.",
         stats->preemptions},
        {"busy_seconds_total", "counter", "Time spent running batches.", stats->busy_seconds},
    };
    if (index < COUNT_OF(all))
        *out = all[index];
    return index < COUNT_OF(all);
}

static void write_label_value(buffer *out, const char *text) {
    for (; *text; text++) {
        if (*text == '"' || *text == '\\' || *text == '\n')
            buffer_putc(out, '\\');
        buffer_putc(out, *text == '\n' ? 'n' : *text);
    }
}

static void write_models(registry *models, buffer *out) {
    int count = registry_count(models);
    model_status *statuses = calloc((size_t)count, sizeof *statuses);
    if (!statuses) {
        out->failed = true;
        return;
    }
    for (int i = 0; i < count; i++)
        statuses[i] = registry_status(models, i);
    series row;
    for (size_t index = 0; model_series(statuses, index, &row); index++) {
        write_heading(out, row.name, row.type, row.help);
        for (int i = 0; i < count; i++) {
            model_series(&statuses[i], index, &row);
            buffer_printf(out, "ingot_%s{model=\"", row.name);
            write_label_value(out, registry_name(models, i));
            buffer_printf(out, "\"} %.15g\n", row.value);
        }
    }
    free(statuses);
}

void metrics_write(metrics *self, registry *models, server_gauges now, buffer *out) {
    write_heading(out, "connections", "gauge", "Open connections.");
    buffer_printf(out, "ingot_connections %d\n", now.connections);
    write_heading(out, "request_memory_bytes", "gauge", "What requests hold of --request-memory.");
    buffer_printf(out, "ingot_request_memory_bytes %" PRIu64 "\n", now.request_memory);
    write_requests(self, out);
    write_models(models, out);
}
