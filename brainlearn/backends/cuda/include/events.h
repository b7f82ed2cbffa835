// Flags, which a warp handles 32 at a time, and the lists of events that are made from them.
#pragma once

namespace brainlearn {

INLINE unsigned* words_of(const Flags* flags) { return (unsigned*)flags; }
INLINE bool load(const Flags* flags, int index) { return peek(words_of(flags) + (index >> 5)) >> (index & 31) & 1; }
INLINE bool load(Flags* flags, int index) { return load((const Flags*)flags, index); }

INLINE void change_bits(unsigned* word, unsigned which, unsigned bits) {
    if (which & ~bits) atomicAnd(word, ~which | bits);
    if (which & bits) atomicOr(word, which & bits);
}
INLINE void store(Flags* flags, int index, bool value) { change_bits(words_of(flags) + (index >> 5), 1u << (index & 31), value ? ALL_LANES : 0); }

// A warp stores the flags of its lowest `lanes` from `index` on. With `whole_words`, no other flag shares their word.
template <bool whole_words> INLINE void store_together(Flags* flags, int index, bool value, unsigned lanes) {
    const unsigned bits = __ballot_sync(ALL_LANES, value);
    __syncwarp();
    if (lane() == 0) {
        unsigned* const word = words_of(flags) + (index >> 5);
        const int shift = index & 31;
        if (whole_words || (shift == 0 && lanes == ALL_LANES)) {
            *word = bits;
        } else {
            change_bits(word, lanes << shift, bits << shift);
            if (shift) change_bits(word + 1, lanes >> (WARP - shift), bits >> (WARP - shift));
        }
    }
    __syncwarp();
}

template <int words, int warps> INLINE void copy_words(Flags* target, int first, const Flags* source, int from, int warp) {
    for (int base = 0; base < words; base += warps * WARP)
        if (const int word = base + warp * WARP + lane(); word < words) words_of(target)[first + word] = words_of(source)[from + word];
}

// A word of flags, without those that are not among `size` from `first` on.
INLINE unsigned word_within(const Flags* flags, int word, int first, int size) {
    const int last = first + size - 1;
    unsigned bits = word <= last / WARP ? peek(words_of(flags) + word) : 0;
    if (word == first / WARP) bits &= ~lanes_below(first % WARP);
    return word == last / WARP ? bits & lanes_below(last % WARP + 1) : bits;
}

// The set flags among `size` from `first` on, in order, counted from `first`.
template <int size> struct alignas(16) EventList {
    int count, rows[size];

    INLINE void fill(const Flags* flags, const int first) {
        const int last_word = (first + size - 1) / WARP;
        int found = 0;
        for (int base = first / WARP; base <= last_word; base += WARP) {
            const int word = base + lane();
            unsigned bits = word_within(flags, word, first, size);
            if (!__ballot_sync(ALL_LANES, bits)) continue;
            const int total = running_total(__popc(bits));
#pragma unroll 1
            for (int place = found + total - __popc(bits); bits; bits &= bits - 1) rows[place++] = word * WARP + __ffs(bits) - 1 - first;
            found += __shfl_sync(ALL_LANES, total, WARP - 1);
        }
        if (lane() == 0) count = found;
    }
};

// One warp's share of the same events, which needs no list and keeps no order among warps.
template <int size, int warps> class OwnEvents {
    static constexpr int WORDS = size / WARP / warps < WARP ? size / WARP / warps + 1 : WARP;
    const Flags* const flags;
    const int first;
    int base, holder;
    unsigned own = 0, occupied = 0, bits = 0;

public:
    INLINE OwnEvents(const Flags* flags, int first, int warp) : flags(flags), first(first), base(first / WARP + (warp - warps) * WORDS) {}

    INLINE bool next(int& row) {
        if (!bits) {
            while (!occupied) {
                if ((base += warps * WORDS) > (first + size - 1) / WARP) return false;
                own = lane() < WORDS ? word_within(flags, base + lane(), first, size) : 0;
                occupied = __ballot_sync(ALL_LANES, own);
            }
            holder = __ffs(occupied) - 1, occupied &= occupied - 1;
            bits = __shfl_sync(ALL_LANES, own, holder);
        }
        row = (base + holder) * WARP + __ffs(bits) - 1 - first, bits &= bits - 1;
        return true;
    }
};

// The synapses of a list's events, in order, a warp's worth at a time however short the rows are.
template <int warps> class Synapses {
    const int *const rows, *const starts;
    const int count, warp;
    int next_event = 0, first = 0, total = 0;
    int own_row, own_shift, own_end;  // of the event that this lane has looked up

public:
    int row, element;
    unsigned lanes;

    template <class List> INLINE Synapses(const List& list, const int* starts, int warp) : rows(list.rows), starts(starts), count(list.count), warp(warp) {}

    INLINE bool next() {
        for (first += warps * WARP; first >= total; first = warp * WARP, next_event += WARP) {
            if (next_event >= count) return false;
            const bool any = next_event + lane() < count;
            own_row = any ? rows[next_event + lane()] : 0;
            const int end = __ldg(starts + own_row + 1);
            own_end = running_total(any ? end - __ldg(starts + own_row) : 0);
            own_shift = end - own_end;
            total = __shfl_sync(ALL_LANES, own_end, WARP - 1);
        }
        int holder = 0;
        for (int distance = WARP / 2; distance; distance /= 2)
            if (__shfl_sync(ALL_LANES, own_end, holder + distance - 1) <= first + lane()) holder += distance;
        row = __shfl_sync(ALL_LANES, own_row, holder);
        element = __shfl_sync(ALL_LANES, own_shift, holder) + first + lane();
        lanes = lanes_below(total - first);
        return true;
    }
};

}  // namespace brainlearn
