#include "calibrate/compute.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "backend/devices.h"
#include "base/atomic_file.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"

#define GPU_RESERVE ((size_t)768 << 20) /* for cuBLAS, and kernels that load on first use */
#define HOST_MOST_IDLE ((size_t)384 << 20)

/* Leaves `device` NULL where the CPU is to be used. */
static bool open_gpu(compute *c, const backend_options *options, error *err) {
    gpu_device gpu;
    error why;
    if (gpu_open(&gpu, options->device, &why)) {
        size_t room = gpu_room(&gpu, options);
        c->limit = room - MIN(room, GPU_RESERVE);
        snprintf(c->name, sizeof c->name, "%s", gpu.card.name);
        if (gpu.module->open_arrays)
            c->device = gpu.module->open_arrays(&why);
        else
            fail_as(&why, ERROR_NOT_FOUND, "only CUDA and the CPU can calibrate; use --device cpu");
    }
    if (!c->device && options->device != DEVICE_AUTO)
        return fail(err, "%s", why.message);
    if (!c->device && why.kind != ERROR_NOT_FOUND)
        log_line(LOG_WARN, "calibrating on the CPU: %s", why.message);
    return true;
}

bool compute_open(compute *c, const backend_options *options, error *err) {
    *c = (compute){.workers = pool_create(options->threads, err),
                   .host_room = (int64_t)(system_available_memory() / 2)};
    if (!c->workers || (device_allows_gpu(options) && !open_gpu(c, options, err)))
        return false;
    if (c->device)
        return true;
    int threads = pool_size(c->workers);
    snprintf(c->name, sizeof c->name, "%d thread%s", threads, threads == 1 ? "" : "s");
    c->limit = SIZE_MAX;
    c->device = arrays_on_host(c->workers, err);
    return c->device != NULL;
}

static void free_block(compute *c, const idle_blocks *kind, device_block block) {
    if (kind == &c->idle)
        c->device->calls->release(c->device, block.memory);
    else
        munmap(block.memory, block.bytes);
}

/* Frees the blocks that have been idle longest, until at most this many bytes are. */
static void trim_idle(compute *c, idle_blocks *idle, size_t most) {
    device_block *blocks = idle->list.items;
    size_t freed = 0;
    for (; idle->bytes > most; idle->bytes -= blocks[freed++].bytes)
        free_block(c, idle, blocks[freed]);
    if (freed)
        memmove(blocks, blocks + freed, (idle->list.count -= freed) * sizeof *blocks);
}

static void make_idle(compute *c, idle_blocks *idle, device_block block) {
    if (!block.is_file && array_push(&idle->list, block))
        idle->bytes += block.bytes;
    else
        free_block(c, idle, block);
}

void compute_trim(compute *c) {
    trim_idle(c, &c->idle, 0);
    trim_idle(c, &c->idle_on_host, 0);
}

void compute_close(compute *c) {
    compute_trim(c);
    if (c->device)
        c->device->calls->destroy(c->device);
    free(c->idle.list.items);
    free(c->idle_on_host.list.items);
    pool_destroy(c->workers);
    *c = (compute){0};
}

bool compute_note(compute *c, bool ok, const error *why) {
    if (!ok && !c->failed && why)
        c->why = *why;
    else if (!ok && !c->failed)
        fail_memory(&c->why);
    c->failed |= !ok;
    return ok;
}

bool compute_check(compute *c, error *err) {
    c->failed = c->failed || !c->device->calls->check(c->device, &c->why);
    return c->failed ? fail_as(err, c->why.kind, "%s", c->why.message) : report_continue(err);
}

/* Sizes rise in steps of about an eighth, so that blocks of nearly one size serve for each other. */
static size_t size_class(size_t bytes) {
    size_t step = 256;
    while (step < bytes / 16)
        step *= 2;
    return ROUND_UP(MAX(bytes, 1), step);
}

static void *reuse(idle_blocks *idle, size_t bytes) {
    for (size_t i = idle->list.count; i-- > 0;) {
        device_block *found = &idle->list.items[i];
        void *memory = found->memory;
        if (found->bytes != bytes)
            continue;
        memmove(found, found + 1, (--idle->list.count - i) * sizeof *found);
        idle->bytes -= bytes;
        return memory;
    }
    return NULL;
}

