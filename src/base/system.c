#include "base/system.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#ifdef __GLIBC__
#include <malloc.h>
#elif defined(__APPLE__)
#include <mach-o/dyld.h>
#include <mach/mach.h>
#include <sys/sysctl.h>
#endif

#include "base/util.h"

enum {
    HUGE_PAGE = 2 << 20,
};

double system_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

struct timespec system_deadline(double seconds) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t nanoseconds = now.tv_nsec + (int64_t)(MIN(MAX(seconds, 0), 1e8) * 1e9);
    return (struct timespec){now.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

uint64_t system_random(void) {
    uint64_t value;
    if (getentropy(&value, sizeof value) == 0)
        return value;
    return mix64((uint64_t)(system_seconds() * 1e9) ^ (uint64_t)getpid() << 40);
}

/* The `index`th number after `key` on the first line of a kernel file that starts with it, or -1. */
static int64_t read_number(const char *folder, const char *name, const char *key, int index) {
    char path[PATH_MAX + 64], line[256];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    int64_t value = -1;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *at = line + strlen(key), *end;
        for (int i = 0; i <= index; i++, at = end) {
            value = strtoll(at, &end, 10);
            value = end == at ? -1 : value;
        }
        break;
    }
    fclose(file);
    return value;
}

/* The least that `limit_in` finds in this process's cgroups and their ancestors, of either version. */
static int64_t tightest_cgroup_limit(int64_t (*limit_in)(const char *folder)) {
    int64_t least = INT64_MAX;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file)
        return least;
    char line[PATH_MAX - 32], folder[PATH_MAX];
    while (fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = 0;
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group)
            continue;
        *group++ = 0;
        for (char *cut = group + strlen(group); cut; cut = strrchr(group, '/')) {
            *cut = 0;
            snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s%s", controllers + 1, group);
            int64_t limit = limit_in(folder);
            least = limit >= 0 ? MIN(least, limit) : least;
        }
    }
    fclose(file);
    return least;
}

static int64_t cpu_limit_in(const char *folder) {
    int64_t quota = read_number(folder, "cpu.max", "", 0), period = read_number(folder, "cpu.max", "", 1);
    if (quota < 0) {
        quota = read_number(folder, "cpu.cfs_quota_us", "", 0);
        period = read_number(folder, "cpu.cfs_period_us", "", 0);
    }
    return quota > 0 && period > 0 ? MAX(quota / period, 1) : -1;
}

/* Cached file pages count as free: the kernel gives them up on demand. */
static int64_t memory_left_in(const char *folder) {
    int64_t limit = read_number(folder, "memory.max", "", 0);
    int64_t used = read_number(folder, "memory.stat", "anon ", 0);
    if (limit < 0) {
        limit = read_number(folder, "memory.limit_in_bytes", "", 0);
        used = read_number(folder, "memory.stat", "total_rss ", 0);
    }
    return limit < 0 ? -1 : MAX(limit - MAX(used, 0), 0);
}

int system_cpu_count(void) {
#ifdef __APPLE__
    int count = 0;
    if (sysctlbyname("hw.perflevel0.logicalcpu", &count, &(size_t){sizeof count}, NULL, 0) == 0 && count > 0)
        return count;
#endif
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

static int64_t usable_cores(void) {
#ifdef __linux__
    cpu_set_t allowed, cores;
    CPU_ZERO(&cores);
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
            if (!CPU_ISSET(cpu, &allowed))
                continue;
            char folder[64];
            snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
            int64_t first = read_number(folder, "thread_siblings_list", "", 0);
            CPU_SET(first >= 0 && first < CPU_SETSIZE ? first : cpu, &cores);
        }
        return CPU_COUNT(&cores);
    }
#endif
    return system_cpu_count();
}

int system_thread_count(void) {
    int64_t cores = usable_cores(), quota = tightest_cgroup_limit(cpu_limit_in);
    return (int)MAX(MIN(cores, quota), 1);
}

/* What is free, or cached and given up on demand; negative if the system does not say. */
static int64_t machine_memory_left(void) {
#ifdef __APPLE__
    vm_statistics64_data_t pages;
    mach_port_t host = mach_host_self();
    kern_return_t status = host_statistics64(host, HOST_VM_INFO64, (host_info64_t)&pages,
                                             &(mach_msg_type_number_t){HOST_VM_INFO64_COUNT});
    mach_port_deallocate(mach_task_self(), host);
    if (status != KERN_SUCCESS)
        return -1;
    /* Pages that were read ahead count both as free and as a file's. */
    return ((int64_t)pages.free_count - pages.speculative_count + pages.external_page_count +
            pages.purgeable_count) *
           (int64_t)vm_kernel_page_size;
#else
    return read_number("/proc", "meminfo", "MemAvailable:", 0) * 1024;
#endif
}

