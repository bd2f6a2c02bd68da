/* Records commands, with the barriers between them, and submits them. */
#include <sched.h>

#include "backend/vulkan/module/queue.h"
#include "base/system.h"

/* Waking from a driver's wait can take longer than a layer does, so a short wait polls. It does not
 * where the CPU's power or time would be taken from the device. */
#define POLL_SECONDS 0.005

#define ALL_STAGES (VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT)
#define ALL_WRITES (VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT)

static void allocate_commands(device_queue *q, VkCommandBuffer *out, uint32_t count) {
    VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                        .commandPool = q->pool, .commandBufferCount = count};
    if (is_live(q))
        note(q, vk.AllocateCommandBuffers(q->on->handle, &info, out));
}

void queue_start(device_queue *q) {
    VkSemaphoreTypeCreateInfo type = {VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                      .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
    VkSemaphoreCreateInfo timeline = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, .pNext = &type};
    VkCommandPoolCreateInfo commands = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                        .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                        .queueFamilyIndex = q->on->family};
    if (is_live(q) && note(q, device_start(q->on)) &&
        note(q, vk.CreateSemaphore(q->on->handle, &timeline, NULL, &q->timeline)))
        note(q, vk.CreateCommandPool(q->on->handle, &commands, NULL, &q->pool));
    allocate_commands(q, q->ring, COMMAND_RING);
    for (size_t i = 0; i < COUNT_OF(q->staging); i++)
        q->staging[i] = host_buffer(q, STAGING_BYTES);
}

static VkResult sleep_until(const device_queue *q, ticket wanted) {
    VkSemaphoreWaitInfo info = {VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, .semaphoreCount = 1,
                                .pSemaphores = &q->timeline, .pValues = &wanted};
    return vk.WaitSemaphores(q->on->handle, &info, UINT64_MAX);
}

/* What was submitted before a failure may still be running. */
void queue_destroy(device_queue *q) {
    if (q->timeline) {
        sleep_until(q, q->submitted);
        vk.DestroyCommandPool(q->on->handle, q->pool, NULL);
        vk.DestroySemaphore(q->on->handle, q->timeline, NULL);
    }
    free_buffers(q);
}

void queue_wait(device_queue *q, ticket wanted) {
    double deadline = device_is_discrete(q->on) ? system_seconds() + POLL_SECONDS : 0;
    ticket reached = 0;
    while (is_live(q) && note(q, vk.GetSemaphoreCounterValue(q->on->handle, q->timeline, &reached)) &&
           reached < wanted && system_seconds() < deadline)
        sched_yield();
    /* Only this wait is sure to make the results visible, and to report a lost device. */
    if (is_live(q))
        note(q, sleep_until(q, wanted));
}

static void begin(device_queue *q, VkCommandBuffer commands, VkCommandBufferUsageFlags flags) {
    VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, .flags = flags};
    if (is_live(q) && note(q, vk.BeginCommandBuffer(commands, &info)))
        q->open = commands;
    q->last = COMMAND_NONE;
}

static void barrier(device_queue *q, VkPipelineStageFlags from, VkAccessFlags writes, VkPipelineStageFlags to,
                    VkAccessFlags uses) {
    VkMemoryBarrier memory = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, writes, uses};
    vk.CmdPipelineBarrier(q->open, from, to, 0, 1, &memory, 0, NULL, 0, NULL);
}

