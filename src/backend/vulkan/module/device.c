/* Finds the machine's Vulkan devices, and starts one. */
#include "backend/vulkan/module/device.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/vulkan/shaders/jobs.h"
#include "base/system.h"

enum {
    MOST_DEVICES = 32,
    MOST_FAMILIES = 16,
    MOST_SHAPES = 128,
    NVIDIA = 0x10de,
    /* 1.3.0. Older ones ignore a specialization constant that sizes an array, and compute wrong results. */
    LEAST_MOLTENVK = 10300,
};

#define PORTABILITY_SUBSET "VK_KHR_portability_subset"

vulkan_calls vk;
static PFN_vkGetInstanceProcAddr find_call;
static VkInstance instance;
static vulkan_device devices[MOST_DEVICES];
static int device_count;
static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int_fast64_t held_by_backends;

static bool has_extension(VkPhysicalDevice physical, const char *name) {
    uint32_t count = 0;
    vk.EnumerateDeviceExtensionProperties(physical, NULL, &count, NULL);
    VkExtensionProperties *all = calloc(count + 1, sizeof *all);
    bool found = false;
    if (all && vk.EnumerateDeviceExtensionProperties(physical, NULL, &count, all) == VK_SUCCESS)
        for (uint32_t i = 0; i < count; i++)
            found = found || strcmp(all[i].extensionName, name) == 0;
    free(all);
    return found;
}

/* A chain of the features that the module may use. */
typedef struct features {
    VkPhysicalDeviceFeatures2 first;
    VkPhysicalDeviceVulkan11Features of_1_1;
    VkPhysicalDeviceVulkan12Features of_1_2;
#ifdef INGOT_COOPERATIVE
    VkPhysicalDeviceVulkan13Features of_1_3;
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices;
#endif
} features;

static void chain_features(features *f) {
    *f = (features){.first = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &f->of_1_1, .features = {0}},
                    .of_1_1 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, .pNext = &f->of_1_2},
                    .of_1_2 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES}};
}

#ifdef INGOT_COOPERATIVE

static void chain_matrix_features(features *f) {
    f->of_1_2.pNext = &f->of_1_3;
    f->of_1_3.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES;
    f->of_1_3.pNext = &f->matrices;
    f->matrices.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR;
}

static const char *ask_for_matrices(features *f) {
    chain_matrix_features(f);
    f->of_1_2.shaderFloat16 = f->of_1_2.vulkanMemoryModel = f->of_1_2.vulkanMemoryModelDeviceScope = VK_TRUE;
    f->of_1_3.subgroupSizeControl = f->of_1_3.computeFullSubgroups = f->of_1_3.maintenance4 = VK_TRUE;
    f->matrices.cooperativeMatrix = VK_TRUE;
    return VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
}

/* The size of subgroup that the shaders would run with, or 0 if they cannot. */
static int matrix_lanes(const vulkan_device *on) {
    if (on->properties.apiVersion < VK_API_VERSION_1_3 ||
        !has_extension(on->physical, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME))
        return 0;
    features f;
    chain_features(&f);
    chain_matrix_features(&f);
    vk.GetPhysicalDeviceFeatures2(on->physical, &f.first);
    VkPhysicalDeviceVulkan11Properties of_1_1 = {.sType =
                                                     VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
    VkPhysicalDeviceVulkan13Properties of_1_3 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES,
                                                 .pNext = &of_1_1};
    vk.GetPhysicalDeviceProperties2(
        on->physical,
        &(VkPhysicalDeviceProperties2){VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &of_1_3});
    /* A device with narrow subgroups has its matrices, and the most registers a lane, at 16 lanes. */
    uint32_t lanes = MIN(of_1_3.maxSubgroupSize, of_1_3.minSubgroupSize < 32 ? 16 : 32);
    bool usable = f.matrices.cooperativeMatrix && f.of_1_2.shaderFloat16 && f.of_1_2.vulkanMemoryModel &&
                  f.of_1_2.vulkanMemoryModelDeviceScope && lanes >= of_1_3.minSubgroupSize &&
                  of_1_3.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT &&
                  of_1_1.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    return usable ? (int)lanes : 0;
}

