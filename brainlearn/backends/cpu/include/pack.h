// Turn input spikes into flags, checking on the way that each is 0 or 1.
#pragma once
#include "cpu.h"

namespace brainlearn {

// Keep in step with target.py. Dense spikes are (trials, steps, neurons), with strides in values.
// Sparse ones have `count` values, and their three coordinates in rows of `places`.
struct Packing {
    Long ticket, workers, faults, flags, values, trials, steps, neurons, trial_stride, step_stride, places, count;
};

template <class T> INLINE Word packed(const T* values, int count, unsigned& faults) {
    Word bits = 0;
    if constexpr (same_type<T, real>) {
        _Pragma("GCC unroll 4") for (int first = 0; first < count; first += LANES) {
            const Vec<T> value = load(values, first, count - first < LANES ? count - first : LANES);
            const Mask one = value == splat(T(1));
            faults |= bits_of(one ^ (value != splat(T(0))));
            bits |= Word(bits_of(one)) << first;
        }
    } else {
        for (int first = 0; first < count; first += 8) {
            Word bytes = 0;
            __builtin_memcpy(&bytes, values + first, count - first < 8 ? count - first : 8);
            faults |= (bytes & 0xFEFEFEFEFEFEFEFEull) != 0;
            bits |= (bytes * 0x0102040810204080ull >> 56) << first;  // gathers each byte's low bit
        }
    }
    return bits;
}

template <class T> INLINE void pack_dense(Packing& job) {
    take_shares(job.ticket, job.workers, job.trials * job.steps, [&](Long, Long row, Long end) {
        const Long neurons = job.neurons, words = (neurons + 63) / 64;
        unsigned faults = 0;
        for (; row < end; ++row) {
            const T* values = (const T*)job.values + row / job.steps * job.trial_stride + row % job.steps * job.step_stride;
            Word* flags = (Word*)job.flags + row * words;
            for (Long word = 0; word < neurons / 64; ++word) flags[word] = packed(values + 64 * word, 64, faults);
            if (neurons % 64) flags[words - 1] = packed(values + neurons / 64 * 64, neurons % 64, faults);
        }
        if (faults) __atomic_store_n(&job.faults, 1, __ATOMIC_RELAXED);
    });
}

}  // namespace brainlearn

extern "C" void pack_reals(brainlearn::Packing* job) { brainlearn::pack_dense<real>(*job); }
extern "C" void pack_bytes(brainlearn::Packing* job) { brainlearn::pack_dense<unsigned char>(*job); }

// The flags start clear. A repeated place is a fault too, since its values add up.
extern "C" void pack_sparse(brainlearn::Packing* given) {
    using namespace brainlearn;
    const Packing job = *given;
    const Word *trials = (const Word*)job.places, *steps = trials + job.count, *neurons = steps + job.count;
    bool faults = false;
    for (Long k = 0; k < job.count; ++k) {
        const real value = ((const real*)job.values)[k];
        if (trials[k] >= Word(job.trials) || steps[k] >= Word(job.steps) || neurons[k] >= Word(job.neurons)) {
            given->faults = 2;
            return;
        }
        Word& word = ((Word*)job.flags)[(trials[k] * job.steps + steps[k]) * ((job.neurons + 63) / 64) + neurons[k] / 64];
        const Word bit = Word(value == 1) << neurons[k] % 64;
        faults |= (word & bit) || (value != 0 && value != 1);
        word |= bit;
    }
    given->faults = faults;
}
