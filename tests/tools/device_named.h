/* The device that a test names. */
#pragma once

#include <string.h>

#include "backend/backend.h"

/* The CPU for NULL. */
static inline device device_named(const char *name) {
    if (name && strcmp(name, "vulkan") == 0)
        return DEVICE_VULKAN;
    return name && strcmp(name, "cuda") == 0 ? DEVICE_CUDA : DEVICE_CPU;
}
