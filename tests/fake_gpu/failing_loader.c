/* Stands in for Vulkan's loader, and passes every call on to the one that REAL_LOADER names. The device is
 * lost once the file that LOSE_DEVICE names exists. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

static PFN_vkQueueSubmit real_submit;

static VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo *batches, VkFence fence) {
    const char *sign = getenv("LOSE_DEVICE");
    return sign && access(sign, F_OK) == 0 ? VK_ERROR_DEVICE_LOST : real_submit(queue, count, batches, fence);
}

__attribute__((visibility("default"))) PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance,
                                                                                const char *name) {
    void *loader = dlopen(getenv("REAL_LOADER"), RTLD_NOW | RTLD_LOCAL);
    PFN_vkGetInstanceProcAddr find =
        loader ? (PFN_vkGetInstanceProcAddr)dlsym(loader, "vkGetInstanceProcAddr") : NULL;
    PFN_vkVoidFunction found = find ? find(instance, name) : NULL;
    if (strcmp(name, "vkQueueSubmit") != 0)
        return found;
    real_submit = (PFN_vkQueueSubmit)found;
    return (PFN_vkVoidFunction)submit;
}
