// All that a generated CPU kernel needs. It defines `real`, ARGUMENTS and BACKWARD first.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define SEPARATE __attribute__((noinline))

#include "elementary.h"
#include "products.h"

namespace brainlearn {

// Decaying float32 values soon become denormal, which is slow. The flag must not outlive the call.
struct FlushToZero {
#ifdef __SSE2__
    const unsigned saved = __builtin_ia32_stmxcsr();
    FlushToZero() { if (sizeof(real) == 4) __builtin_ia32_ldmxcsr(saved | 0x8040); }
    ~FlushToZero() { __builtin_ia32_ldmxcsr(saved); }
#endif
};

// Ask for the same place in the tape's next row.
template <class At> INLINE void fetch_ahead(const At& at, const void* place) {
    const Long row = (at.end_trial - at.first_trial) * Long(sizeof *at.tape_row);
    __builtin_prefetch((const void*)(Long(place) + (BACKWARD ? -row : row)), 0, 2);
}

// Every thread runs this. A share of the trials is the same whichever thread takes it.
template <class Function> INLINE void take_shares(Long& ticket, Long shares, Long total, Function function) {
    for (Long share; (share = __atomic_fetch_add(&ticket, 1, __ATOMIC_RELAXED)) < shares;)
        function(share, total * share / shares, total * (share + 1) / shares);
}

template <class At, void begin(const At&), void tick(const At&), void end(const At&)>
INLINE void work(void* address) {
    Job& job = *(Job*)address;
    FlushToZero flush;
    take_shares(job.ticket, job.workers, job.trials, [&](int worker, int first, int last) {
        for (; first < last; first += job.tile) {
            At at{job, worker, first, first + job.tile < last ? int(first + job.tile) : last};
            if (job.begins) begin(at);
            for (Long done = 0; done < job.end_tick - job.first_tick; ++done) {
                at.move_to(BACKWARD ? job.end_tick - 1 - done : job.first_tick + done);
                tick(at);
            }
            if (job.ends) end(at);
        }
    });
}

}  // namespace brainlearn