static VkCommandBuffer end(device_queue *q) {
    VkCommandBuffer commands = q->open;
    if (commands && is_live(q)) {
        barrier(q, ALL_STAGES, ALL_WRITES, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
        note(q, vk.EndCommandBuffer(commands));
    }
    q->open = NULL;
    return commands;
}

/* False if the command is to be left out, as after a failure. */
static bool start_command(device_queue *q, command_kind kind) {
    if (q->only_compiles)
        return false;
    if (!q->open) {
        ticket next = q->submitted + 1;
        if (next > COMMAND_RING)
            queue_wait(q, next - COMMAND_RING);
        begin(q, q->ring[next % COMMAND_RING], VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT);
    }
    if (!is_live(q))
        return false;
    const VkAccessFlags in_shaders = VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
    if (kind != q->last || (kind == COMMAND_TRANSFER && !q->is_beside))
        barrier(q, ALL_STAGES, ALL_WRITES, ALL_STAGES, in_shaders | VK_ACCESS_TRANSFER_READ_BIT | ALL_WRITES);
    else if (!q->is_beside)
        barrier(q, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_WRITE_BIT,
                VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, in_shaders);
    q->last = kind;
    return true;
}

void queue_copy(device_queue *q, address to, address from, size_t bytes) {
    if (bytes && start_command(q, COMMAND_TRANSFER)) {
        VkBufferCopy range = {.size = bytes};
        VkBuffer source = buffer_at(q, from, &range.srcOffset), target = buffer_at(q, to, &range.dstOffset);
        vk.CmdCopyBuffer(q->open, source, target, 1, &range);
    }
    q->is_beside = false;
}

void queue_write(device_queue *q, address to, const void *data, size_t bytes) {
    if (start_command(q, COMMAND_TRANSFER)) {
        VkDeviceSize offset;
        VkBuffer target = buffer_at(q, to, &offset);
        vk.CmdUpdateBuffer(q->open, target, offset, bytes, data);
    }
    q->is_beside = false;
}

void queue_dispatch(device_queue *q, kernel code, grid size, const void *job, size_t job_bytes) {
    VkPipeline pipeline = VK_NULL_HANDLE;
    if (is_live(q) && !note(q, pipeline_for(q->on, &code, &pipeline)))
        q->failed_to_compile = true;
    if (start_command(q, COMMAND_DISPATCH)) {
        vk.CmdBindPipeline(q->open, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
        vk.CmdPushConstants(q->open, q->on->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, (uint32_t)job_bytes, job);
        vk.CmdDispatch(q->open, (uint32_t)size.x, (uint32_t)size.y, (uint32_t)size.z);
    }
    q->is_beside = false;
}

static void submit(device_queue *q, VkCommandBuffer commands) {
    ticket next = q->submitted + 1;
    VkTimelineSemaphoreSubmitInfo value = {VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                           .signalSemaphoreValueCount = 1, .pSignalSemaphoreValues = &next};
    VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, &value,
                         .commandBufferCount = 1,       .pCommandBuffers = &commands,
                         .signalSemaphoreCount = 1,     .pSignalSemaphores = &q->timeline};
    if (!is_live(q))
        return;
    pthread_mutex_lock(&q->on->queue_lock);
    if (note(q, vk.QueueSubmit(q->on->queue, 1, &info, VK_NULL_HANDLE)))
        q->submitted = next;
    pthread_mutex_unlock(&q->on->queue_lock);
}

ticket queue_submit(device_queue *q) {
    if (q->open && !q->is_recording)
        submit(q, end(q));
    return q->submitted;
}

void queue_replay(device_queue *q, VkCommandBuffer recording) {
    queue_submit(q);
    submit(q, recording);
}

bool queue_check(const device_queue *q, error *err) {
    switch (q->status) {
    case VK_SUCCESS:
        return true;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
        return fail_memory(err);
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        return fail_as(err, ERROR_MEMORY, "the GPU is out of memory; lower --pool-tokens or --gpu-layers");
    case VK_ERROR_DEVICE_LOST:
        return fail(err, "the GPU failed: the device was lost; start ingot again");
    default:
        return fail(err, "the GPU failed%s: Vulkan error %d; update its driver, or use --device cpu",
                    q->failed_to_compile ? " to compile a shader" : "", q->status);
    }
}

bool queue_finish(device_queue *q, error *err) {
    queue_wait(q, queue_submit(q));
    return queue_check(q, err);
}

void queue_begin_recording(device_queue *q, VkCommandBuffer *recording) {
    queue_submit(q);
    if (!*recording)
        allocate_commands(q, recording, 1);
    begin(q, *recording, 0);
    q->is_recording = true;
}

void queue_end_recording(device_queue *q) {
    end(q);
    q->is_recording = false;
}
