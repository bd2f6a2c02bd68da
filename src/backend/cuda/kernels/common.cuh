/* Launching, reductions, and the instructions that CUDA C++ has no name for. */
#pragma once

#include "backend/cuda/kernels/instructions.cuh"

constexpr unsigned ALL_LANES = 0xffffffff;

/* Every kernel asks for the same split of L1 cache and shared memory, since only then can two of them share a
 * multiprocessor. */
static inline bool claim_shared_memory(const gpu *on, const void *kernel) {
    cudaFuncAttributes attributes = {};
    cudaFuncGetAttributes(&attributes, kernel);
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                         cudaSharedmemCarveoutMaxShared);
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                on->block_shared - (int)attributes.sharedSizeBytes) == cudaSuccess;
}

/* The kernel may start early, so it must call one of the functions below that await earlier kernels. */
template <auto Kernel, class... Arguments>
void launch(const gpu *on, dim3 grid, int threads, size_t shared, Arguments... arguments) {
    [[maybe_unused]] static const bool claimed = claim_shared_memory(on, (const void *)Kernel);
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {grid, dim3(threads), shared, on->stream, &early, on->overlaps ? 1u : 0u};
    cudaLaunchKernelEx(&config, Kernel, arguments...);
}

/* Lets the next kernel start, and fetch its weights while this one waits or works. */
DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* Before this, a kernel may only read what no kernel of the batch writes. */
DEVICE void await_earlier_kernels_alone() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void await_earlier_kernels() {
    start_next_kernel();
    await_earlier_kernels_alone();
}

/* Also waits, but lets the next kernel start only afterwards. That kernel may then read at once what the
 * earlier ones wrote, and its blocks spread evenly instead of crowding onto the processors that come free
 * first. */
DEVICE void await_earlier_kernels_for_next_too() {
    await_earlier_kernels_alone();
    start_next_kernel();
}

/* Brings a kernel's argument into the constant cache, while the kernel has to wait anyway. */
template <class T> DEVICE void preload_argument(const T &argument) {
    constexpr int WORDS = sizeof argument / 4, LINE = 16;
    int seen = 0;
    UNROLL
    for (int i = 0; i < WORDS + LINE - 1; i += LINE)
        seen += ((const int *)&argument)[min(i, WORDS - 1)];
    if (seen == 0x5eed5eed) /* any use that the compiler cannot drop */
        __nanosleep(0);
}

/* Starts bringing a line into the L2 cache. */
DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Some `threads` threads, of which this is number `thread`, zero what follows `width` values of an operand's
 * row. */
DEVICE void clear_padding(half_bits *row, int width, int thread, int threads) {
#pragma unroll 1
    for (int k = width + thread; k < operand_stride(width); k += threads)
        row[operand_place(k)] = 0;
}

struct sum_of {
    template <class T> DEVICE T operator()(T a, T b) const {
        return a + b;
    }
};

struct max_of {
    template <class T> DEVICE T operator()(T a, T b) const {
        return max(a, b);
    }
};

/* Reduces each run of `Lanes` lanes, and gives all of them the result. */
template <int Lanes = WARP, class T, class Combine> DEVICE T warp_reduce(T value, Combine combine) {
    UNROLL
    for (int distance = Lanes / 2; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* Of the values of the block's first `Threads` threads. */
template <int Threads, class T, class Combine> DEVICE T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[Threads / WARP];
    value = warp_reduce(value, combine);
    __syncthreads();
    if (threadIdx.x % WARP == 0 && threadIdx.x < Threads)
        of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_reduce<Threads / WARP>(of_warp[threadIdx.x % (Threads / WARP)], combine);
}

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Starts filling 16 bytes of shared memory: `bytes` are copied, and the rest are zeros. */
DEVICE void copy_async(uint32_t to, const void *from, int bytes = 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

DEVICE void end_copy_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all of this thread's groups but the newest `Pending`. */
template <int Pending> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/* sums (16 x 8) += a (16 x 16) * b (16 x 8). With g = lane / 4 and t = lane % 4, a lane holds:
 * of a, columns 2t and 2t + 1 of row g, then of row g + 8, then both again 8 columns on;
 * of b, rows 2t and 2t + 1 of column g, then again 8 rows on;
 * of sums, columns 2t and 2t + 1 of row g, then of row g + 8. */
DEVICE void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + __expf(-x));
}

DEVICE float activate(float x, activation function) {
    if (function == ACTIVATION_GELU_ERF)
        return 0.5f * x * (1 + erff(x * 0.70710678f));
    /* The tanh form of GELU is also x times a sigmoid. */
    float steepness = function == ACTIVATION_GELU_TANH ? fmaf(0.0713548163f * x, x, 1.5957691216f) : 1;
    return __fdividef(x, 1 + __expf(-x * steepness));
}

/* What an FFN stores. `up` is 1 if it has no gate. The comparisons keep a NaN, which fminf() would drop. */
DEVICE float hidden_value(activation function, float value, float up) {
    if (function == ACTIVATION_CLAMPED_SILU) {
        value = value > SILU_LIMIT ? SILU_LIMIT : value;
        up = up > SILU_LIMIT ? SILU_LIMIT : up < -SILU_LIMIT ? -SILU_LIMIT : up;
    }
    if (function != ACTIVATION_CLAMPED_SWIGLU)
        return activate(value, function) * up * (1 / HIDDEN_SCALE);
    value = value > 7 ? 7 : value, up = up > 7 ? 7 : up < -7 ? -7 : up;
    return value * sigmoid(1.702f * value) * (up + 1) * (1 / HIDDEN_SCALE);
}
