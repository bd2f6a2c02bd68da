#include "cluster/cluster.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"
#include "cluster/pipeline.h"
#include "cluster/place.h"
#include "cluster/shard.h"

/* Each rank's first message. */
typedef struct greeting {
    char version[32], host[256];
    size_t struct_sizes;
    bool has_manifest;
    error why_not;
    manifest stage;
} greeting;

struct cluster {
    cluster_options options;
    world *ranks; /* NULL for a lone process */
    int rank, size;
    split_place place;
    greeting *greetings; /* rank 0 has everyone's */
    model *shard;
    arena mem;
};

/* How many processes mpirun, mpiexec or srun started; 0 without a launcher. */
static int launched_count(void) {
    static const char *const names[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *value = getenv(names[i]);
        if (value)
            return (int)MIN(MAX(strtol(value, NULL, 10), 0), INT32_MAX);
    }
    return 0;
}

bool cluster_is_wanted(const cluster_options *options) {
    if (launched_count() > 1 || options->split_id || place_is_split_folder(options->split))
        return true;
    /* A job of one process takes the model's split if it has one, and else the model itself. */
    arena mem = {0};
    split_place place;
    bool has_split = launched_count() == 1 && place_find(&place, options->split, NULL, &mem, NULL) &&
                     place_fetch(&place, 0, STAGE_MANIFEST, &mem, NULL);
    arena_free(&mem);
    return has_split;
}

static bool start_mpi(cluster *self, error *err) {
    const mpi_module *mpi = mpi_module_load(err);
    self->ranks = mpi ? world_join(mpi, self->options.timeout, err) : NULL;
    if (!self->ranks)
        return false;
    self->rank = world_rank(self->ranks);
    self->size = world_size(self->ranks);
    return self->size == launched_count() ||
           fail(err,
                "%d processes were started, but MPI joins %d; use the mpirun of the MPI that ingot was built "
                "with, or srun --mpi=pmix",
                launched_count(), self->size);
}

/* Checked before MPI starts, whose own failures would hide the cause. */
static bool check_is_split(const char *path, error *err) {
    return launched_count() <= 1 || !file_exists(path) || file_is_folder(path) ||
           fail_as(
               err, ERROR_USAGE,
               "%s: is a whole model, but %d processes were started, and each would need a stage of a split; "
               "start one (srun -n 1), or serve the folder that `ingot split MODEL --stages %d -o DIR` makes",
               path, launched_count(), launched_count());
}

