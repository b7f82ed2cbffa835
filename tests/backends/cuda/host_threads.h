// Just enough of CUDA to run a kernel on the host: a thread for each warp, and a fiber for each lane.
// Only __syncthreads and __syncwarp order memory, as on a GPU, so ThreadSanitizer sees races between
// any two lanes.
#pragma once
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define SANITIZER(call) call
#else
#define SANITIZER(call)
#endif
#define UNWATCHED __attribute__((noinline, no_sanitize("thread")))

struct Index { unsigned x; };
static Index blockDim, gridDim;
#define blockIdx Index{host::block_index()}
#define threadIdx Index{host::thread_index()}

namespace host {

constexpr int HOME = 32, STACK_BYTES = 256 * 1024;

struct Meeting { unsigned arrived, round; unsigned long long values[2][32]; };
// The lanes that meet are always a warp's lowest, so their number tells the meetings apart.
static Meeting meetings[32][33], ordering_meetings[32][33];
// For each block of a crew, which all run at once.
static pthread_barrier_t whole_block[32];
static char* shared;
static unsigned first_block;
static void (*kernel)();

static thread_local struct { int number, lane; ucontext_t contexts[HOME + 1]; void* fibers[HOME + 1]; } warp;

UNWATCHED static unsigned warp_in_crew() { return warp.number; }
UNWATCHED static unsigned thread_index() { return (warp.number * 32 + warp.lane) % blockDim.x; }
UNWATCHED static unsigned block_index() { return first_block + warp.number * 32 / blockDim.x; }

UNWATCHED static void switch_to(int lane) {
    ucontext_t* const own = warp.contexts + warp.lane;
    SANITIZER(__tsan_switch_to_fiber(warp.fibers[lane], lane == HOME || warp.lane == HOME ? 0 : __tsan_switch_to_fiber_no_sync));
    warp.lane = lane;
    swapcontext(own, warp.contexts + lane);
}

// Lanes take their turns from the top down, so that nothing is in order by luck.
template <bool orders> inline void meet(Meeting& meeting, unsigned count) {
    const unsigned round = __atomic_load_n(&meeting.round, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&meeting.arrived, 1, orders ? __ATOMIC_ACQ_REL : __ATOMIC_RELAXED) == (round + 1) * count)
        __atomic_store_n(&meeting.round, round + 1, orders ? __ATOMIC_RELEASE : __ATOMIC_RELAXED);
    while (__atomic_load_n(&meeting.round, orders ? __ATOMIC_ACQUIRE : __ATOMIC_RELAXED) == round) switch_to((threadIdx.x + 31) % 32);
}

inline Meeting& meeting_of(Meeting (&all)[32][33], unsigned lanes) {
    if (lanes & (lanes + 1) || !(lanes >> threadIdx.x % 32 & 1)) abort();
    return all[warp_in_crew()][__builtin_popcount(lanes)];
}

// Every lane shows a value, and gets a function that reads any lane's.
template <class T> inline auto exchange(unsigned lanes, T value) {
    Meeting& meeting = meeting_of(meetings, lanes);
    unsigned long long *values = meeting.values[__atomic_load_n(&meeting.round, __ATOMIC_RELAXED) & 1], bits = 0;
    memcpy(&bits, &value, sizeof value);
    __atomic_store_n(values + threadIdx.x % 32, bits, __ATOMIC_RELAXED);
    meet<false>(meeting, __builtin_popcount(lanes));
    return [values, lanes](int lane) {
        const unsigned long long bits = lanes >> lane & 1 ? __atomic_load_n(values + lane, __ATOMIC_RELAXED) : ~0ull;
        T result;
        memcpy(&result, &bits, sizeof result);
        return result;
    };
}

}  // namespace host

inline void __syncwarp(unsigned lanes = ~0u) { host::meet<true>(host::meeting_of(host::ordering_meetings, lanes), __builtin_popcount(lanes)); }
inline void __syncthreads() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) pthread_barrier_wait(host::whole_block + blockIdx.x - host::first_block);
    __syncwarp();
}
template <class T> inline T __shfl_sync(unsigned lanes, T value, int from) { return host::exchange(lanes, value)(from); }
template <class T> inline T __shfl_down_sync(unsigned lanes, T value, int distance) {
    const int lane = threadIdx.x % 32;
    return __shfl_sync(lanes, value, lane + distance < 32 ? lane + distance : lane);
}
template <class T> inline T __shfl_up_sync(unsigned lanes, T value, int distance) {
    const int lane = threadIdx.x % 32;
    return __shfl_sync(lanes, value, lane >= distance ? lane - distance : lane);
}
inline unsigned lanes_with(unsigned lanes, int value, int wanted) {
    const auto value_of = host::exchange(lanes, value);
    unsigned found = 0;
    for (int lane = 0; lane < __builtin_popcount(lanes); ++lane) found |= unsigned(value_of(lane) == wanted) << lane;
    return found;
}
inline unsigned __ballot_sync(unsigned lanes, bool vote) { return lanes_with(lanes, vote, 1); }
inline unsigned __match_any_sync(unsigned lanes, int value) { return lanes_with(lanes, value, value); }

