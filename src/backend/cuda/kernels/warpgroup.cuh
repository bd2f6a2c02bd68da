/* sm_90a's products by a warpgroup of four warps (wgmma), and the barriers of a pipeline that feeds them. Use
 * them only under `#ifdef HAS_WARPGROUPS`, in kernels that the host launches if gpu.has_warpgroups. */
#pragma once

#include "backend/cuda/kernels/bulk.cuh"

constexpr int WARPGROUP = 4 * WARP;

/* These three alone work on any card. */

DEVICE void init_barrier(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* A barrier, numbered from 1 to 15, for only so many of the block's threads. */
DEVICE void meet(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUPS

/* The phase then also waits for so many bytes of copy_bytes(). */
DEVICE void arrive_expecting(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void copy_bytes(uint32_t to, const void *from, int bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk." BULK_TARGET
                 ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
}

/* Lets products and copies see what this thread has stored to shared memory. */
DEVICE void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* A warpgroup that only fetches hands its registers to those that multiply. */
template <int Count> DEVICE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count> DEVICE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/* Describes f16 in shared memory, in lines of 128 bytes that start at a multiple of 1024. Unit u of 16 bytes
 * lies at u ^ (line % 8). Adding 2 to the result moves 16 values along the lines. `next_64` is only for a
 * transposed matrix: the bytes to the lines that hold its next 64 columns. */
DEVICE uint64_t describe_lines(uint32_t address, int next_64 = 16) {
    return (address & 0x3ffff) >> 4 | (uint64_t)(next_64 >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

/* Comes between any other use of the registers and the products. */
DEVICE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void end_product_group() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all groups but the newest `Pending`. */
template <int Pending> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/* Keeps the compiler from moving a use of the sums across this point. */
template <int Count> DEVICE void pin(float (&sums)[Count]) {
    UNROLL
    for (int i = 0; i < Count; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}

/* The inputs are passed as outputs too, so that they have the same numbers whatever the count of sums. */
#define SUMS_32 "%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22"
#define SUMS_64 SUMS_32 ",%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38"
#define SUMS_96 SUMS_64 ",%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54"
#define SUMS_128 SUMS_96 ",%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70"
#define FOUR_AT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN_AT(i) FOUR_AT(i), FOUR_AT(i + 4), FOUR_AT(i + 8), FOUR_AT(i + 12)
#define OPERANDS_32 SIXTEEN_AT(0)
#define OPERANDS_64 OPERANDS_32, SIXTEEN_AT(16)
#define OPERANDS_96 OPERANDS_64, SIXTEEN_AT(32)
#define OPERANDS_128 OPERANDS_96, SIXTEEN_AT(48)
#define PRODUCT(n, left, transposes)                                                                         \
    if constexpr (2 * Count == n)                                                                            \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %6, 0; wgmma.mma_async.sync.aligned.m64n" #n                \
                 "k16.f32.f16.f16 {" SUMS_##n "}, " left ", %5, p, 1, 1, " transposes "; }"                  \
                 : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+l"(a_lines), "+l"(b), "+r"(keeps),              \
                   OPERANDS_##n)
#define EACH_PRODUCT(left, transposes)                                                                       \
    static_assert(Count % 16 == 0 && Count <= 64);                                                           \
    PRODUCT(32, left, transposes);                                                                           \
    PRODUCT(64, left, transposes);                                                                           \
    PRODUCT(96, left, transposes);                                                                           \
    PRODUCT(128, left, transposes)

/* Starts sums (64 x 2 Count) = a (64 x 16) * b, plus the old sums if it `keeps` them. Each warp has 16 rows
 * of a and of the sums, as multiply_add() has them, with four sums for each eight columns. A line of b is a
 * column, or if `Transposed` a row. */
template <bool Transposed = false, int Count>
DEVICE void start_product(float (&sums)[Count], const uint32_t (&a)[4], uint64_t b, int keeps) {
    uint32_t a0 = a[0], a1 = a[1], a2 = a[2], a3 = a[3];
    uint64_t a_lines = 0;
    if constexpr (Transposed) {
        EACH_PRODUCT("{%0,%1,%2,%3}", "1");
    } else {
        EACH_PRODUCT("{%0,%1,%2,%3}", "0");
    }
}

/* The same with a in shared memory, a row in each line. */
template <int Count>
DEVICE void start_product(float (&sums)[Count], uint64_t a_lines, uint64_t b, int keeps) {
    uint32_t a0 = 0, a1 = 0, a2 = 0, a3 = 0;
    EACH_PRODUCT("%4", "0, 0");
}

#endif
