#include "backend/cuda/cuda_backend.h"

#include <dlfcn.h>
#include <string.h>

const cuda_module *cuda_module_load(error *err) {
    /* Asking for the driver first spares a machine without a GPU the time that loading cuBLAS takes. */
    if (!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL)) {
        fail_as(err, ERROR_NOT_FOUND, "no NVIDIA driver is installed; use --device cpu");
        return NULL;
    }
    void *library = dlopen(CUDA_MODULE_FILE, RTLD_NOW | RTLD_LOCAL);
    const cuda_module *module = library ? dlsym(library, CUDA_MODULE_SYMBOL) : NULL;
    if (!module) {
        fail(err, "cannot load the CUDA module (%s); build ingot with nvcc on the PATH, or use --device cpu",
             dlerror());
        return NULL;
    }
    static const cuda_module expected = {.stamp = CUDA_MODULE_STAMP};
    if (memcmp(&module->stamp, &expected.stamp, sizeof expected.stamp) != 0) {
        fail(err, CUDA_MODULE_FILE " comes from another build of ingot; install both from the same one");
        return NULL;
    }
    return module;
}
