/* One backend's memory on the device, and the commands that it sends there. They take effect in order. */
#pragma once

#include "backend/vulkan/module/device.h"
#include "backend/vulkan/shaders/jobs.h"

enum {
    COMMAND_RING = 32,
    STAGING_BYTES = 32 << 20,
};

/* Memory that both sides can reach. */
typedef struct host_memory {
    void *at;
    address on_device;
} host_memory;

typedef struct allocation {
    VkBuffer buffer;
    VkDeviceMemory memory;
    address start;
    size_t bytes;
    struct allocation *next;
} allocation;

/* Says when a submission has ended. Later ones have larger tickets. */
typedef uint64_t ticket;

typedef enum command_kind {
    COMMAND_NONE,
    COMMAND_TRANSFER,
    COMMAND_DISPATCH,
} command_kind;

typedef struct device_queue {
    vulkan_device *on;
    VkResult status;        /* the first failure, after which nothing more is done */
    bool failed_to_compile; /* that failure was a shader's */
    bool only_compiles;     /* a dispatch compiles its shader, and no command is recorded */

    /* Loading runs twice. The first time only counts: nothing is allocated or sent. */
    bool counting;
    size_t held_bytes, largest_request;
    allocation *allocations;
    address block; /* the free part of the allocation that small buffers share */
    size_t block_bytes;

    VkCommandPool pool;
    VkSemaphore timeline;
    ticket submitted;
    VkCommandBuffer ring[COMMAND_RING]; /* submission t uses number t % COMMAND_RING */
    VkCommandBuffer open;               /* or NULL */
    bool is_recording, is_beside;
    command_kind last;

    host_memory staging[2];
    int current_staging;
    size_t staged_bytes; /* of the current one */
    ticket staging_free; /* when the other is */
} device_queue;

/* Keeps the first failure, so that a series of calls needs one check. */
static inline bool note(device_queue *q, VkResult status) {
    if (q->status == VK_SUCCESS)
        q->status = status;
    return q->status == VK_SUCCESS;
}

static inline bool is_live(const device_queue *q) {
    return !q->counting && q->status == VK_SUCCESS;
}

/* memory.c. These give 0 for no bytes, or after a failure. */

address device_buffer(device_queue *q, size_t bytes);
host_memory host_buffer(device_queue *q, size_t bytes);
/* The buffer that holds an address, and the offset in it. */
VkBuffer buffer_at(const device_queue *q, address at, VkDeviceSize *offset);
void free_buffers(device_queue *q);

/* commands.c */

void queue_start(device_queue *q);
void queue_destroy(device_queue *q);
/* The next command neither reads nor writes what those since the last barrier write. */
static inline void queue_beside(device_queue *q) {
    q->is_beside = true;
}
void queue_copy(device_queue *q, address to, address from, size_t bytes);
/* Takes up to 64 KB, in whole words, at once. */
void queue_write(device_queue *q, address to, const void *data, size_t bytes);

typedef struct grid {
    int x, y, z; /* each at most MOST_WORKGROUPS */
} grid;

enum {
    MOST_WORKGROUPS = 65535,
};

void queue_dispatch(device_queue *q, kernel code, grid size, const void *job, size_t job_bytes);
#define DISPATCH(q, code, size, job) queue_dispatch(q, code, size, &(job), sizeof(job))

/* Starts the commands so far. */
ticket queue_submit(device_queue *q);
void queue_wait(device_queue *q, ticket wanted);
/* Fails if anything has so far. */
bool queue_check(const device_queue *q, error *err);
/* Submits and waits, and fails if anything has. */
bool queue_finish(device_queue *q, error *err);

/* Until queue_end_recording(), commands go into `*recording`, which is allocated if it is NULL. */
void queue_begin_recording(device_queue *q, VkCommandBuffer *recording);
void queue_end_recording(device_queue *q);
void queue_replay(device_queue *q, VkCommandBuffer recording);

/* transfer.c */

/* Up to STAGING_BYTES, for the commands that come before the next call. */
host_memory staging_take(device_queue *q, size_t bytes);
void upload(device_queue *q, address to, const void *data, size_t bytes);
/* Waits for the device. */
void download(device_queue *q, void *data, address from, size_t bytes);
