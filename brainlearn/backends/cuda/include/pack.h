// Turn input spikes into flags, checking on the way that each is 0 or 1. `Value` is their type.
#pragma once
#include "alarm.h"

namespace brainlearn {

// Keep in step with checks.py. A row of flags has `words` of 32 bits, which start clear. Dense spikes
// have strides in values. Sparse ones have `count` values, and three rows of coordinates in `places`.
struct Packing { Alarm alarm; Long flags, values, trials, steps, neurons, words, trial_stride, step_stride, neuron_stride, places, count; };

INLINE void pack_row(const Packing& job, Long row) {
    const Value* values = (const Value*)job.values + row / job.steps * job.trial_stride + row % job.steps * job.step_stride;
    bool fault = false;
#pragma unroll 8
    for (int first = 0; first < job.neurons; first += WARP) {
        const Value value = first + lane() < job.neurons ? __ldg(values + (first + lane()) * job.neuron_stride) : Value(0);
        const unsigned bits = __ballot_sync(ALL_LANES, value == Value(1));
        if (lane() == 0) ((unsigned*)job.flags)[row * job.words + first / WARP] = bits;
        fault |= value != Value(0) && value != Value(1);
    }
    if (fault) job.alarm.ring(NOT_A_SPIKE);
}

// A repeated place is a fault too, since its values add up.
INLINE unsigned pack_value(const Packing& job, Long k) {
    const Long* const places = (const Long*)job.places + k;
    const Long trial = places[0], step = places[job.count], neuron = places[2 * job.count];
    if (trial < 0 || trial >= job.trials || step < 0 || step >= job.steps || neuron < 0 || neuron >= job.neurons) return OUTSIDE;
    const Value value = ((const Value*)job.values)[k];
    if (value != Value(1)) return value == Value(0) ? 0 : NOT_A_SPIKE;
    const unsigned bit = 1u << neuron % WARP;
    return atomicOr((unsigned*)job.flags + (trial * job.steps + step) * job.words + neuron / WARP, bit) & bit ? NOT_A_SPIKE : 0;
}

}  // namespace brainlearn

extern "C" __global__ void run(const brainlearn::Packing job) {
    using namespace brainlearn;
    const Long thread = thread_in_grid(), threads = threads_in_grid();
    if (job.places) {
        for (Long k = thread; k < job.count; k += threads)
            if (const unsigned fault = pack_value(job, k)) job.alarm.ring(fault);
    } else {
        for (Long row = thread / WARP; row < job.trials * job.steps; row += threads / WARP) pack_row(job, row);
    }
}
