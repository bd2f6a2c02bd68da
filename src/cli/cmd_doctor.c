#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "backend/arrays.h"
#include "backend/devices.h"
#include "base/cpu.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"
#include "cli/command.h"
#include "cli/console.h"
#include "cli/listing.h"
#include "cluster/mpi_module.h"
#include "convert/inventory.h"
#include "hub/http.h"
#include "hub/hub.h"

#define PROBED_REPO "HuggingFaceTB/SmolLM2-135M-Instruct"
#define LITTLE_MEMORY UINT64_C(2000000000)
#define LITTLE_DISK UINT64_C(10000000000)
#define BYTES_A_PARAMETER 0.75 /* q4_k_m, and a quarter more for the context and for work */

enum {
    HUB_TIMEOUT = 10, /* seconds */
};

typedef enum health {
    HEALTH_OK,
    HEALTH_WARNING, /* ingot works, but slowly or only in part */
    HEALTH_FAILED,
} health;

typedef struct finding {
    health status;
    char text[2048];
    const char *remedy; /* NULL if there is nothing to do */
} finding;

typedef struct doctor_arguments {
    bool json;
} doctor_arguments;

PRINTF_LIKE(2, 3) static void say(finding *out, const char *format, ...) {
    size_t used = strlen(out->text);
    va_list args;
    va_start(args, format);
    vsnprintf(out->text + used, sizeof out->text - used, format, args);
    va_end(args);
}

static void advise(finding *out, health status, const char *remedy) {
    if (status >= out->status) {
        out->status = status;
        out->remedy = remedy;
    }
}

/* An error reads "what happened; what to do". `remedy` is for one without the second part. */
static void report_error(finding *out, health status, const error *err, const char *remedy) {
    const char *advice = strstr(err->message, "; ");
    out->text[0] = 0;
    say(out, "%s", err->message);
    if (advice && !remedy) {
        out->text[advice - err->message] = 0;
        remedy = out->text + (advice - err->message) + 2;
    }
    advise(out, status, remedy ? remedy : "check the HF_* variables and INGOT_CACHE");
}

static void check_cpu(finding *out) {
    char name[64];
    cpu_name(name);
    isa best = ISA_COUNT - 1;
    while (!isa_supported(best))
        best--;
    say(out, "%s, with the %s kernels", name, isa_name(isa_active()));
    if (isa_active() != best)
        advise(out, HEALTH_WARNING, "unset INGOT_ISA to get this CPU's best kernels");
    else if (best == ISA_C)
        advise(out, HEALTH_WARNING,
               "these are slow; in a virtual machine, pass the host's CPU features through");
}

static void check_threads(finding *out) {
    int threads = system_thread_count();
    long online = system_cpu_count();
    say(out, "%d, on a machine of %ld logical CPUs", threads, online);
    if (2L * threads < online)
        advise(out, HEALTH_WARNING,
               "for more, widen this process's CPU affinity or its container's CPU limit");
}

static void check_memory(finding *out) {
    char size[16];
    uint64_t bytes = system_available_memory();
    say(out, "%s available, enough for about %.1f billion parameters in q4_k_m", format_size(bytes, size),
        (double)bytes / BYTES_A_PARAMETER / 1e9);
    if (bytes < LITTLE_MEMORY)
        advise(out, HEALTH_WARNING,
               "close other programs, raise the container's memory limit, or use a small model");
}

static void say_card(finding *out, const gpu_report *card) {
    char sizes[2][16];
    say(out, "%s, with %s free of %s", card->name, format_size(card->free_bytes, sizes[0]),
        format_size(card->total_bytes, sizes[1]));
}