static bool is_usable_side(uint32_t side) {
    return side == 8 || side == 16;
}

static void find_matrices(vulkan_device *on) {
    const char *plain = getenv("INGOT_VULKAN_PLAIN");
    int lanes = plain && strcmp(plain, "1") == 0 ? 0 : matrix_lanes(on);
    if (!lanes)
        return;
    VkCooperativeMatrixPropertiesKHR shapes[MOST_SHAPES];
    uint32_t count = MOST_SHAPES;
    for (uint32_t i = 0; i < count; i++)
        shapes[i] =
            (VkCooperativeMatrixPropertiesKHR){.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR list =
        (PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)find_call(
            instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    if (!list || list(on->physical, &count, shapes) < 0)
        return;
    matrix_shape *best = &on->matrices;
    for (const VkCooperativeMatrixPropertiesKHR *s = shapes; s < shapes + count; s++) {
        matrix_shape shape = {(int)s->MSize, (int)s->NSize, (int)s->KSize, lanes};
        bool has_types = s->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && s->BType == s->AType &&
                         s->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && s->ResultType == s->CType;
        if (has_types && s->scope == VK_SCOPE_SUBGROUP_KHR && is_usable_side(s->MSize) &&
            is_usable_side(s->NSize) && is_usable_side(s->KSize) && shape.m <= lanes &&
            shape.m * shape.n * shape.k > best->m * best->n * best->k)
            *best = shape;
    }
}

#else

static const char *ask_for_matrices(features *f) {
    (void)f;
    return NULL;
}

static void find_matrices(vulkan_device *on) {
    (void)on;
}

#endif

/* A queue that does no graphics is spared the desktop's work. */
static bool find_family(vulkan_device *on) {
    VkQueueFamilyProperties families[MOST_FAMILIES];
    uint32_t count = MOST_FAMILIES;
    vk.GetPhysicalDeviceQueueFamilyProperties(on->physical, &count, families);
    int best = 0;
    for (uint32_t i = 0; i < count; i++) {
        VkQueueFlags flags = families[i].queueFlags;
        int rank = flags & VK_QUEUE_COMPUTE_BIT ? 1 + !(flags & VK_QUEUE_GRAPHICS_BIT) : 0;
        on->family = rank > best ? i : on->family;
        best = MAX(best, rank);
    }
    return best > 0;
}

/* An integrated GPU's own heap may be only a small part of the memory that it can use. */
static void find_heap(vulkan_device *on) {
    VkPhysicalDeviceMemoryProperties2 memory = {.sType =
                                                    VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
    vk.GetPhysicalDeviceMemoryProperties2(on->physical, &memory);
    on->memory = memory.memoryProperties;
    uint64_t largest = 0;
    for (uint32_t i = 0; i < on->memory.memoryHeapCount; i++) {
        VkMemoryHeap heap = on->memory.memoryHeaps[i];
        if (heap.size > largest &&
            (device_is_integrated(on) || heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)) {
            largest = heap.size;
            on->heap = i;
        }
    }
    on->has_budget = has_extension(on->physical, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
}

/* Returns what the device lacks, or NULL. */
static const char *examine(vulkan_device *on) {
    VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    vk.GetPhysicalDeviceProperties2(on->physical, &all);
    on->properties = all.properties;
    find_heap(on);
    if (on->properties.apiVersion < VK_API_VERSION_1_2)
        return "Vulkan 1.2";
    VkPhysicalDeviceVulkan13Properties of_1_3 = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES,
                                                 .maxBufferSize = UINT32_MAX};
    VkPhysicalDeviceVulkan11Properties of_1_1 = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES,
        .pNext = on->properties.apiVersion >= VK_API_VERSION_1_3 ? &of_1_3 : NULL};
    VkPhysicalDeviceDriverProperties driver = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES,
                                               .pNext = &of_1_1};
    all.pNext = &driver;
    vk.GetPhysicalDeviceProperties2(on->physical, &all);
    if (driver.driverID == VK_DRIVER_ID_MOLTENVK && on->properties.driverVersion < LEAST_MOLTENVK)
        return "MoltenVK 1.3.0 or newer";
    on->packs_to_nearest = on->properties.vendorID == NVIDIA;
    on->subgroup_size = (int)of_1_1.subgroupSize;
    /* The shaders count a matrix's bytes in 32 bits. */
    on->largest_buffer =
        MIN(MIN(of_1_1.maxMemoryAllocationSize, of_1_3.maxBufferSize), UINT32_MAX) & ~(uint64_t)0xffff;
    on->is_portability_subset = has_extension(on->physical, PORTABILITY_SUBSET);
    features f;
    chain_features(&f);
    vk.GetPhysicalDeviceFeatures2(on->physical, &f.first);
    const VkPhysicalDeviceLimits *limits = &on->properties.limits;
    if (!f.first.features.shaderInt64 || !f.of_1_2.bufferDeviceAddress)
        return "64-bit buffer addresses";
    if (!(of_1_1.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_ARITHMETIC_BIT) || on->subgroup_size < 4)
        return "subgroup arithmetic";
    if (limits->maxComputeSharedMemorySize < 32768 || limits->maxComputeWorkGroupSize[0] < ROW_THREADS)
        return "workgroups of 256 with 32 KB of shared memory";
    if (!f.of_1_2.timelineSemaphore || !find_family(on))
        return "a compute queue with timeline semaphores";
    find_matrices(on);
    return NULL;
}

/* MoltenVK's devices are listed only on request, and an older loader does not know the request. */
static bool start_instance(void) {
    void *loader = system_open_library(VULKAN_LOADER, RTLD_NOW | RTLD_LOCAL);
    find_call = loader ? (PFN_vkGetInstanceProcAddr)dlsym(loader, "vkGetInstanceProcAddr") : NULL;
    if (!find_call)
        return false;
    PFN_vkCreateInstance create = (PFN_vkCreateInstance)find_call(NULL, "vkCreateInstance");
    VkApplicationInfo about = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "ingot",
                               .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo plain = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &about},
                         portable = plain;
    const char *extension = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
    portable.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    portable.enabledExtensionCount = 1;
    portable.ppEnabledExtensionNames = &extension;
    VkResult result = create(&portable, NULL, &instance);
    return (result == VK_ERROR_EXTENSION_NOT_PRESENT ? create(&plain, NULL, &instance) : result) ==
           VK_SUCCESS;
}

