/* Allocates buffers, or only counts their bytes. */
#include <stdlib.h>

#include "backend/vulkan/module/queue.h"

enum {
    ALIGNMENT = 256,
    GRANULE = 2 << 20, /* that a driver may round an allocation up to */
    /* A driver may allow only 4,096 allocations, so smaller buffers share blocks. */
    LEAST_ALONE = 4 << 20,
    BLOCK_BYTES = 32 << 20,
};

/* Negative if the type is of no use. The host reads results, which is slow unless they are cached. */
static int merit_of(const vulkan_device *on, VkMemoryType type, bool for_host) {
    const VkMemoryPropertyFlags mapped =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    VkMemoryPropertyFlags flags = type.propertyFlags;
    if (flags & ~(mapped | VK_MEMORY_PROPERTY_HOST_CACHED_BIT | VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT))
        return -1;
    bool is_cached = flags & VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
         is_local = flags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    if (for_host)
        return (flags & mapped) == mapped ? 2 * is_cached + !is_local : -1;
    return type.heapIndex == on->heap ? 4 * is_local + 2 * !is_cached + !(flags & mapped) : -1;
}

static bool choose_type(const vulkan_device *on, uint32_t allowed, bool for_host, uint32_t *out) {
    int best = -1;
    for (uint32_t i = 0; i < on->memory.memoryTypeCount; i++) {
        int merit = allowed >> i & 1 ? merit_of(on, on->memory.memoryTypes[i], for_host) : -1;
        *out = merit > best ? i : *out;
        best = MAX(best, merit);
    }
    return best >= 0;
}

static allocation *allocate(device_queue *q, size_t bytes, bool for_host) {
    VkDevice handle = q->on->handle;
    q->largest_request = MAX(q->largest_request, bytes);
    if (!is_live(q))
        return NULL;
    allocation *added = calloc(1, sizeof *added);
    if (!added) {
        note(q, VK_ERROR_OUT_OF_HOST_MEMORY);
        return NULL;
    }
    added->next = q->allocations;
    q->allocations = added;
    VkBufferCreateInfo info = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes,
                               .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                        VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                                        VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VkBuffer created;
    if (!note(q, vk.CreateBuffer(handle, &info, NULL, &created)))
        return NULL;
    added->buffer = created;
    VkMemoryRequirements needs;
    vk.GetBufferMemoryRequirements(handle, created, &needs);
    VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo wanted = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags,
                                   .allocationSize = needs.size};
    VkDeviceMemory memory = VK_NULL_HANDLE;
    if (!note(q, choose_type(q->on, needs.memoryTypeBits, for_host, &wanted.memoryTypeIndex)
                     ? vk.AllocateMemory(handle, &wanted, NULL, &memory)
                     : VK_ERROR_OUT_OF_DEVICE_MEMORY))
        return NULL;
    added->memory = memory;
    if (!note(q, vk.BindBufferMemory(handle, created, memory, 0)))
        return NULL;
    added->bytes = bytes;
    added->start = vk.GetBufferDeviceAddress(
        handle,
        &(VkBufferDeviceAddressInfo){VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = created});
    return added;
}

static address allocate_on_device(device_queue *q, size_t bytes) {
    const allocation *added = allocate(q, bytes, false);
    q->held_bytes += ROUND_UP(bytes, GRANULE);
    if (!q->counting)
        device_count_held((int64_t)ROUND_UP(bytes, GRANULE));
    return added ? added->start : 0;
}

address device_buffer(device_queue *q, size_t bytes) {
    bytes = ROUND_UP(bytes, ALIGNMENT);
    if (!bytes || bytes >= LEAST_ALONE)
        return bytes ? allocate_on_device(q, bytes) : 0;
    if (bytes > q->block_bytes) {
        q->block = allocate_on_device(q, BLOCK_BYTES);
        q->block_bytes = BLOCK_BYTES;
    }
    q->block += bytes;
    q->block_bytes -= bytes;
    return is_live(q) ? q->block - bytes : 0;
}

/* An integrated GPU's host memory may come from the same heap. */
host_memory host_buffer(device_queue *q, size_t bytes) {
    const allocation *added = bytes ? allocate(q, ROUND_UP(bytes, ALIGNMENT), true) : NULL;
    host_memory mapped = {0};
    if (q->counting && device_is_integrated(q->on))
        q->held_bytes += bytes;
    if (added && note(q, vk.MapMemory(q->on->handle, added->memory, 0, VK_WHOLE_SIZE, 0, &mapped.at)))
        mapped.on_device = added->start;
    return mapped;
}

VkBuffer buffer_at(const device_queue *q, address at, VkDeviceSize *offset) {
    const allocation *holder = q->allocations;
    while (at - holder->start >= holder->bytes)
        holder = holder->next;
    *offset = at - holder->start;
    return holder->buffer;
}

void free_buffers(device_queue *q) {
    while (q->allocations) {
        allocation *first = q->allocations;
        vk.DestroyBuffer(q->on->handle, first->buffer, NULL);
        vk.FreeMemory(q->on->handle, first->memory, NULL);
        q->allocations = first->next;
        free(first);
    }
    if (!q->counting)
        device_count_held(-(int64_t)q->held_bytes);
}