inline unsigned atomicOr(unsigned* word, unsigned bits) { return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED); }
inline unsigned atomicAnd(unsigned* word, unsigned bits) { return __atomic_fetch_and(word, bits, __ATOMIC_RELAXED); }
inline int atomicExch(int* word, int value) { return __atomic_exchange_n(word, value, __ATOMIC_RELAXED); }
inline void atomicMax(unsigned long long* word, unsigned long long value) {
    for (auto old = __atomic_load_n(word, __ATOMIC_RELAXED); old < value;)
        if (__atomic_compare_exchange_n(word, &old, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return;
}
template <class T> inline void atomicAdd(T* place, T value) {
    T old, sum;
    __atomic_load(place, &old, __ATOMIC_RELAXED);
    do sum = old + value;
    while (!__atomic_compare_exchange(place, &old, &sum, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}

template <class T> inline T __ldg(const T* place) { return *place; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int min(int a, int b) { return a < b ? a : b; }
inline double __longlong_as_double(long long bits) { double value; memcpy(&value, &bits, sizeof value); return value; }

namespace brainlearn {
inline char* shared_memory() { return host::shared; }
template <class T> inline T* in_global(T* pointer) { return pointer; }
inline void prefetch(const char*) {}
inline unsigned peek(const unsigned* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
inline unsigned add_and_publish(unsigned* word, unsigned term) { return __atomic_fetch_add(word, term, __ATOMIC_RELEASE); }
inline unsigned read_published(const unsigned* word) { return sched_yield(), __atomic_load_n(word, __ATOMIC_ACQUIRE); }
inline double lgamma(double a) { int sign; return lgamma_r(a, &sign); }  // lgamma writes a global
}

namespace host {

static void run_lane() {
    kernel();
    __syncwarp();
    switch_to(HOME);
}

UNWATCHED static void* run_warp(void* number) {
    char* const stacks = (char*)malloc(32 * STACK_BYTES);
    warp.number = (long)number, warp.lane = HOME;
    SANITIZER(warp.fibers[HOME] = __tsan_get_current_fiber());
    for (int lane = 0; lane < 32; ++lane) {
        ucontext_t& context = warp.contexts[lane];
        getcontext(&context);
        context.uc_stack = {stacks + lane * STACK_BYTES, 0, STACK_BYTES};
        makecontext(&context, run_lane, 0);
        SANITIZER(warp.fibers[lane] = __tsan_create_fiber(0));
    }
    switch_to(31);
    for (int lane = 0; lane < 32; ++lane) SANITIZER(__tsan_destroy_fiber(warp.fibers[lane]));
    free(stacks);
    return nullptr;
}

// Crews run one after another. Shared memory starts as rubbish, as it does on a GPU.
template <class Parameter> void launch(void (*given)(Parameter), const void* fields, int blocks, int threads, int shared_bytes, int crew) {
    static struct { void (*function)(Parameter); const Parameter* parameter; } call;
    call = {given, (const Parameter*)fields};
    kernel = [] { call.function(*call.parameter); };
    blockDim.x = threads, gridDim.x = blocks;
    shared = (char*)aligned_alloc(64, shared_bytes);
    for (int block = 0; block < crew; ++block) pthread_barrier_init(whole_block + block, nullptr, threads / 32);
    for (first_block = 0; first_block < blocks; first_block += crew) {
        memset(shared, 0xFF, shared_bytes);
        pthread_t running[32];
        for (long number = 0; number < crew * threads / 32; ++number) pthread_create(running + number, nullptr, run_warp, (void*)number);
        for (long number = 0; number < crew * threads / 32; ++number) pthread_join(running[number], nullptr);
    }
    for (int block = 0; block < crew; ++block) pthread_barrier_destroy(whole_block + block);
    free(shared);
}

}  // namespace host