static void *allocate(compute *c, size_t bytes) {
    char size[16];
    void *memory = NULL;
    if (bytes <= c->limit - c->used) {
        trim_idle(c, &c->idle, c->device->is_host ? HOST_MOST_IDLE : c->limit - c->used - bytes);
        memory = c->device->calls->allocate(c->device, bytes);
        /* Another program may have taken some of the room. */
        if (!memory) {
            compute_trim(c);
            memory = c->device->calls->allocate(c->device, bytes);
        }
        c->peak = MAX(c->peak, c->used + c->idle.bytes + bytes);
    }
    if (!memory && !c->device->is_host)
        c->failed =
            !fail_as(&c->why, ERROR_MEMORY,
                     "calibration needs more than %s on the GPU; free some, raise --gpu-memory, or use "
                     "--device cpu",
                     format_size(c->used + bytes + GPU_RESERVE, size));
    compute_note(c, memory, NULL);
    return memory;
}

void *device_take(device_arena *mem, size_t bytes) {
    compute *c = mem->on;
    if (c->failed || !compute_note(c, array_reserve(&mem->blocks, mem->blocks.count + 1), NULL))
        return NULL;
    bytes = size_class(bytes);
    void *memory = reuse(&c->idle, bytes);
    memory = memory ? memory : allocate(c, bytes);
    if (memory) {
        mem->blocks.items[mem->blocks.count++] = (device_block){memory, bytes, false};
        c->used += bytes;
    }
    return memory;
}

void *host_take(device_arena *mem, size_t count, size_t size) {
    void *memory = arena_alloc(&mem->host, MAX(count, 1), size);
    compute_note(mem->on, memory, NULL);
    return memory;
}

/* The file is never given a name, so it goes with the mapping. */
static void *map_temporary(compute *c, size_t bytes, arena *mem) {
    atomic_file file = {0};
    error why;
    const char *path = arena_printf(mem, "%s/spill", c->spill_folder);
    if (!compute_note(c, path, NULL) ||
        !compute_note(c, atomic_file_create(&file, path, bytes, 0600, &why), &why))
        return NULL;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd, 0);
    atomic_file_discard(&file);
    return memory == MAP_FAILED ? NULL : memory;
}

void *spill_take(device_arena *mem, size_t bytes) {
    compute *c = mem->on;
    if (c->failed || !compute_note(c, array_reserve(&mem->spilled, mem->spilled.count + 1), NULL))
        return NULL;
    device_block block = {.bytes = size_class(bytes)};
    block.memory = reuse(&c->idle_on_host, block.bytes);
    if (!block.memory) {
        block.is_file = (int64_t)block.bytes > c->host_room && c->spill_folder;
        block.memory =
            block.is_file ? map_temporary(c, block.bytes, &mem->host) : system_alloc_pages(block.bytes, true);
    }
    if (compute_note(c, block.memory, NULL)) {
        mem->spilled.items[mem->spilled.count++] = block;
        c->host_room -= (int64_t)block.bytes;
    }
    return block.memory;
}

bool compute_has_plenty(const compute *c, size_t bytes) {
    return c->device->is_host ? (int64_t)bytes <= c->host_room / 4 : c->used + bytes <= c->limit / 20 * 9;
}

void *stash_take(device_arena *mem, size_t bytes) {
    return !mem->on->device->is_host && compute_has_plenty(mem->on, bytes) ? device_take(mem, bytes)
                                                                           : spill_take(mem, bytes);
}

void device_arena_rewind(device_arena *mem, size_t mark) {
    compute *c = mem->on;
    while (mem->blocks.count > mark) {
        device_block block = mem->blocks.items[--mem->blocks.count];
        c->used -= block.bytes;
        make_idle(c, &c->idle, block);
    }
}

void device_arena_free(device_arena *mem) {
    compute *c = mem->on;
    device_arena_rewind(mem, 0);
    for (size_t i = 0; i < mem->spilled.count; i++) {
        make_idle(c, &c->idle_on_host, mem->spilled.items[i]);
        c->host_room += (int64_t)mem->spilled.items[i].bytes;
        /* A GPU's runs are larger, and wait for the host. */
        trim_idle(c, &c->idle_on_host,
                  c->device->is_host ? HOST_MOST_IDLE / 2 : (size_t)MAX(c->host_room / 8, 0));
    }
    free(mem->blocks.items);
    free(mem->spilled.items);
    arena_free(&mem->host);
    *mem = (device_arena){.on = mem->on};
}

void compute_copy(compute *c, void *to, const void *from, size_t bytes) {
    if (!c->failed && bytes)
        c->device->calls->copy(c->device, to, from, bytes);
}

void compute_read(compute *c, void *to, const void *from, size_t bytes) {
    compute_copy(c, to, from, bytes);
    c->failed = c->failed || !c->device->calls->check(c->device, &c->why);
    if (c->failed && to)
        memset(to, 0, bytes);
}

void *device_upload(device_arena *mem, const void *from, size_t bytes) {
    void *memory = device_take(mem, bytes);
    compute_copy(mem->on, memory, from, bytes);
    return memory;
}