static void check_gpu(finding *out) {
    error err;
    gpu_device gpu;
    if (gpu_open(&gpu, DEVICE_AUTO, &err)) {
        say_card(out, &gpu.card);
        say(out, ", through %s", gpu.kind == DEVICE_CUDA ? "CUDA" : "Vulkan");
    } else if (!gpu.module && err.kind == ERROR_NOT_FOUND) {
        say(out, "none found, so models run on the CPU");
        advise(out, HEALTH_OK, "if this machine has a GPU, install NVIDIA's driver, or else one for Vulkan");
    } else {
        report_error(out, HEALTH_WARNING, &err,
                     gpu.module && gpu.kind == DEVICE_CUDA ? "see whether nvidia-smi lists the GPU" : NULL);
    }
}

static void check_vulkan(finding *out) {
    error err;
    gpu_device gpu;
    gpu_report card;
    bool has_choice = gpu_open(&gpu, DEVICE_VULKAN, &err);
    for (int i = 0; gpu.module && gpu.module->list(i, &card); i++) {
        say(out, "%s%d: ", i ? "; " : "", i);
        say_card(out, &card);
        if (card.lacks)
            say(out, ", which lacks %s", card.lacks);
        else
            say(out, ", %s cooperative matrices", card.has_matrices ? "with" : "without");
        if (card.passed_over && !card.lacks)
            say(out, ", only under --device vulkan since %s", card.passed_over);
    }
    if (!*out->text) {
        say(out, "optional, and not available: %.*s", (int)strcspn(err.message, ";"), err.message);
        advise(out, HEALTH_OK,
               "for an AMD, Intel or Apple GPU, install its Vulkan driver; a build also needs glslc");
    } else if (!has_choice) {
        advise(out, HEALTH_WARNING,
               "update the driver, or set INGOT_VULKAN_DEVICE to the number of a usable device");
    }
}

static void check_mpi(finding *out) {
    error err;
    if (mpi_module_load(&err)) {
        say(out, "found, for serving from several machines");
        return;
    }
    say(out, "optional, and not available: %.*s", (int)strcspn(err.message, ";"), err.message);
    advise(out, HEALTH_OK,
           "to serve from several machines, install Open MPI; a build also needs its headers");
}

static void check_blas(finding *out) {
    error err;
    if (arrays_load_blas(&err))
        say(out, "found, for calibration");
    else
        report_error(out, HEALTH_WARNING, &err, NULL);
}

static void check_cache(finding *out) {
    error err;
    inventory stock;
    char size[16];
    if (inventory_open(&stock, &err)) {
        for (stored_kind kind = 0; kind < STORED_KINDS; kind++)
            say(out, kind == STORED_DOWNLOAD ? "%s of downloads in %s" : ", and %s of conversions in %s",
                format_size(inventory_size(&stock, kind), size), stock.folders[kind]);
    } else {
        report_error(out, HEALTH_FAILED, &err, NULL);
    }
    inventory_close(&stock);
}

static void check_room(finding *out, const char *folder, const char *purpose, const char *remedy) {
    error err;
    uint64_t bytes;
    char size[16];
    if (!folder_room(folder, &bytes, &err)) {
        say(out, "%s", err.message);
        advise(out, HEALTH_FAILED, remedy);
        return;
    }
    say(out, "%s free for %s", format_size(bytes, size), purpose);
    if (bytes < LITTLE_DISK)
        advise(out, HEALTH_WARNING,
               "free some with `ingot cache remove`, or point HF_HUB_CACHE and INGOT_CACHE at a larger disk");
}

static void check_disk(finding *out) {
    error err;
    arena mem = {0};
    const char *downloads = hub_download_cache(&mem, &err);
    const char *ours = downloads ? hub_ingot_cache(&mem, &err) : NULL;
    if (ours) {
        check_room(out, downloads, "downloads", "set HF_HUB_CACHE to a folder that you can write to");
        say(out, ", ");
        check_room(out, ours, "conversions", "set INGOT_CACHE to a folder that you can write to");
    } else {
        report_error(out, HEALTH_FAILED, &err, NULL);
    }
    arena_free(&mem);
}

