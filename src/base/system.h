/* What the operating system knows and offers. Every call that Linux and macOS do not share is behind a
 * function here. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

/* Seconds on a monotonic clock. */
double system_seconds(void);
/* That many seconds from now, as pthread_cond_timedwait() takes it. */
struct timespec system_deadline(double seconds);
uint64_t system_random(void);

/* The logical CPUs. Here and below, a Mac's efficiency cores are left out: all threads would wait for them.
 */
int system_cpu_count(void);
/* One thread for each physical core in the affinity mask, capped by the cgroup's CPU quota. */
int system_thread_count(void);
/* Bytes that could still be allocated, within the cgroup's limit. */
uint64_t system_available_memory(void);
/* This process's highest resident size so far, in bytes. */
uint64_t system_peak_memory(void);
/* Resets that peak to the present size, where the system allows it. */
void system_reset_peak_memory(void);
/* Hands memory that was freed back to the system, where the allocator would keep it. */
void system_trim_heap(void);
/* Makes the allocator give large free ranges back at once. system_trim_heap() alone leaves the end of each
 * thread's heap resident. Call it before any other thread exists. */
void system_keep_heaps_small(void);
/* A path by which this program's own file can be read. */
bool system_program_path(char *out, size_t size);
/* dlopen() of a file name. It searches the program's library folders, and never the working folder. */
void *system_open_library(const char *name, int flags);

/* Zeroed, page-aligned memory that costs nothing until touched; NULL on failure. `huge` asks for huge pages,
 * which stream faster. */
void *system_alloc_pages(size_t size, bool huge);
void system_free_pages(void *pages, size_t size);
/* MADV_DONTNEED on a range of a read-only file mapping; reading it again faults it back in. */
void system_drop_mapped(const void *data, size_t size);

/* For atomic_file.c: O_TMPFILE (-1 where it is not supported), linkat() of such a file, and fallocate().
 * The last two set errno. */
int system_open_unnamed(const char *folder, unsigned mode);
bool system_name_file(int fd, const char *path);
bool system_reserve_file(int fd, uint64_t size);
/* Returns once the file is on the disk itself. Sets errno. */
bool system_sync_file(int fd);
