// Just enough of CUDA's runtime, Thrust and cuRAND to run a brian2cuda program on the host.
// The "GPU" has arrays of its own, so a copy that is left out gives wrong results, as on a real one.
#include <bits/stdc++.h>
#include <ucontext.h>

#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __host__
#define __shared__
#define __launch_bounds__(...)

using std::max, std::min;
struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {

constexpr int MOST_THREADS = 128;
inline ucontext_t home, fibers[MOST_THREADS];
inline char stacks[MOST_THREADS][1 << 16];
inline bool waiting[MOST_THREADS], on_fiber;
inline std::function<void()> kernel;

// From the top down, since brian2cuda counts on a warp reading its queue before thread 0 sets it up.
inline void run_on_fibers() {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
        getcontext(fibers + thread);
        fibers[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]}, fibers[thread].uc_link = &home;
        makecontext(fibers + thread, [] { kernel(); }, 0);
        waiting[thread] = true;
    }
    while (std::count(waiting, waiting + blockDim.x, true))
        for (threadIdx.x = blockDim.x; threadIdx.x--;)
            if (std::exchange(waiting[threadIdx.x], false)) swapcontext(&home, fibers + threadIdx.x);
}

// Fibers are slow, so only kernels that may have barriers get them.
// Threads run from the last to the first, since a GPU does not keep to the order of neurons either.
template <class Kernel> auto launch(Kernel given, bool barriers, dim3 blocks, dim3 threads, size_t = 0) {
    return [=](auto... arguments) {
        assert(blocks.x && threads.x && threads.x <= MOST_THREADS);
        gridDim = blocks, blockDim = threads, on_fiber = barriers, kernel = [&] { given(arguments...); };
        for (blockIdx.x = blocks.x; blockIdx.x--;) {
            if (barriers) run_on_fibers();
            else for (threadIdx.x = threads.x; threadIdx.x--;) given(arguments...);
        }
    };
}

}  // namespace host

inline void __syncthreads() {
    assert(host::on_fiber);
    host::waiting[threadIdx.x] = true;
    swapcontext(host::fibers + threadIdx.x, &host::home);
}
inline void __threadfence() {}
template <class T, class U> T atomicAdd(T* place, U value) { return std::exchange(*place, *place + value); }
template <class T, class U> T atomicCAS(T* place, T expected, U value) { return std::exchange(*place, *place == expected ? value : *place); }
#define SAME_BITS(name, To, From) inline To name(From value) { return __builtin_bit_cast(To, value); }
SAME_BITS(__double_as_longlong, long long, double) SAME_BITS(__longlong_as_double, double, long long)
SAME_BITS(__float_as_int, int, float) SAME_BITS(__int_as_float, float, int)

typedef enum cudaError { cudaSuccess } cudaError_t;
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaLimitMallocHeapSize };
struct cudaDeviceProp { int maxThreadsPerBlock = host::MOST_THREADS, maxThreadsPerMultiProcessor = 2048, sharedMemPerBlock = 1 << 15, warpSize = 32, multiProcessorCount = 2; };
struct cudaFuncAttributes { int maxThreadsPerBlock = host::MOST_THREADS, numRegs = 32; size_t constSizeBytes = 0, localSizeBytes = 0, sharedSizeBytes = 0; };
#define CALL(name, parameters, ...) template <class T = void> cudaError name parameters { __VA_ARGS__; return cudaSuccess; }
CALL(cudaMalloc, (T** place, size_t size), *place = (T*)memset(malloc(size), 0xAB, size))
CALL(cudaFree, (void* place), free(place))
CALL(cudaMemset, (void* place, int value, size_t size), memset(place, value, size))
CALL(cudaMemcpy, (void* to, const void* from, size_t size, int), memcpy(to, from, size))
CALL(cudaMemcpyToSymbol, (T& to, const void* from, size_t size), memcpy((void*)&to, from, size))
CALL(cudaMemGetInfo, (size_t* free, size_t* total), *free = *total = 1ul << 32)
CALL(cudaOccupancyMaxPotentialBlockSize, (int* blocks, int* threads, ...), *blocks = 2, *threads = host::MOST_THREADS)
CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks, ...), *blocks = 2)
CALL(cudaFuncGetAttributes, (...)) CALL(cudaGetDeviceProperties, (...)) CALL(cudaDeviceSetLimit, (...)) CALL(cudaSetDevice, (...))
CALL(cudaDeviceSynchronize, ()) CALL(cudaGetLastError, ()) CALL(cudaProfilerStop, ())
inline const char* cudaGetErrorString(cudaError) { return ""; }

// A network's noise is the mirror's, so nothing may draw from these.
enum curandStatus_t { CURAND_STATUS_SUCCESS, CURAND_RNG_PSEUDO_DEFAULT };
typedef int curandGenerator_t, curandState;
#define RANDOM(name, ...) inline curandStatus_t name(...) { __VA_ARGS__; return CURAND_STATUS_SUCCESS; }
RANDOM(curandCreateGenerator) RANDOM(curandDestroyGenerator) RANDOM(curandSetGeneratorOffset) RANDOM(curandSetPseudoRandomGeneratorSeed) RANDOM(curand_init)
RANDOM(curandGenerateNormal, abort()) RANDOM(curandGenerateNormalDouble, abort()) RANDOM(curandGeneratePoisson, abort())
RANDOM(curandGenerateUniform, abort()) RANDOM(curandGenerateUniformDouble, abort())
inline const char* _curandGetErrorEnum(curandStatus_t) { return ""; }

namespace thrust {

using std::pair, std::count_if, std::copy_if;
template <class T> using device_ptr = T*;
template <class T> using host_vector = std::vector<T>;
template <class T> struct device_vector : std::vector<T> {
    using std::vector<T>::vector;
    device_vector(const std::vector<T>& values) : std::vector<T>(values) {}
    struct Pointer { T* place; T* get() { return place; } };
    Pointer data() { return {std::vector<T>::data()}; }
};
template <class T> T* raw_pointer_cast(T* place) { return place; }
template <class Place> void sequence(Place first, Place end) { std::iota(first, end, 0); }
template <class Keys, class Values> void sort_by_key(Keys first, Keys end, Values values) {
    std::multimap<std::decay_t<decltype(*first)>, std::decay_t<decltype(*values)>> pairs;
    for (Keys key = first; key != end; ++key) pairs.emplace(*key, values[key - first]);
    for (const auto& each : pairs) std::tie(*first++, *values++) = each;
}
template <class Keys, class Values> pair<Keys, Values> unique_by_key(Keys first, Keys end, Values values) {
    long kept = 0;
    for (long place = 0; place < end - first; ++place)
        if (!kept || first[place] != first[kept - 1]) first[kept] = first[place], values[kept++] = values[place];
    return {first + kept, values + kept};
}

}  // namespace thrust