cluster *cluster_join(const cluster_options *options, error *err) {
    if (!check_is_split(options->split, err))
        return NULL;
    cluster *self = malloc(sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    *self = (cluster){.options = *options, .size = 1};
    if (launched_count() <= 1 || start_mpi(self, err))
        return self;
    cluster_leave(self, err);
    return NULL;
}

bool cluster_leads(const cluster *self) {
    return self->rank == 0;
}

/* A failure is only recorded here. Rank 0 can tell whether it is the real cause, or follows from a wrong
 * stage count. */
static void prepare_greeting(cluster *self, greeting *out) {
    memset(out, 0, sizeof *out);
    snprintf(out->version, sizeof out->version, "%s", INGOT_VERSION);
    gethostname(out->host, sizeof out->host - 1);
    out->struct_sizes = sizeof(segment) + sizeof(sample_params) + sizeof(batch) + sizeof(backend);
    out->has_manifest =
        place_find(&self->place, self->options.split, self->options.split_id, &self->mem, &out->why_not) &&
        place_read_manifest(&out->stage, &self->place, self->rank, &self->mem, &out->why_not);
}

static bool check_greeting(cluster *self, int rank, manifest *set, error *err) {
    greeting *own = self->greetings, *theirs = own + rank;
    if (rank > 0 && !world_receive_copy(self->ranks, rank, CHANNEL_SETUP, theirs, sizeof *theirs, err))
        return false;
    if (strcmp(theirs->version, own->version) != 0 || theirs->struct_sizes != own->struct_sizes)
        return fail(err,
                    "stage %d runs ingot %s, of another build than stage 0's; install the same everywhere",
                    rank, theirs->version);
    if (!theirs->has_manifest)
        return fail_as(err, theirs->why_not.kind, "stage %d: %s", rank, theirs->why_not.message);
    set[rank] = theirs->stage;
    if (rank == 0 && set->count != self->size)
        return fail(err, "wrong stage count: the split has %d, not %d; start it with mpirun -n %d",
                    set->count, self->size, set->count);
    return manifest_check_in_set(set, rank, &self->place.wanted, err) || fail_in(err, "stage %d", rank);
}

static int count_on_host(const cluster *self, int rank) {
    int count = 0;
    for (int other = 0; other < self->size; other++)
        count += strcmp(self->greetings[other].host, self->greetings[rank].host) == 0;
    return count;
}

static model *open_shard(cluster *self, const manifest *stage, error *err) {
    const char *path = place_fetch(&self->place, self->rank, STAGE_WEIGHTS, &self->mem, err);
    return path ? shard_open(path, stage, err) : NULL;
}

/* Stages on one host share its cores and its memory. */
static backend *start_stage(model *shard, backend_options options, int on_host, error *err) {
    if (on_host <= 1)
        return model_start(shard, &options, err);
    if (!options.threads)
        options.threads = MAX(system_thread_count() / on_host, 1);
    backend *stage = model_start(shard, &options, err);
    if (!stage || stage->device_bytes)
        return stage;
    if (!options.cache_tokens) {
        int least = MIN(CEIL_DIV(stage->context, PAGE_TOKENS) + 1, stage->page_count);
        stage->page_count = MAX(stage->page_count / on_host, least);
    }
    if (stage->state_count < options.states)
        stage->state_count = CEIL_DIV(stage->state_count, on_host);
    return stage;
}

static row_sizes sizes_of(const model *shard) {
    return (row_sizes){shard->shape.width, shard->shape.vocabulary, shape_residual_width(&shard->shape)};
}

static bool gather_stages(cluster *self, backend *stages, error *err) {
    for (int rank = 0; rank < self->size; rank++) {
        const greeting *who = &self->greetings[rank];
        char size[16];
        if (rank > 0 &&
            !world_receive_copy(self->ranks, rank, CHANNEL_SETUP, &stages[rank], sizeof *stages, err))
            return false;
        log_line(LOG_NOTE, "stage %d on %s: layers [%d, %d), %s, on %s", rank, who->host, who->stage.first,
                 who->stage.end, format_size(stages[rank].weight_bytes, size), stages[rank].description);
    }
    return true;
}

static backend *start_stages(void *context, const backend_options *options, error *err) {
    cluster *self = context;
    if (self->size == 1)
        return model_start(self->shard, options, err);
    backend *stages = ARENA_NEW(&self->mem, backend, self->size);
    bool ok = stages || fail_memory(err);
    for (int rank = 1; ok && rank < self->size; rank++)
        ok = world_send_copy(self->ranks, rank, CHANNEL_SETUP, options, sizeof *options, err);
    backend *first = ok ? start_stage(self->shard, *options, count_on_host(self, 0), err) : NULL;
    if (!first)
        return NULL;
    stages[0] = *first;
    if (gather_stages(self, stages, err))
        return pipeline_create(self->ranks, first, stages, sizes_of(self->shard), err);
    backend_destroy(first);
    return NULL;
}

bool cluster_lead(cluster *self, model_provider *out, error *err) {
    *out = (model_provider){.start = start_stages, .context = self};
    manifest *set = ARENA_NEW(&self->mem, manifest, self->size);
    self->greetings = ARENA_NEW(&self->mem, greeting, self->size);
    if (!set || !self->greetings)
        return fail_memory(err);
    prepare_greeting(self, self->greetings);
    self->place.wanted.count = self->size;
    for (int rank = 0; rank < self->size; rank++)
        if (!check_greeting(self, rank, set, err))
            return false;
    /* Only now do the ranks fetch and read their shards. */
    for (int rank = 1; rank < self->size; rank++)
        if (!world_send_copy(self->ranks, rank, CHANNEL_SETUP, &(int){count_on_host(self, rank)}, sizeof(int),
                             err))
            return false;
    sha256 weights = {0};
    for (int rank = 0; rank < self->size; rank++)
        sha256_add(&weights, set[rank].content, sizeof set[rank].content);
    if (!sha256_finish(&weights, &out->weights, err))
        return false;
    out->model = self->shard = open_shard(self, set, err);
    return self->shard || fail_in(err, "stage 0");
}

bool cluster_follow(cluster *self, const backend_options *options, error *err) {
    greeting own;
    int on_host;
    backend_options shared;
    prepare_greeting(self, &own);
    if (!world_send_copy(self->ranks, 0, CHANNEL_SETUP, &own, sizeof own, err) ||
        !world_receive_copy(self->ranks, 0, CHANNEL_SETUP, &on_host, sizeof on_host, err))
        return false;
    model *shard = open_shard(self, &own.stage, err);
    backend *stage = NULL;
    if (shard && world_receive_copy(self->ranks, 0, CHANNEL_SETUP, &shared, sizeof shared, err)) {
        shared.device = options->device;
        shared.threads = options->threads;
        shared.gpu_layers = options->gpu_layers;
        shared.cpu_moe = options->cpu_moe;
        shared.cpu_moe_layers = options->cpu_moe_layers;
        shared.gpu_memory = options->gpu_memory;
        shared.weight_memory = options->weight_memory;
        stage = start_stage(shard, shared, on_host, err);
    }
    bool ok = stage && world_send_copy(self->ranks, 0, CHANNEL_SETUP, stage, sizeof *stage, err) &&
              pipeline_follow(self->ranks, stage, sizes_of(shard), err);
    backend_destroy(stage);
    model_close(shard);
    return ok;
}

bool cluster_leave(cluster *self, error *failure) {
    if (self->ranks && failure)
        world_fail(self->ranks, failure);
    bool left = !self->ranks || world_leave(self->ranks);
    if (!left && failure)
        failure->message[0] = 0;
    arena_free(&self->mem);
    free(self);
    return left && !failure;
}
