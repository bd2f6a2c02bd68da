/* Copies of whole tiles to shared memory, which report to a barrier there. From sm_90 on, the copy engine
 * (TMA) makes them, so that they do not hold up the block's ordinary loads, which are served in order. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

#if __CUDA_ARCH__ >= 900

/* On sm_120 the `cluster` form compiles to a call into the driver. The `cta` form came with CUDA 12.8, as did
 * sm_120. */
#if CUDART_VERSION >= 12080
#define BULK_TARGET "shared::cta"
#else
#define BULK_TARGET "shared::cluster"
#endif

DEVICE void init_copy_barrier(uint32_t barrier) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* What is read only once should be the first to leave the L2 cache. Otherwise it pushes out the kernels' code
 * and their inputs. */
DEVICE uint64_t cache_policy(bool is_read_once) {
    uint64_t policy;
    if (is_read_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* One thread calls these two. */
DEVICE void copy_bytes(uint32_t to, const void *from, int bytes, uint32_t barrier, uint64_t policy) {
    asm volatile("cp.async.bulk." BULK_TARGET ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
                 : "memory");
}

DEVICE void prefetch_bytes(const void *from, int bytes, uint64_t policy) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes),
                 "l"(policy)
                 : "memory");
}

/* The whole warp calls this, and lane `owner` has the source and the size. The bytes are read only once. */
DEVICE void copy_bulk(uint32_t to, const uint8_t *from, int bytes, uint32_t barrier, int owner) {
    if (threadIdx.x % WARP != owner)
        return;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    copy_bytes(to, from, bytes, barrier, cache_policy(true));
}

#define TEST_BARRIER "mbarrier.try_wait.parity.shared.b64"

#else

DEVICE void init_copy_barrier(uint32_t barrier) {
    asm volatile("mbarrier.init.shared.b64 [%0], 32;" ::"r"(barrier) : "memory");
}

DEVICE void copy_bulk(uint32_t to, const uint8_t *from, int bytes, uint32_t barrier, int owner) {
    from = (const uint8_t *)__shfl_sync(ALL_LANES, (uintptr_t)from, owner);
    bytes = __shfl_sync(ALL_LANES, bytes, owner);
#pragma unroll 1
    for (int at = threadIdx.x % WARP * 16; at < bytes; at += WARP * 16)
        copy_async(to + at, from + at);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#define TEST_BARRIER "mbarrier.test_wait.parity.shared.b64"

#endif

/* `parity` is 0 for the barrier's first copy, 1 for its second, and so on in turn. */
DEVICE void await_bulk(uint32_t barrier, int parity) {
    int done;
    do
        asm volatile("{ .reg .pred p; " TEST_BARRIER " p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(barrier), "r"(parity)
                     : "memory");
    while (!done);
}
