/* Stands in for Vulkan's loader, and passes every call on to the one that REAL_LOADER names.
 *
 * The device is lost once the file that LOSE_DEVICE names exists. With POSE_AS_GPU, Mesa's device is called a
 * GPU, and its compilations, dispatches and submissions are printed. REFUSED_SHADER is the number of a
 * compilation that fails, and MOLTENVK a version of that driver to pose as. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

static PFN_vkVoidFunction real_describe, real_compile, real_dispatch, real_submit;

static long setting(const char *name) {
    const char *value = getenv(name);
    return value ? strtol(value, NULL, 10) : 0;
}

static void tell(const char *event) {
    if (setting("POSE_AS_GPU"))
        fputs(event, stderr);
}

static void describe(VkPhysicalDevice device, VkPhysicalDeviceProperties2 *all) {
    ((PFN_vkGetPhysicalDeviceProperties2)real_describe)(device, all);
    if (setting("POSE_AS_GPU"))
        all->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    if (!setting("MOLTENVK"))
        return;
    all->properties.driverVersion = (uint32_t)setting("MOLTENVK");
    for (VkBaseOutStructure *next = all->pNext; next; next = next->pNext)
        if (next->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES)
            ((VkPhysicalDeviceDriverProperties *)next)->driverID = VK_DRIVER_ID_MOLTENVK;
}

static VkResult compile(VkDevice device, VkPipelineCache cache, uint32_t count,
                        const VkComputePipelineCreateInfo *info, const VkAllocationCallbacks *allocator,
                        VkPipeline *out) {
    static long number;
    tell("<compile>");
    if (++number == setting("REFUSED_SHADER"))
        return VK_ERROR_INITIALIZATION_FAILED;
    return ((PFN_vkCreateComputePipelines)real_compile)(device, cache, count, info, allocator, out);
}

static void dispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    tell("<dispatch>");
    ((PFN_vkCmdDispatch)real_dispatch)(commands, x, y, z);
}

static VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo *batches, VkFence fence) {
    const char *sign = getenv("LOSE_DEVICE");
    tell("<submit>");
    return sign && access(sign, F_OK) == 0 ? VK_ERROR_DEVICE_LOST
                                           : ((PFN_vkQueueSubmit)real_submit)(queue, count, batches, fence);
}

__attribute__((visibility("default"))) PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance,
                                                                                const char *name) {
    static const struct {
        const char *name;
        PFN_vkVoidFunction ours, *real;
    } replaced[] = {
        {"vkGetPhysicalDeviceProperties2", (PFN_vkVoidFunction)describe, &real_describe},
        {"vkCreateComputePipelines", (PFN_vkVoidFunction)compile, &real_compile},
        {"vkCmdDispatch", (PFN_vkVoidFunction)dispatch, &real_dispatch},
        {"vkQueueSubmit", (PFN_vkVoidFunction)submit, &real_submit},
    };
    void *loader = dlopen(getenv("REAL_LOADER"), RTLD_NOW | RTLD_LOCAL);
    PFN_vkGetInstanceProcAddr find =
        loader ? (PFN_vkGetInstanceProcAddr)dlsym(loader, "vkGetInstanceProcAddr") : NULL;
    PFN_vkVoidFunction found = find ? find(instance, name) : NULL;
    for (size_t i = 0; found && i < sizeof replaced / sizeof *replaced; i++) {
        if (strcmp(name, replaced[i].name) == 0) {
            *replaced[i].real = found;
            return replaced[i].ours;
        }
    }
    return found;
}
