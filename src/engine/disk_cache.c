#include "engine/disk_cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "engine/state_file.h"
#include "engine/state_writer.h"

enum {
    MAX_BACKLOG = 256,
};

typedef struct save_job {
    scope *scope;
    int count, saved; /* tokens */
    uint64_t name;    /* of the state of the saved ones */
    uint64_t bytes;   /* that their files take */
    int64_t used;
    int32_t tokens[];
} save_job;

struct disk_cache {
    backend *device;
    page_pool *pool;
    state_header header;
    cache_folder folder;
    state_writer *writer;
    buffer image; /* of the file that was read last */
    save_job *backlog[MAX_BACKLOG];
    size_t added, finished;
};

disk_cache *disk_cache_open(const engine_model *parts, const engine_options *options, page_pool *pool,
                            bell *engine_bell, error *err) {
    disk_cache *disk = malloc(sizeof *disk);
    if (!disk) {
        fail_memory(err);
        return NULL;
    }
    *disk = (disk_cache){.device = parts->device, .pool = pool, .header = state_header_of(parts)};
    if (cache_folder_open(&disk->folder, options->cache_dir, options->cache_size, err))
        disk->writer = state_writer_start(&disk->folder, parts->device->page_bytes, engine_bell, err);
    if (disk->writer)
        return disk;
    free(disk);
    return NULL;
}

bool disk_cache_has_backlog(const disk_cache *disk) {
    return disk->finished < disk->added;
}

static void finish_job(disk_cache *disk) {
    save_job *job = disk->backlog[disk->finished++ % MAX_BACKLOG];
    scope_release(job->scope);
    free(job);
}

void disk_cache_close(disk_cache *disk) {
    if (!disk)
        return;
    state_writer_stop(disk->writer);
    while (disk_cache_has_backlog(disk))
        finish_job(disk);
    buffer_free(&disk->image);
    free(disk);
}

static const char *path_of(const disk_cache *disk, uint64_t name, char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/%016llx" STATE_SUFFIX, disk->folder.path, (unsigned long long)name);
    return path;
}

/* The longest saved state that ends in the page after `name`'s, past what the sequence has. Lowers key->count
 * to where it ends. */
static const void *read_next_page(disk_cache *disk, uint64_t name, int filled, state_key *key) {
    int start = filled / PAGE_TOKENS * PAGE_TOKENS;
    for (; key->count > filled; key->count--) {
        char path[PATH_MAX];
        if (!file_exists(
                path_of(disk, state_name_extend(name, key->tokens + start, key->count - start), path)))
            continue;
        error why;
        const void *bytes = state_file_read(&disk->image, path, key, &why);
        if (bytes)
            return bytes;
        if (why.kind == ERROR_FAILED && unlink(path) == 0) /* so that it is written again */
            log_line(LOG_WARN, "%s; removed it, and computing the state instead", why.message);
    }
    return NULL;
}

bool disk_cache_restore(disk_cache *disk, sequence *seq, double deadline, error *err) {
    page_table *table = &seq->table;
    int limit = sequence_first_output(seq), start = table->filled / PAGE_TOKENS * PAGE_TOKENS;
    uint64_t name = state_name_extend(state_name_start(&disk->header, table->scope), seq->tokens, start);
    while (table->filled < limit) {
        state_key key = {&disk->header, table->scope, seq->tokens, MIN(start + PAGE_TOKENS, seq->size)};
        const void *bytes = read_next_page(disk, name, table->filled, &key);
        if (!bytes)
            break;
        if (!disk->device->calls->write_page(disk->device, table->pages[start / PAGE_TOKENS], bytes, err))
            return false;
        pages_record(disk->pool, table, seq->tokens, MIN(key.count, limit));
        if (table->filled < start + PAGE_TOKENS)
            break;
        if (system_seconds() > deadline)
            return true;
        name = state_name_extend(name, seq->tokens + start, PAGE_TOKENS);
        start += PAGE_TOKENS;
    }
    seq->restoring = false;
    return true;
}

void disk_cache_save(disk_cache *disk, scope *within, const int32_t *tokens, int count) {
    size_t size = (size_t)count * sizeof *tokens;
    save_job *job = disk->added - disk->finished < MAX_BACKLOG ? malloc(sizeof *job + size) : NULL;
    if (!job) {
        log_line(LOG_DETAIL, "a prompt state is not saved: the disk is too far behind");
        return;
    }
    *job = (save_job){.scope = scope_hold(within),
                      .count = count,
                      .name = state_name_start(&disk->header, within),
                      .used = cache_folder_now()};
    memcpy(job->tokens, tokens, size);
    disk->backlog[disk->added++ % MAX_BACKLOG] = job;
}

/* Sends the job's next page to the writer, unless the folder has it. If it can't be saved, the job ends
 * there. */
static bool save_page(disk_cache *disk, save_job *job, int32_t page, state_write *place, error *err) {
    state_key key = {&disk->header, job->scope, job->tokens, MIN(job->saved + PAGE_TOKENS, job->count)};
    job->name = state_name_extend(job->name, job->tokens + job->saved, key.count - job->saved);
    job->bytes += state_file_size(&key);
    /* Each page counts as older than the one before it, without which it is useless. */
    place->used = job->used -= 1000;
    bool fits = job->bytes <= cache_folder_budget(&disk->folder);
    job->saved = fits ? key.count : job->count;
    if (!fits || cache_folder_touch(path_of(disk, job->name, place->path), place->used))
        return true;
    void *bytes = state_file_start(&place->image, &key);
    if (!bytes) {
        job->saved = job->count;
        return true;
    }
    if (!disk->device->calls->read_page(disk->device, page, bytes, err))
        return false;
    state_writer_send(disk->writer);
    return true;
}

/* The pool may have changed since the last turn, so the job's pages are looked up from the start. */
static bool advance(disk_cache *disk, save_job *job, error *err) {
    page_match match = {.page = -1};
    state_write *place;
    for (int start = 0; job->saved < job->count && (place = state_writer_place(disk->writer));
         start += PAGE_TOKENS) {
        int size = MIN(PAGE_TOKENS, job->count - start);
        match = pages_find(disk->pool, job->scope, match.page, job->tokens + start, size);
        if (match.tokens < size)
            job->saved = job->count;
        else if (start == job->saved && !save_page(disk, job, match.page, place, err))
            return false;
    }
    return true;
}

bool disk_cache_pump(disk_cache *disk, error *err) {
    while (disk_cache_has_backlog(disk)) {
        save_job *job = disk->backlog[disk->finished % MAX_BACKLOG];
        if (!advance(disk, job, err))
            return false;
        if (job->saved < job->count)
            break;
        finish_job(disk);
    }
    return true;
}
