// What the caller hands to a kernel, and how a loop finds its arrays in that.
// The including file defines `real`, ARGUMENTS and INLINE.
#pragma once

namespace brainlearn {

typedef long long Long;
typedef unsigned long long Word;

// Booleans and events, one to a bit.
struct Flags { Word bits; };

// Strides are in bytes. A shared total's trial stride steps from one worker's copy to the next.
struct Argument { Long address, trial_stride, row_stride; };

// Keep in step with Job in launch.py.
struct Job {
    Long ticket, workers, tile, trials;
    Long begins, first_tick, end_tick, ends;
    Long states, tape, tape_first_tick, tape_ticks;
    Long members, alone, barriers, log, log_stride, log_capacity;
    Argument arguments[ARGUMENTS + 1];
};

template <class State, class Tape>
struct Place {
    const Job& job;
    int worker, first_trial, end_trial;
    Long tick_number;
    Tape* tape_row;  // the first trial's

    // A tile's part of the tape is one run of memory, tick after tick.
    INLINE void move_to(Long tick) {
        tick_number = tick;
        const Long row = job.tape_ticks > 1 ? tick - job.tape_first_tick : 0;
        tape_row = (Tape*)job.tape + first_trial * job.tape_ticks + row * (end_trial - first_trial);
    }
    INLINE State& state(int trial) const { return ((State*)job.states)[trial]; }
    INLINE Tape& tape(int trial) const { return tape_row[trial - first_trial]; }

    template <class T> INLINE T* series(int argument, Long trial, Long row) const {
        const Argument& it = job.arguments[argument];
        return (T*)(it.address + trial * it.trial_stride + row * it.row_stride);
    }
    template <class T> INLINE T* trial(int argument, int trial) const { return series<T>(argument, trial, 0); }
    template <class T> INLINE T* total(int argument) const { return series<T>(argument, worker, 0); }
    template <class T> INLINE const T* shared(int argument) const { return (const T*)job.arguments[argument].address; }
    template <class T> INLINE const T* tick(int argument) const { return shared<T>(argument) + tick_number; }
};

}  // namespace brainlearn
