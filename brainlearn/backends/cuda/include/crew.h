// What lets the blocks of a crew share one trial: a barrier, and additions that keep their order.
#pragma once

namespace brainlearn {

// Together the arrivals flip the counter's top bit, and leave the rest at zero for the next meeting.
template <int blocks> INLINE void meet_at(unsigned* counter) {
    constexpr unsigned TOP = 1u << 31;
    __syncthreads();
    if (!threadIdx.x) {
        const unsigned before = add_and_publish(counter, blockIdx.x % blocks ? 1 : TOP - (blocks - 1));
        while (!((read_published(counter) ^ before) & TOP)) {}
    }
    __syncthreads();
}

// Any thread posts a term for any target. After a barrier, one thread adds up each target's terms in
// the order of their numbers, which start at 1. A mailbox starts as zeros, and is left empty.
template <class T, int targets, int terms> struct alignas(16) Mailbox {
    struct { T value; int next; } letters[terms + 1];
    int latest[targets];

    INLINE void post(int target, T value, int number) { letters[number] = {value, atomicExch(latest + target, number)}; }

    template <int warps> INLINE void deliver(T* array, int warp) {
        for (int target = warp * WARP + lane(); target < targets; target += warps * WARP) {
            if (!latest[target]) continue;
            T sum = array[target];
            for (int number = sorted(latest[target]); number; number = letters[number].next) sum += letters[number].value;
            array[target] = sum, latest[target] = 0;
        }
    }

private:
    INLINE int merged(int a, int b) {
        const int head = min(a, b);
        for (int tail = head, other = a + b - head; other;) {
            const int next = letters[tail].next;
            if (next && next < other) tail = next;
            else letters[tail].next = other, tail = other, other = next;
        }
        return head;
    }

    // A merge sort, since a volley brings a target as many terms as it has synapses.
    INLINE int sorted(int rest) {
        int runs[32], count = 0;
        for (unsigned taken = 0;; ++taken) {
            int run = rest;
            if ((rest = letters[run].next)) letters[run].next = 0;
            for (unsigned carry = taken; count && (carry & 1 || !rest); carry >>= 1) run = merged(runs[--count], run);
            if (!rest) return run;
            runs[count++] = run;
        }
    }
};

}  // namespace brainlearn
