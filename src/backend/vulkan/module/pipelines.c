/* The embedded shaders, the pipelines made of them, and the driver's cache of those on disk. */
#include <stdlib.h>
#include <string.h>

#include "backend/vulkan/module/device.h"
#include "base/atomic_file.h"
#include "hub/hub.h"

enum {
    MOST_CACHE_BYTES = 128 << 20, /* a larger cache is full of older builds' pipelines, and starts anew */
};

typedef struct spirv {
    const uint32_t *words;
    size_t bytes;
} spirv;

#include "vulkan_shaders.inc"

typedef struct pipeline {
    kernel of;
    VkPipeline handle;
    struct pipeline *next;
} pipeline;

/* A process uses one device. */
static struct {
    pthread_mutex_t lock;
    pipeline *of_shader[COUNT_OF(shaders)];
    VkPipelineCache cache;
    size_t saved_bytes;
    bool is_unsaved, has_failed;
} made = {.lock = PTHREAD_MUTEX_INITIALIZER};

static const char *cache_folder(arena *mem) {
    const char *ours = hub_ingot_cache(mem, NULL);
    return ours ? arena_printf(mem, "%s/vulkan", ours) : NULL;
}

static const char *cache_path(const vulkan_device *on, const char *folder, arena *mem) {
    return folder ? arena_printf(mem, "%s/%04x-%04x.pipelines", folder, on->properties.vendorID,
                                 on->properties.deviceID)
                  : NULL;
}

/* The file is a checksum and the driver's data. Drivers notice a change of version, but not damage. */
static uint64_t checksum_of(const void *data, size_t size) {
    return fnv1a(FNV1A_START, data, size);
}

static VkResult open_cache(const vulkan_device *on) {
    arena mem = {0};
    buffer file = {0};
    const char *path = cache_path(on, cache_folder(&mem), &mem);
    VkPipelineCacheCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO};
    uint64_t checksum;
    if (path && file_read(&file, path, MOST_CACHE_BYTES, NULL) && file.size > sizeof checksum) {
        memcpy(&checksum, file.data, sizeof checksum);
        info.pInitialData = file.data + sizeof checksum;
        made.saved_bytes = file.size - sizeof checksum;
        info.initialDataSize = made.saved_bytes =
            checksum == checksum_of(info.pInitialData, made.saved_bytes) ? made.saved_bytes : 0;
    }
    VkResult result = vk.CreatePipelineCache(on->handle, &info, NULL, &made.cache);
    buffer_free(&file);
    arena_free(&mem);
    return result;
}

/* A cache that cannot be written only costs time. */
static void write_cache(const vulkan_device *on) {
    size_t size = 0;
    if (vk.GetPipelineCacheData(on->handle, made.cache, &size, NULL) != VK_SUCCESS ||
        size == made.saved_bytes)
        return;
    arena mem = {0};
    const char *folder = cache_folder(&mem), *path = cache_path(on, folder, &mem);
    uint64_t *file = malloc(sizeof *file + size);
    if (path && file && vk.GetPipelineCacheData(on->handle, made.cache, &size, file + 1) == VK_SUCCESS &&
        file_make_folders(folder, 0777, NULL)) {
        *file = checksum_of(file + 1, size);
        atomic_file_save(path, file, sizeof *file + size, 0600, NULL);
        made.saved_bytes = size;
    }
    free(file);
    arena_free(&mem);
}

void pipelines_save(const vulkan_device *on) {
    pthread_mutex_lock(&made.lock);
    if (made.is_unsaved)
        write_cache(on);
    made.is_unsaved = false;
    pthread_mutex_unlock(&made.lock);
}

static VkResult compile(const vulkan_device *on, pipeline *p) {
    enum {
        CONSTANTS = KERNEL_CONSTANTS + sizeof(matrix_shape) / sizeof(int32_t) + 1
    };
    int32_t values[CONSTANTS];
    memcpy(values, p->of.constants, sizeof p->of.constants);
    memcpy(values + KERNEL_CONSTANTS, &on->matrices, sizeof on->matrices);
    values[CONSTANTS - 1] = on->packs_to_nearest;
    VkSpecializationMapEntry entries[CONSTANTS];
    for (uint32_t id = 0; id < CONSTANTS; id++)
        entries[id] = (VkSpecializationMapEntry){id, id * sizeof *values, sizeof *values};
    VkSpecializationInfo constants = {CONSTANTS, entries, sizeof values, values};
    VkComputePipelineCreateInfo info = {VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, .layout = on->layout,
                                        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                  .stage = VK_SHADER_STAGE_COMPUTE_BIT, .pName = "main",
                                                  .pSpecializationInfo = &constants}};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = (uint32_t)on->matrices.lanes};
    if (p->of.code >= SHADER_COOPERATIVE_PANELS) {
        info.stage.pNext = &lanes;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    VkShaderModuleCreateInfo source = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                       .codeSize = shaders[p->of.code].bytes,
                                       .pCode = shaders[p->of.code].words};
    VkResult result = made.cache ? VK_SUCCESS : open_cache(on);
    if (result == VK_SUCCESS)
        result = vk.CreateShaderModule(on->handle, &source, NULL, &info.stage.module);
    if (result != VK_SUCCESS)
        return result;
    result = vk.CreateComputePipelines(on->handle, made.cache, 1, &info, NULL, &p->handle);
    vk.DestroyShaderModule(on->handle, info.stage.module, NULL);
    return result;
}

static VkResult add_pipeline(const vulkan_device *on, const kernel *wanted, VkPipeline *out) {
    pipeline *p = malloc(sizeof *p);
    if (!p)
        return VK_ERROR_OUT_OF_HOST_MEMORY;
    *p = (pipeline){*wanted, .next = made.of_shader[wanted->code]};
    VkResult result = compile(on, p);
    if (result != VK_SUCCESS) {
        made.has_failed |= result != VK_ERROR_OUT_OF_HOST_MEMORY && result != VK_ERROR_OUT_OF_DEVICE_MEMORY;
        free(p);
        return result;
    }
    made.of_shader[wanted->code] = p;
    made.is_unsaved = true;
    *out = p->handle;
    return VK_SUCCESS;
}

bool pipelines_have_failed(void) {
    pthread_mutex_lock(&made.lock);
    bool has_failed = made.has_failed;
    pthread_mutex_unlock(&made.lock);
    return has_failed;
}

VkResult pipeline_for(const vulkan_device *on, const kernel *wanted, VkPipeline *out) {
    pthread_mutex_lock(&made.lock);
    const pipeline *p = made.of_shader[wanted->code];
    while (p && memcmp(&p->of, wanted, sizeof *wanted) != 0)
        p = p->next;
    *out = p ? p->handle : VK_NULL_HANDLE;
    VkResult result = p ? VK_SUCCESS : add_pipeline(on, wanted, out);
    pthread_mutex_unlock(&made.lock);
    return result;
}