static void find_devices(void) {
    if (!start_instance())
        return;
#define FIND(name)                                                                                           \
    vk.name = (PFN_vk##name)find_call(instance, "vk" #name);                                                 \
    has_all &= vk.name != NULL;
    bool has_all = true;
    VULKAN_CALLS(FIND)
#undef FIND
    VkPhysicalDevice found[MOST_DEVICES];
    uint32_t count = MOST_DEVICES;
    if (!has_all || vk.EnumeratePhysicalDevices(instance, &count, found) < 0)
        return;
    for (; device_count < (int)count; device_count++) {
        vulkan_device *on = &devices[device_count];
        on->physical = found[device_count];
        on->unfit = examine(on);
    }
}

const vulkan_device *device_at(int index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_devices);
    return index < device_count ? &devices[index] : NULL;
}

/* Whoever hides NVIDIA's cards from CUDA does not expect them to be used another way. */
static const char *why_passed_over(const vulkan_device *on) {
    if (device_is_software(on))
        return "it is a software device";
    return on->properties.vendorID == NVIDIA && getenv("CUDA_VISIBLE_DEVICES") ? "CUDA_VISIBLE_DEVICES is set"
                                                                               : NULL;
}

static uint64_t merit_of(const vulkan_device *on) {
    uint64_t rank = on->unfit                  ? 0
                    : device_is_software(on)   ? 1
                    : why_passed_over(on)      ? 2
                    : device_is_integrated(on) ? 3
                                               : 4;
    return rank << 56 | on->memory.memoryHeaps[on->heap].size;
}

