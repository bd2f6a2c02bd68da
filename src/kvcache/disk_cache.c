#include "kvcache/disk_cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "kvcache/state_writer.h"

enum {
    MAX_BACKLOG = 256,
    SAVED_INTERVAL = 2048, /* tokens between saved snapshots that are at no checkpoint position */
};

typedef struct save_job {
    cache_namespace *cache_namespace;
    state_key key;                     /* of the whole sequence */
    int32_t *tokens;                   /* as the pools know them */
    int end, saved;                    /* the tokens whose pages are to be saved, and those that are */
    int snapshot_limit, last_snapshot; /* snapshots come after the pages, from the longest down */
    uint64_t name;                     /* of the state of the saved pages */
    uint64_t bytes;                    /* that the files take */
    int64_t used;
    int32_t storage[]; /* both kinds of tokens, then the images */
} save_job;

struct disk_cache {
    backend *device;
    page_pool *pool;
    state_pool *states;
    state_header header;
    cache_folder folder;
    state_writer *writer;
    buffer image; /* of the file that was read last */
    save_job *backlog[MAX_BACKLOG];
    size_t added, finished;
};

disk_cache *disk_cache_open(const char *cache_dir, uint64_t size_limit, state_header header, page_pool *pool,
                            state_pool *states, wakeup *engine_wakeup, error *err) {
    disk_cache *disk = malloc(sizeof *disk);
    if (!disk) {
        fail_memory(err);
        return NULL;
    }
    *disk = (disk_cache){.device = states->store, .pool = pool, .states = states, .header = header};
    if (cache_folder_open(&disk->folder, cache_dir, size_limit, err))
        disk->writer = state_writer_start(&disk->folder, engine_wakeup, err);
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
    cache_namespace_release(job->cache_namespace);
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

static const char *path_of(const disk_cache *disk, uint64_t name, bool with_state, char path[PATH_MAX]) {
    snprintf(path, PATH_MAX, "%s/%016llx%s" STATE_SUFFIX, disk->folder.path, (unsigned long long)name,
             with_state ? "-snapshot" : "");
    return path;
}

static uint64_t name_of(const state_key *key, int count) {
    return state_name_extend(state_name_start(key->header, key->cache_namespace), key->tokens, count);
}

static bool is_saved(const disk_cache *disk, uint64_t name, bool with_state) {
    char path[PATH_MAX];
    return file_exists(path_of(disk, name, with_state, path));
}

/* The page in the key's file, or NULL. */
static const char *read_saved(disk_cache *disk, uint64_t name, const state_key *key) {
    char path[PATH_MAX];
    if (!file_exists(path_of(disk, name, key->snapshot, path)))
        return NULL;
    error why;
    const char *bytes = state_file_read(&disk->image, path, key, &why);
    if (!bytes && why.kind == ERROR_FAILED && unlink(path) == 0) /* so that it is written again */
        log_line(LOG_WARN, "%s; removed it, and computing the state instead", why.message);
    return bytes;
}

static bool load_page(disk_cache *disk, const cached_sequence *seq, int position, const void *bytes,
                      error *err) {
    return disk->device->calls->write_page(disk->device, seq->table->pages[position / PAGE_TOKENS], bytes,
                                           err);
}

/* The longest saved state that ends in the page after `name`'s, past what the sequence has. Lowers key->count
 * to where it ends. */
static const void *read_next_page(disk_cache *disk, uint64_t name, int filled, state_key *key) {
    int start = filled / PAGE_TOKENS * PAGE_TOKENS;
    for (; key->count > filled; key->count--) {
        const void *bytes =
            read_saved(disk, state_name_extend(name, key->tokens + start, key->count - start), key);
        if (bytes)
            return bytes;
    }
    return NULL;
}

static bool restore_pages(disk_cache *disk, const cached_sequence *seq, restore_progress *so_far,
                          state_key key, double deadline, error *err) {
    page_table *table = seq->table;
    int limit = seq->limit, start = table->filled / PAGE_TOKENS * PAGE_TOKENS;
    uint64_t name = name_of(&key, start);
    while (table->filled < limit) {
        key.count = MIN(start + PAGE_TOKENS, seq->size);
        const void *bytes = read_next_page(disk, name, table->filled, &key);
        if (!bytes)
            break;
        if (!load_page(disk, seq, start, bytes, err))
            return false;
        pages_record(disk->pool, table, seq->tokens, MIN(key.count, limit));
        if (table->filled < start + PAGE_TOKENS)
            break;
        if (system_seconds() > deadline)
            return true;
        name = state_name_extend(name, key.tokens + start, PAGE_TOKENS);
        start += PAGE_TOKENS;
    }
    so_far->finished = true;
    return true;
}

/* The position of the furthest saved snapshot past `filled` whose earlier pages are saved too, or 0. */
static int find_snapshot(const disk_cache *disk, const state_key *key, int filled, int limit) {
    uint64_t *names = malloc(((size_t)limit + 1) * sizeof *names);
    if (!names)
        return 0;
    int count = filled;
    names[count] = name_of(key, count);
    while (count < limit) {
        names[count + 1] = state_name_extend(names[count], key->tokens + count, 1);
        if (++count % PAGE_TOKENS == 0 && !is_saved(disk, names[count], false))
            break;
    }
    while (count > filled && !is_saved(disk, names[count], true))
        count--;
    free(names);
    return count > filled ? count : 0;
}

/* Pages are of no use without the snapshot after them, so none counts as filled until that is read. */
static bool restore_snapshot(disk_cache *disk, const cached_sequence *seq, restore_progress *so_far,
                             state_key key, double deadline, error *err) {
    page_table *table = seq->table;
    if (!so_far->goal) {
        so_far->goal = find_snapshot(disk, &key, table->filled, seq->limit);
        so_far->loaded = table->filled / PAGE_TOKENS * PAGE_TOKENS;
    }
    const char *bytes = NULL;
    for (uint64_t name = name_of(&key, so_far->loaded); so_far->loaded < so_far->goal;) {
        key.count = MIN(so_far->loaded + PAGE_TOKENS, so_far->goal);
        key.snapshot = key.count == so_far->goal;
        name = state_name_extend(name, key.tokens + so_far->loaded, key.count - so_far->loaded);
        bytes = read_saved(disk, name, &key);
        if (!bytes)
            break;
        if (!load_page(disk, seq, so_far->loaded, bytes, err))
            return false;
        so_far->loaded = key.count;
        if (!key.snapshot && system_seconds() > deadline)
            return true;
    }
    so_far->finished = true;
    if (!bytes)
        return true;
    pages_record(disk->pool, table, seq->tokens, key.count);
    seq->state->floor = key.count;
    return disk->device->calls->write_state(disk->device, seq->state->index, bytes + disk->header.page_bytes,
                                            err) &&
           states_keep(disk->states, seq->state, table, seq->tokens, WORTH_CHECKPOINT, err);
}

bool disk_cache_restore(disk_cache *disk, const cached_sequence *seq, restore_progress *so_far,
                        double deadline, error *err) {
    int32_t *hashed = malloc((size_t)seq->size * sizeof *hashed);
    if (!hashed) {
        so_far->finished = true;
        return true;
    }
    image_marks_hash_tokens(seq->images, seq->image_count, seq->tokens, seq->size, hashed);
    state_key key = {&disk->header, seq->table->cache_namespace, hashed, 0, seq->images, seq->image_count,
                     false};
    bool ok = (disk->states->count ? restore_snapshot : restore_pages)(disk, seq, so_far, key, deadline, err);
    free(hashed);
    return ok;
}

void disk_cache_save(disk_cache *disk, const cached_sequence *seq) {
    int count = seq->table->filled;
    size_t size = (size_t)count * sizeof *seq->tokens, images = (size_t)seq->image_count * sizeof(image_mark);
    save_job *job =
        disk->added - disk->finished < MAX_BACKLOG ? malloc(sizeof *job + 2 * size + images) : NULL;
    if (!job) {
        log_line(LOG_DETAIL, "a prompt state is not saved: the disk is too far behind");
        return;
    }
    int32_t *hashed = job->storage + count;
    image_mark *marks = (image_mark *)(hashed + count);
    /* A snapshot's file has its last page. */
    *job = (save_job){
        .cache_namespace = cache_namespace_hold(seq->table->cache_namespace),
        .key = {&disk->header, seq->table->cache_namespace, hashed, count, marks, seq->image_count, false},
        .tokens = job->storage,
        .end = disk->states->count ? (count - 1) / PAGE_TOKENS * PAGE_TOKENS : count,
        .snapshot_limit = disk->states->count ? count : 0,
        .last_snapshot = count,
        .name = state_name_start(&disk->header, seq->table->cache_namespace),
        .used = cache_folder_now()};
    memcpy(job->tokens, seq->tokens, size);
    image_marks_hash_tokens(seq->images, seq->image_count, seq->tokens, count, hashed);
    if (images)
        memcpy(marks, seq->images, images);
    disk->backlog[disk->added++ % MAX_BACKLOG] = job;
}

/* Ends the job's pages where they are, and leaves it the snapshots that need no more. */
static void cut_short(save_job *job) {
    job->end = job->saved;
    job->snapshot_limit = MIN(job->snapshot_limit, job->saved + PAGE_TOKENS);
}

/* Sets *bytes to where the file's contents go, or to NULL if the folder has them. False if it can't be saved.
 */
static bool start_file(disk_cache *disk, save_job *job, uint64_t name, const state_key *key,
                       state_write *file, char **bytes) {
    *bytes = NULL;
    job->bytes += state_file_size(key);
    if (job->bytes > cache_folder_budget(&disk->folder))
        return false;
    /* Each file counts as older than those before it, without which it is useless. */
    file->used = job->used -= 1000;
    if (cache_folder_touch(path_of(disk, name, key->snapshot, file->path), file->used))
        return true;
    *bytes = state_file_start(&file->image, key);
    return *bytes != NULL;
}

static int filled_in_last_page(int tokens) {
    return (tokens - 1) % PAGE_TOKENS + 1;
}

/* Sends the job's next page to the writer, unless the folder has it. */
static bool save_page(disk_cache *disk, save_job *job, int32_t page, state_write *file, error *err) {
    state_key key = job->key;
    key.count = MIN(job->saved + PAGE_TOKENS, job->end);
    job->name = state_name_extend(job->name, key.tokens + job->saved, key.count - job->saved);
    char *bytes;
    if (start_file(disk, job, job->name, &key, file, &bytes))
        job->saved = key.count;
    else
        cut_short(job);
    if (!bytes)
        return true;
    if (!disk->device->calls->read_page(disk->device, page, filled_in_last_page(key.count), bytes, err))
        return false;
    state_writer_send(disk->writer);
    return true;
}

/* The pool may have changed since the last turn, so the job's pages are looked up from the start. */
static bool save_pages(disk_cache *disk, save_job *job, error *err) {
    page_match match = {.page = -1};
    state_write *file;
    for (int start = 0; job->saved < job->end && (file = state_writer_next(disk->writer));
         start += PAGE_TOKENS) {
        int size = MIN(PAGE_TOKENS, job->end - start);
        match = pages_find(disk->pool, job->cache_namespace, match.page, job->tokens + start, size);
        if (match.tokens < size)
            cut_short(job);
        else if (start == job->saved && !save_page(disk, job, match.page, file, err))
            return false;
    }
    return true;
}

static bool save_next_snapshot(disk_cache *disk, save_job *job, state_write *file, error *err) {
    const snapshot *next = states_find(disk->states, job->cache_namespace, job->tokens, job->snapshot_limit);
    job->snapshot_limit = next ? next->count - 1 : 0;
    if (!next || (next->worth < WORTH_CHECKPOINT && job->last_snapshot - next->count < SAVED_INTERVAL))
        return true;
    state_key key = job->key;
    key.count = job->last_snapshot = next->count;
    key.snapshot = true;
    page_match last = pages_reach(disk->pool, job->cache_namespace, job->tokens, key.count);
    char *bytes;
    if (last.tokens < key.count || !start_file(disk, job, name_of(&key, key.count), &key, file, &bytes) ||
        !bytes)
        return true;
    const backend_calls *calls = disk->device->calls;
    if (!calls->read_page(disk->device, last.page, filled_in_last_page(key.count), bytes, err) ||
        !calls->read_state(disk->device, (int)(next - disk->states->slots), key.count,
                           bytes + disk->header.page_bytes, err))
        return false;
    state_writer_send(disk->writer);
    return true;
}

bool disk_cache_pump(disk_cache *disk, error *err) {
    while (disk_cache_has_backlog(disk)) {
        save_job *job = disk->backlog[disk->finished % MAX_BACKLOG];
        if (!save_pages(disk, job, err))
            return false;
        state_write *file;
        while (job->saved == job->end && job->snapshot_limit && (file = state_writer_next(disk->writer)))
            if (!save_next_snapshot(disk, job, file, err))
                return false;
        if (job->saved < job->end || job->snapshot_limit)
            break;
        finish_job(disk);
    }
    return true;
}
