#include "backend/backend.h"

#include "backend/cpu/cpu_backend.h"

backend *backend_create_on_host(const program *prog, const backend_options *options, error *err) {
    return cpu_backend_create(prog, options, err);
}
