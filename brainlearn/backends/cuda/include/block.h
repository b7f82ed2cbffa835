// All that a generated CUDA kernel needs. It defines `real`, ARGUMENTS, BACKWARD and WARPS first.
#pragma once

#include "warp.h"
#include "job.h"

#define INFINITE __longlong_as_double(0x7FF0000000000000ll)
#define NOT_A_NUMBER __longlong_as_double(0x7FF8000000000000ll)

namespace brainlearn {

template <class T> INLINE T select(bool condition, T a, T b) { return condition ? a : b; }
template <class To, class From> INLINE To to(From a) { return To(a); }
// A GPU saturates what is out of range, where the CPU's kernels and torch give the least integer.
template <> INLINE int to<int, double>(double a) { return abs(a) < 0x1p31 ? int(a) : -0x7FFFFFFF - 1; }
template <> INLINE int to<int, float>(float a) { return abs(a) < 0x1p31f ? int(a) : -0x7FFFFFFF - 1; }

}  // namespace brainlearn

#include "crew.h"
#include "events.h"
#include "products.h"
#include "functions.h"

namespace brainlearn {

// Only the arrays that no kernel writes are reached through pointers to const.
template <class T> INLINE T load(const T* array, int index) { return __ldg(array + index); }
template <class T> INLINE T load(T* array, int index) { return array[index]; }
template <class T> INLINE void store(T* array, int index, T value) { array[index] = value; }
template <class T> INLINE void add(T* array, int index, T value) { array[index] += value; }
template <class T> INLINE void add_atomically(T* array, int index, T value) { atomicAdd(array + index, value); }

// Lanes with the same index take turns, lowest first, so a sum rounds as it does on one thread.
template <class T> INLINE void add_in_order(T* array, int index, T value, unsigned lanes) {
    const int place = __popc(__match_any_sync(lanes, index) & lanes_below(lane()));
    for (int turn = 0; __ballot_sync(lanes, place >= turn); ++turn) {
        if (place == turn) array[index] += value;
        __syncwarp(lanes);
    }
}

struct alignas(16) Piece { unsigned words[4]; };

template <class T> INLINE void copy_together(T* target, const T* source) {
#pragma unroll 1
    for (Long piece = threadIdx.x; piece < sizeof(T) / sizeof(Piece); piece += WARPS * WARP)
        copy_soon((Piece*)target + piece, (const Piece*)source + piece);
}

template <class T> INLINE void prefetch(const T* array, int count) {
#pragma unroll 1
    for (int byte = lane() * SECTOR; byte < count * int(sizeof(T)); byte += WARP * SECTOR) prefetch((const char*)array + byte);
}

// A block's view of its trial. Shared memory holds what it can of the lists of events, the state,
// and two rows of the tape, in that order. A crew of several blocks keeps them all in global memory.
template <class State, class Tape, class Lists, int crew, bool shared_lists, bool shared_state, bool shared_tape, int SUMS>
struct Block : Place<State, Tape> {
    typedef Place<State, Tape> Global;
    static constexpr int CREW = crew;
    static constexpr bool SHARED_STATE = shared_state, SHARED_TAPE = shared_tape;
    static constexpr Long STATE_AT = shared_lists ? sizeof(Lists) : 0, TAPE_AT = STATE_AT + (shared_state ? sizeof(State) : 0);

    int warp;  // among those of the whole crew
    double sums[SUMS + 1];  // this thread's share of the gradients that every element adds to

    INLINE void meet() const {
        if constexpr (crew == 1) __syncthreads();
        else meet_at<crew>((unsigned*)this->job.barriers + WARP * this->first_trial);
    }

    // Not in_global, with which CUDA 13.0's compiler never finishes here.
    INLINE Lists& lists() const { return shared_lists ? *(Lists*)shared_memory() : ((Lists*)this->job.arguments[ARGUMENTS].address)[this->first_trial]; }
    INLINE State* global_state() const { return in_global(&Global::state(this->first_trial)); }
    INLINE State& state(int) const { return shared_state ? *(State*)(shared_memory() + STATE_AT) : *global_state(); }
    INLINE Tape* global_tape() const { return in_global(&Global::tape(this->first_trial)); }
    INLINE Tape& tape(int) const { return shared_tape ? ((Tape*)(shared_memory() + TAPE_AT))[this->tick_number & 1] : *global_tape(); }

    template <class T> INLINE T* series(int argument, Long trial, Long row) const { return in_global(Global::template series<T>(argument, trial, row)); }
    template <class T> INLINE T* trial(int argument, int trial) const { return series<T>(argument, trial, 0); }
    template <class T> INLINE T* total(int argument) const { return series<T>(argument, this->worker, 0); }
};

// Run a task on `count` warps from the `first` on, which it knows as 0 to count - 1.
template <int first, int count, class At> INLINE bool among(const At& at, int& warp) {
    warp = at.warp - first + (at.warp < first ? At::CREW * WARPS : 0);
    return count == At::CREW * WARPS || warp < count;
}

template <class At, void look_ahead(At&)> INLINE void fetch(At at, Long tick) {
    at.move_to(tick);
    if (At::SHARED_TAPE) copy_together(&at.tape(0), at.global_tape());
    if (at.warp == WARPS - 1) look_ahead(at);
}

template <class At> INLINE void settle(const At& at) {
    finish_copies();
    at.meet();
}

// One block, or one crew, runs one trial through all the ticks of a launch.
template <class At, void begin(At&), void tick(At&), void end(At&), void look_ahead(At&), void add_sums(At&)>
INLINE void work(const Job& job) {
    const int trial = blockIdx.x / At::CREW, step = BACKWARD ? -1 : 1, ticks = job.end_tick - job.first_tick;
    const int warp = blockIdx.x % At::CREW * WARPS + threadIdx.x / WARP;
    At at{{job, trial % int(job.workers), trial, trial + 1}, __shfl_sync(ALL_LANES, warp, 0)};
    Long now = BACKWARD ? job.end_tick - 1 : job.first_tick;
    if (At::SHARED_STATE) copy_together(&at.state(trial), at.global_state());
    if (ticks) fetch<At, look_ahead>(at, now);
    settle(at);
    if (job.begins) {
        begin(at);
        at.meet();
    }
    for (int left = ticks; left--; now += step) {
        if (left) fetch<At, look_ahead>(at, now + step);
        at.move_to(now);
        tick(at);
        settle(at);
    }
    add_sums(at);
    if (At::SHARED_STATE) {
#pragma unroll 1
        for (int piece = threadIdx.x; piece < sizeof(at.state(trial)) / sizeof(Piece); piece += WARPS * WARP)
            ((Piece*)at.global_state())[piece] = ((Piece*)&at.state(trial))[piece];
        __syncthreads();
    }
    if (job.ends) end(at);
}

}  // namespace brainlearn
