/* Copies between ordinary memory and the device, through two staging buffers in turn. */
#include <string.h>

#include "backend/vulkan/module/queue.h"

enum {
    ALIGNMENT = 64,
};

host_memory staging_take(device_queue *q, size_t bytes) {
    if (q->staged_bytes + bytes > STAGING_BYTES) {
        ticket other_is_free = q->staging_free;
        q->staging_free = queue_submit(q);
        queue_wait(q, other_is_free);
        q->current_staging ^= 1;
        q->staged_bytes = 0;
    }
    host_memory whole = q->staging[q->current_staging];
    size_t at = q->staged_bytes;
    q->staged_bytes += ROUND_UP(bytes, ALIGNMENT);
    return (host_memory){(uint8_t *)whole.at + at, whole.on_device + at};
}

void upload(device_queue *q, address to, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes && is_live(q); done += STAGING_BYTES) {
        size_t count = MIN(bytes - done, STAGING_BYTES);
        host_memory staging = staging_take(q, count);
        memcpy(staging.at, (const uint8_t *)data + done, count);
        queue_copy(q, to + done, staging.on_device, count);
    }
}

void download(device_queue *q, void *data, address from, size_t bytes) {
    for (size_t done = 0; done < bytes && is_live(q); done += STAGING_BYTES) {
        size_t count = MIN(bytes - done, STAGING_BYTES);
        host_memory staging = staging_take(q, count);
        queue_copy(q, staging.on_device, from + done, count);
        if (queue_finish(q, NULL))
            memcpy((uint8_t *)data + done, staging.at, count);
    }
}