uint64_t system_available_memory(void) {
    int64_t left = machine_memory_left();
    int64_t machine = left >= 0 ? left : (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
    int64_t group = tightest_cgroup_limit(memory_left_in);
    return (uint64_t)MIN(machine, group);
}

uint64_t system_peak_memory(void) {
    /* On Linux getrusage() remembers the parent's peak across exec, so it only serves elsewhere. */
    int64_t kib = read_number("/proc/self", "status", "VmHWM:", 0);
    struct rusage usage;
    if (kib >= 0)
        return (uint64_t)kib * 1024;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? (uint64_t)usage.ru_maxrss : 0;
}

void system_trim_heap(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void system_keep_heaps_small(void) {
#ifdef __GLIBC__
    mallopt(M_MXFAST, 0); /* small blocks are merged as they are freed */
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    mallopt(M_TRIM_THRESHOLD, 1 << 20);
    mallopt(M_ARENA_MAX, 8); /* each keeps some free memory, and by default there are 8 for every core */
#endif
}

void system_reset_peak_memory(void) {
    system_trim_heap();
    FILE *file = fopen("/proc/self/clear_refs", "we");
    if (!file)
        return;
    fputs("5", file);
    fclose(file);
}

bool system_program_path(char *out, size_t size) {
#ifdef __APPLE__
    return _NSGetExecutablePath(out, &(uint32_t){(uint32_t)size}) == 0;
#else
    return snprintf(out, size, "/proc/self/exe") < (int)size;
#endif
}

void *system_open_library(const char *name, int flags) {
#ifdef __APPLE__
    char path[PATH_MAX];
    snprintf(path, sizeof path, "@rpath/%s", name);
    name = path;
#endif
    return dlopen(name, flags);
}

static size_t whole_pages(size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return ROUND_UP(MAX(size, 1), page);
}

void *system_alloc_pages(size_t size, bool huge) {
    if (size > SIZE_MAX / 4)
        return NULL;
    size = whole_pages(size);
    size_t slack = huge && size >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *start =
        mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    if (!slack)
        return start;
    size_t lead = -(uintptr_t)start % HUGE_PAGE;
    if (lead)
        munmap(start, lead);
    munmap(start + lead + size, slack - lead);
#ifdef MADV_HUGEPAGE
    madvise(start + lead, size, MADV_HUGEPAGE);
#endif
    return start + lead;
}

void system_free_pages(void *pages, size_t size) {
    if (pages)
        munmap(pages, whole_pages(size));
}

void system_drop_mapped(const void *data, size_t size) {
    size_t lead = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)data - lead, size + lead, MADV_DONTNEED);
}

int system_open_unnamed(const char *folder, unsigned mode) {
#ifdef O_TMPFILE
    if (access("/proc/self/fd", X_OK) == 0)
        return open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, (mode_t)mode);
#endif
    (void)folder, (void)mode;
    return -1;
}

bool system_name_file(int fd, const char *path) {
    char self[64];
    snprintf(self, sizeof self, "/proc/self/fd/%d", fd);
    return linkat(AT_FDCWD, self, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0;
}

bool system_reserve_file(int fd, uint64_t size) {
#ifdef __linux__
    if (fallocate(fd, 0, 0, (off_t)size) == 0)
        return true;
    if (errno != EOPNOTSUPP && errno != ENOSYS)
        return false;
#elif defined(__APPLE__)
    fstore_t room = {.fst_flags = F_ALLOCATEALL, .fst_posmode = F_PEOFPOSMODE, .fst_length = (off_t)size};
    if (fcntl(fd, F_PREALLOCATE, &room) != 0 && errno == ENOSPC)
        return false;
#endif
    return ftruncate(fd, (off_t)size) == 0;
}

bool system_sync_file(int fd) {
#ifdef __APPLE__
    /* There fsync() stops at the drive's cache. Network file systems have nothing better. */
    if (fcntl(fd, F_FULLFSYNC) == 0)
        return true;
    if (errno != ENOTSUP && errno != ENOTTY && errno != EINVAL)
        return false;
#endif
    return fsync(fd) == 0;
}
