/* The Vulkan device that all of a process's backends share, and its pipelines. */
#pragma once

#define VK_NO_PROTOTYPES
#include <pthread.h>
#include <vulkan/vulkan_core.h>

#include "backend/gpu_module.h"

/* The module links to no Vulkan library; it asks the loader for these. */
/* clang-format off */
#define VULKAN_CALLS(CALL) \
    CALL(AllocateCommandBuffers) CALL(AllocateMemory) CALL(BeginCommandBuffer) CALL(BindBufferMemory) \
    CALL(CmdBindPipeline) CALL(CmdCopyBuffer) CALL(CmdDispatch) CALL(CmdPipelineBarrier) \
    CALL(CmdPushConstants) CALL(CmdUpdateBuffer) CALL(CreateBuffer) CALL(CreateCommandPool) \
    CALL(CreateComputePipelines) CALL(CreateDevice) CALL(CreatePipelineCache) \
    CALL(CreatePipelineLayout) CALL(CreateSemaphore) CALL(CreateShaderModule) CALL(DestroyBuffer) \
    CALL(DestroyCommandPool) CALL(DestroySemaphore) CALL(DestroyShaderModule) CALL(EndCommandBuffer) \
    CALL(EnumerateDeviceExtensionProperties) CALL(EnumeratePhysicalDevices) CALL(FreeMemory) \
    CALL(GetBufferDeviceAddress) CALL(GetBufferMemoryRequirements) CALL(GetDeviceQueue) \
    CALL(GetPhysicalDeviceFeatures2) CALL(GetPhysicalDeviceMemoryProperties2) \
    CALL(GetPhysicalDeviceProperties2) CALL(GetPhysicalDeviceQueueFamilyProperties) \
    CALL(GetPipelineCacheData) CALL(GetSemaphoreCounterValue) CALL(MapMemory) CALL(QueueSubmit) \
    CALL(WaitSemaphores)
/* clang-format on */

typedef struct vulkan_calls {
#define DECLARE(name) PFN_vk##name name;
    VULKAN_CALLS(DECLARE)
#undef DECLARE
} vulkan_calls;

extern vulkan_calls vk;

/* f16 [m][k] times f16 [k][n] into f32, by a subgroup of so many lanes. All 0 on the plain path. */
typedef struct matrix_shape {
    int m, n, k, lanes;
} matrix_shape;

typedef struct vulkan_device {
    VkPhysicalDevice physical;
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    const char *unfit; /* NULL, or what it lacks */
    uint32_t heap, family;
    uint64_t largest_buffer;
    int subgroup_size;
    bool has_budget, is_portability_subset;
    bool packs_to_nearest; /* its own conversion to f16 is known to round to the nearest */
    matrix_shape matrices;

    /* Set by device_start(). */
    VkDevice handle;
    VkQueue queue;
    VkPipelineLayout layout;
    pthread_mutex_t queue_lock;
} vulkan_device;

static inline bool device_is_software(const vulkan_device *on) {
    return on->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
}

static inline bool device_is_integrated(const vulkan_device *on) {
    return on->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
}

static inline bool device_is_discrete(const vulkan_device *on) {
    return !device_is_software(on) && !device_is_integrated(on);
}

/* device.c */

/* The one that INGOT_VULKAN_DEVICE names, or else the best. */
vulkan_device *device_choose(error *err);
/* NULL past the last. */
const vulkan_device *device_at(int index);
void device_report(const vulkan_device *on, gpu_report *report);
/* Does nothing the second time. */
VkResult device_start(vulkan_device *on);
/* Counts what the backends hold, for a driver that does not. */
void device_count_held(int64_t bytes);

/* pipelines.c */

typedef enum shader {
    SHADER_ATTEND,
    SHADER_DELTA,
    SHADER_FINISH,
    SHADER_HEADS,
    SHADER_LATENT,
    SHADER_LISTS,
    SHADER_MAP,
    SHADER_MERGE,
    SHADER_NORM,
    SHADER_PANELS,
    SHADER_RESTORE,
    SHADER_ROUTE,
    SHADER_SAMPLE,
    SHADER_VECTORS,
    SHADER_COOPERATIVE_PANELS, /* from here on they use cooperative matrices */
    SHADER_COOPERATIVE_TILES,
} shader;

enum {
    KERNEL_CONSTANTS = 6,
    PUSH_BYTES = 128,
};

/* A shader and its specialization constants, by their ids. The device's matrix_shape follows those, and then
 * its packs_to_nearest. */
typedef struct kernel {
    shader code;
    int32_t constants[KERNEL_CONSTANTS];
} kernel;

/* Compiles it on first use. */
VkResult pipeline_for(const vulkan_device *on, const kernel *wanted, VkPipeline *out);
/* Whether the driver has failed to compile one, other than for want of memory. */
bool pipelines_have_failed(void);
/* Writes the pipeline cache to disk, if anything has been compiled since the last time. */
void pipelines_save(const vulkan_device *on);
