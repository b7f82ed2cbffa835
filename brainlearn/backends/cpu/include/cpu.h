// All that a generated CPU kernel needs. It defines `real`, ARGUMENTS and BACKWARD first.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define SEPARATE __attribute__((noinline))
// Hundreds of these, written out in one loop, would take the compiler minutes.
#ifdef LARGE
#define COSTLY SEPARATE
#else
#define COSTLY INLINE
#endif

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

INLINE void fetch_soon(const void* place) { __builtin_prefetch(place, 0, 2); }

// Ask for the same place in the tape's next row.
template <class At> INLINE void fetch_ahead(const At& at, const void* place) {
    const Long row = (at.end_trial - at.first_trial) * Long(sizeof *at.tape_row);
    fetch_soon((const void*)(Long(place) + (BACKWARD ? -row : row)));
}

// Every thread runs this. A share of the trials is the same whichever thread takes it.
template <class Function> INLINE void take_shares(Long& ticket, Long shares, Long total, Function function) {
    for (Long share; (share = __atomic_fetch_add(&ticket, 1, __ATOMIC_RELAXED)) < shares;)
        function(share, total * share / shares, total * (share + 1) / shares);
}

extern "C" int usleep(unsigned);
extern "C" int clock_gettime(int, void*);

INLINE Long nanoseconds() {
    long time[2];
    clock_gettime(0, time);
    return time[0] * 1000000000ll + time[1];
}

// Members that share a core, or lose theirs to another job, would wait a time slice at each barrier.
// So a leader that mostly waits ends the team, and does each member's share itself, with the same result.
struct Team {
    Long* lines;  // a cache line for each member: its count of barriers, and the leader's `last_round`
    bool alone;
    Long started, stalled, stalls;

    INLINE Long last_round() const { return __atomic_load_n(&lines[1], __ATOMIC_RELAXED); }

    SEPARATE void meet(int member, int members) {
        const Long round = lines[8 * member] + 1;
        if (!member && stalls > 3 && !last_round() && 4 * stalled > 3 * (nanoseconds() - started))
            __atomic_store_n(&lines[1], round, __ATOMIC_RELAXED);
        __atomic_store_n(&lines[8 * member], round, __ATOMIC_RELEASE);
        for (int other = 0; other < members; ++other) {
            const auto waits = [&] { return __atomic_load_n(&lines[8 * other], __ATOMIC_ACQUIRE) < round; };
            for (int spins = 0; spins < 2000 && waits();) ++spins;
            if (!waits()) continue;
            const Long since = nanoseconds();
            while (waits() && nanoseconds() - since < 200000) {}
            if (!waits()) continue;
            while (waits()) usleep(20);
            stalled += nanoseconds() - since, ++stalls;
        }
    }
};

// A thread's view of its trials. The `members` of a team share one trial, and each has its own totals.
template <class State, class Tape> struct Thread : Place<State, Tape> {
    int member, members;
    Team* team;

    // Where this member's share of some elements starts, or with 1 ends: on a word of flags.
    INLINE int edge(int count, int side) const {
        const int place = Long((count + 63) / 64) * (member + side) / members * 64;
        return place < count ? place : count;
    }
    INLINE void meet() const { if (!team->alone) team->meet(member, members); }
    INLINE void share(void loop(const Thread&)) const {
        if (!team->alone) return loop(*this);
        for (Thread each = *this; each.member < members; ++each.member, ++each.worker) loop(each);
    }
    INLINE Long& log_used(int trial) const { return *(Long*)(this->job.log + trial * this->job.log_stride); }
    INLINE Log log(int trial, Long used) const { return {(char*)&log_used(trial) + 64, this->job.log_capacity, used}; }
};

// Adds only to the places of one member. A branch here would be mispredicted half the time.
struct AddToOwn {
    const unsigned first, count;
    double scrap[16];

    template <class T> INLINE void operator()(T* array, int index, T value) {
        T* place = array + index;
        T* other = (T*)(scrap + (index & 15));
        asm("" : "+r"(place), "+r"(other));
        *(unsigned(index) - first < count ? place : other) += value;
    }
};

template <class At, void begin(const At&), void tick(const At&), void end(const At&), bool TEAM>
INLINE void work(void* address) {
    Job& job = *(Job*)address;
    FlushToZero flush;
    const auto run = [&](At at) {
        if (job.begins && !at.member) begin(at);
        if (TEAM) at.meet();
        for (Long done = 0; done < job.end_tick - job.first_tick; ++done) {
            at.move_to(BACKWARD ? job.end_tick - 1 - done : job.first_tick + done);
            tick(at);
            if (TEAM && !at.team->alone && at.team->last_round() && at.team->last_round() <= at.team->lines[8 * at.member]) {
                at.meet();
                if (at.member) return;
                at.team->alone = true;
            }
        }
        if (TEAM) at.meet();
        if (job.ends && !at.member) end(at);
    };
    if constexpr (TEAM) {
        const int members = job.members, ticket = __atomic_fetch_add(&job.ticket, 1, __ATOMIC_RELAXED);
        const int worker = job.alone ? ticket * members : ticket, trial = worker / members;
        Team team{(Long*)job.barriers + 8 * trial * members, bool(job.alone), nanoseconds()};
        run(At{{job, worker, trial, trial + 1}, worker % members, members, &team});
    } else {
        take_shares(job.ticket, job.workers, job.trials, [&](int worker, int first, int last) {
            for (; first < last; first += job.tile)
                run(At{{job, worker, first, first + job.tile < last ? int(first + job.tile) : last}, 0, 1});
        });
    }
}

}  // namespace brainlearn