vulkan_device *device_choose(error *err) {
    if (!device_at(0)) {
        fail_as(err, ERROR_NOT_FOUND,
                "no Vulkan device was found; install the GPU's driver, or use --device cpu");
        return NULL;
    }
    const char *named = getenv("INGOT_VULKAN_DEVICE");
    long best = 0;
    for (int i = 1; i < device_count; i++)
        best = merit_of(&devices[i]) > merit_of(&devices[best]) ? i : best;
    char *end = NULL;
    best = named && *named ? strtol(named, &end, 10) : best;
    if ((end && *end) || best < 0 || best >= device_count)
        fail(err, "INGOT_VULKAN_DEVICE must be a number from 0 to %d; `ingot doctor` lists the devices",
             device_count - 1);
    else if (devices[best].unfit)
        fail_as(err, device_is_software(&devices[best]) ? ERROR_NOT_FOUND : ERROR_FAILED,
                "the %s lacks %s; update its driver, or use --device cpu",
                devices[best].properties.deviceName, devices[best].unfit);
    else
        return &devices[best];
    return NULL;
}

void device_count_held(int64_t bytes) {
    held_by_backends += bytes;
}

void device_report(const vulkan_device *on, gpu_report *report) {
    uint64_t total = on->memory.memoryHeaps[on->heap].size, allowed = total / 10 * 9,
             held = (uint64_t)held_by_backends;
    if (on->has_budget && !device_is_software(on)) {
        VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
            .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
        vk.GetPhysicalDeviceMemoryProperties2(
            on->physical, &(VkPhysicalDeviceMemoryProperties2){
                              VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, .pNext = &budget});
        allowed = MIN(budget.heapBudget[on->heap], total);
        held = budget.heapUsage[on->heap];
    }
    *report = (gpu_report){.free_bytes = allowed - MIN(held, allowed),
                           .total_bytes = total,
                           .held_bytes = held,
                           .passed_over = why_passed_over(on),
                           .lacks = on->unfit,
                           .has_matrices = on->matrices.m != 0};
    if (!device_is_discrete(on))
        report->free_bytes = MIN(report->free_bytes, system_available_memory() / 5 * 4);
    snprintf(report->name, sizeof report->name, "%.63s", on->properties.deviceName);
}

static VkResult create_device(vulkan_device *on) {
    const char *extensions[2];
    features f;
    chain_features(&f);
    f.first.features.shaderInt64 = f.of_1_2.bufferDeviceAddress = f.of_1_2.timelineSemaphore = VK_TRUE;
    VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = on->family, .queueCount = 1,
                                     .pQueuePriorities = &(float){0.5f}};
    VkDeviceCreateInfo wanted = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &f.first, .queueCreateInfoCount = 1,
                                 .pQueueCreateInfos = &queue, .ppEnabledExtensionNames = extensions};
    if (on->matrices.m)
        extensions[wanted.enabledExtensionCount++] = ask_for_matrices(&f);
    if (on->is_portability_subset)
        extensions[wanted.enabledExtensionCount++] = PORTABILITY_SUBSET;
    VkDevice handle;
    VkResult result = vk.CreateDevice(on->physical, &wanted, NULL, &handle);
    if (result != VK_SUCCESS)
        return result;
    on->handle = handle;
    vk.GetDeviceQueue(handle, on->family, 0, &on->queue);
    pthread_mutex_init(&on->queue_lock, NULL);
    return VK_SUCCESS;
}

VkResult device_start(vulkan_device *on) {
    VkPipelineLayoutCreateInfo layout = {
        VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .pushConstantRangeCount = 1,
        .pPushConstantRanges = &(VkPushConstantRange){VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_BYTES}};
    pthread_mutex_lock(&start_lock);
    VkResult result = on->handle ? VK_SUCCESS : create_device(on);
    if (result == VK_SUCCESS && !on->layout)
        result = vk.CreatePipelineLayout(on->handle, &layout, NULL, &on->layout);
    pthread_mutex_unlock(&start_lock);
    return result;
}