static bool ask_hub(hub_settings *hub, arena *mem, error *err) {
    hub->query_timeout = MIN(hub->query_timeout, HUB_TIMEOUT);
    http_client client = {.settings = hub};
    const char *url = arena_printf(mem, "%s/api/models/" PROBED_REPO "/revision/main", hub->endpoint);
    if (!url)
        return fail_memory(err);
    json_t *info = http_query(&client, url, false, NULL, err);
    bool ok = info && (json_member_string(info, "sha") ||
                       fail(err, "the answer is not that of a hub; check HF_ENDPOINT and the proxy"));
    json_decref(info);
    http_close(&client);
    return ok;
}

/* A mirror's address may hold a password, and this report gets pasted into bug reports. */
static const char *host_of(const char *url) {
    const char *host = strstr(url, "://") + 3, *at = memchr(host, '@', strcspn(host, "/"));
    return at ? at + 1 : host;
}

static void check_hub(finding *out) {
    error err;
    arena mem = {0};
    hub_settings hub;
    bool readable = hub_settings_read(&hub, &mem, &err);
    if (readable && hub.offline) {
        say(out, "offline, so only cached and local models can be used");
        advise(out, HEALTH_WARNING, "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download");
    } else if (readable && ask_hub(&hub, &mem, &err)) {
        say(out, "%s answers, %s a token", host_of(hub.endpoint), hub.token ? "with" : "without");
        advise(out, HEALTH_OK, hub.token ? NULL : "for gated and private models, set HF_TOKEN");
    } else if (readable && err.kind == ERROR_NOT_FOUND) {
        say(out, "%s answers, but does not have " PROBED_REPO, host_of(hub.endpoint));
        advise(out, HEALTH_WARNING,
               "unless it is a mirror of only some models, check HF_ENDPOINT and HF_TOKEN");
    } else {
        report_error(out, HEALTH_FAILED, &err, NULL);
    }
    arena_free(&mem);
}

static const struct {
    const char *name;
    void (*run)(finding *out);
} checks[] = {
    {"cpu", check_cpu},       {"threads", check_threads}, {"memory", check_memory}, {"gpu", check_gpu},
    {"vulkan", check_vulkan}, {"mpi", check_mpi},         {"blas", check_blas},     {"disk", check_disk},
    {"cache", check_cache},   {"hub", check_hub},
};

static const char *const health_names[] = {"ok", "warning", "failed"};

static void print_finding(const char *name, const finding *found) {
    printf("%-8s %-8s ", health_names[found->status], name);
    print_name(found->text);
    if (found->remedy) {
        printf("\n%18s-> ", "");
        print_name(found->remedy);
    }
    putchar('\n');
    fflush(stdout);
}

static json_t *finding_json(const finding *found) {
    return json_pack("{ss so so}", "status", health_names[found->status], "found", json_text_of(found->text),
                     "remedy", json_text_of(found->remedy));
}

static int run_doctor(void *arguments, word_list operands, error *err) {
    (void)operands;
    const doctor_arguments *args = arguments;
    json_t *all = json_object();
    bool ok = true;
    if (!args->json)
        puts("ingot " INGOT_VERSION);
    for (size_t i = 0; i < COUNT_OF(checks); i++) {
        finding found = {0};
        checks[i].run(&found);
        ok &= found.status != HEALTH_FAILED;
        json_put(&all, checks[i].name, finding_json(&found));
        if (!args->json)
            print_finding(checks[i].name, &found);
    }
    json_t *result = json_pack("{ss sb so}", "version", INGOT_VERSION, "ok", ok, "checks", all);
    if (args->json)
        ok &= console_print_json(result, err);
    else
        json_decref(result);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

static const option options[] = {
    {"--json", NULL, "print the findings as JSON", OPTION_FLAG, .offset = offsetof(doctor_arguments, json)},
    {0},
};

const command doctor_command = {
    .name = "doctor",
    .operands = "",
    .summary = "Check this machine's CPU, memory, GPU, disk and hub access, and say what to mend",
    .example = "ingot doctor --json",
    .options = options,
    .defaults = &(doctor_arguments){0},
    .size = sizeof(doctor_arguments),
    .run = run_doctor,
};
