// Warps, and the few things that only a GPU's compiler understands.
#pragma once

#define INLINE __device__ __forceinline__

namespace brainlearn {

constexpr int WARP = 32, SECTOR = 32;
constexpr unsigned ALL_LANES = ~0u;

INLINE int lane() { return threadIdx.x % WARP; }
INLINE long long thread_in_grid() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE long long threads_in_grid() { return (long long)gridDim.x * blockDim.x; }
INLINE unsigned lanes_below(int count) { return count >= WARP ? ALL_LANES : (1u << count) - 1; }

// Lanes `nearest` to `farthest` apart add up their values, and the first of them gets the sum.
template <int nearest = 1, int farthest = WARP / 2, class T> INLINE T warp_sum(T value) {
#pragma unroll
    for (int distance = farthest; distance >= nearest; distance /= 2) value += __shfl_down_sync(ALL_LANES, value, distance);
    return value;
}

// The sum of `count` over this lane and all below it.
INLINE int running_total(int count) {
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int other = __shfl_up_sync(ALL_LANES, count, distance);
        if (lane() >= distance) count += other;
    }
    return count;
}

#ifdef __CUDA_ARCH__
extern __shared__ __align__(64) char shared_bytes[];
INLINE char* shared_memory() { return shared_bytes; }

// Addresses arrive as integers, so the compiler must be told that they are not in shared memory.
template <class T> INLINE T* in_global(T* pointer) { return (T*)__cvta_global_to_generic((unsigned long long)pointer); }
INLINE void prefetch(const char* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// Read a word whose other bits another warp may be changing atomically.
INLINE unsigned peek(const unsigned* word) { return *word; }

// What one block wrote before the first, another sees after the second.
INLINE unsigned add_and_publish(unsigned* word, unsigned term) {
    unsigned old;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(old) : "l"(word), "r"(term) : "memory");
    return old;
}
INLINE unsigned read_published(const unsigned* word) {
    unsigned value;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}
#endif

// Copy 16 bytes from global to shared memory, by the time that finish_copies returns.
#if __CUDA_ARCH__ >= 800
template <class T> INLINE void copy_soon(T* target, const T* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(target))), "l"(source) : "memory");
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
template <class T> INLINE void copy_soon(T* target, const T* source) { *target = *source; }
INLINE void finish_copies() {}
#endif

}  // namespace brainlearn
