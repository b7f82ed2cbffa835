// Loads and stores of scalars, vectors and flags. None touches a lane past `lanes`.
#pragma once
#include "job.h"
#include "masks.h"

namespace brainlearn {

template <int count> INLINE int lanes_from(int element) {
    return count % LANES == 0 || count - element >= LANES ? LANES : count % LANES;
}

template <class T> INLINE T load(const T* array, int index) { return array[index]; }
template <class T> INLINE void store(T* array, int index, T value) { array[index] = value; }
template <class T> INLINE void add(T* array, int index, T value) { array[index] += value; }

#ifdef BRAINLEARN_AVX512
#define MASKED(T, count, loader, storer) \
    INLINE void load_part(const T* from, Native<T, count>::type& part, int lanes) { \
        part = __builtin_ia32_##loader(from, Native<T, count>::type{}, low_bits(lanes)); \
    } \
    INLINE void store_part(T* to, Native<T, count>::type part, int lanes) { __builtin_ia32_##storer(to, part, low_bits(lanes)); }
MASKED(float, 16, loadups512_mask, storeups512_mask)
MASKED(double, 8, loadupd512_mask, storeupd512_mask)
#elif defined(__AVX2__)
#define MASKED(T, count, loader, storer, ...) \
    INLINE auto leading(T*, int lanes) { return (Native<IntLike<T>, count>::type)(Native<IntLike<T>, count>::type{__VA_ARGS__} < lanes); } \
    INLINE void load_part(const T* from, Native<T, count>::type& part, int lanes) { \
        part = __builtin_ia32_##loader((const Native<T, count>::type*)from, leading((T*)0, lanes)); \
    } \
    INLINE void store_part(T* to, Native<T, count>::type part, int lanes) { \
        __builtin_ia32_##storer((Native<T, count>::type*)to, leading(to, lanes), part); \
    }
MASKED(float, 8, maskloadps256, maskstoreps256, 0, 1, 2, 3, 4, 5, 6, 7)
MASKED(double, 4, maskloadpd256, maskstorepd256, 0, 1, 2, 3)
#endif
#ifdef __AVX2__
template <class Part> INLINE void load_part(const int* from, Part& part, int lanes) {
    Native<float, REGISTER_BYTES / 4>::type whole;
    load_part((const float*)from, whole, lanes);
    __builtin_memcpy(&part, &whole, sizeof part);
}
#endif
template <class T, class Part> INLINE void load_part(const T* from, Part& part, int lanes) {
    part = Part{};
    __builtin_memcpy(&part, from, lanes * sizeof(T));
}
template <class T, class Part> INLINE void store_part(T* to, Part part, int lanes) { __builtin_memcpy(to, &part, lanes * sizeof(T)); }

template <class T> INLINE int lanes_of_part(int p, int lanes) {
    const int left = lanes - p * Vec<T>::PART_LANES;
    return left < 0 ? 0 : left > Vec<T>::PART_LANES ? Vec<T>::PART_LANES : left;
}

template <class T> INLINE Vec<T> load(const T* array, int index, int lanes) {
    Vec<T> result;
    EACH_PART(T,
        const T* from = array + index + p * Vec<T>::PART_LANES;
        if (lanes == LANES) __builtin_memcpy(&result.part[p], from, sizeof result.part[p]);
        else load_part(from, result.part[p], lanes_of_part<T>(p, lanes));
    )
    return result;
}
template <class T> INLINE void store(T* array, int index, Vec<T> value, int lanes) {
    EACH_PART(T,
        T* to = array + index + p * Vec<T>::PART_LANES;
        if (lanes == LANES) __builtin_memcpy(to, &value.part[p], sizeof value.part[p]);
        else store_part(to, value.part[p], lanes_of_part<T>(p, lanes));
    )
}
template <class T> INLINE void add(T* array, int index, Vec<T> value, int lanes) {
    store(array, index, load(array, index, lanes) + value, lanes);
}
// Built in registers, which beats the processor's own gather. Idle lanes read the first value.
template <class Part, class T, int... lane> INLINE Part gathered(const T* array, const int* index) {
    constexpr int half = sizeof...(lane);
    if constexpr (sizeof(Part) == half * sizeof(T)) return Part{array[index[lane]]...};
    else return Part{array[index[lane]]..., array[index[half + lane]]...};
}
template <class T> INLINE Vec<T> gather(const T* array, Vec<int> index, int lanes) {
    alignas(REGISTER_BYTES) int places[LANES];
    index = first_lanes(index, lanes);
    __builtin_memcpy(places, &index, sizeof index);
    asm("" : "+m"(places));  // or each lane would be shuffled out of its register
    Vec<T> result;
    EACH_PART(T, result.part[p] = gathered<typename Vec<T>::Part, T, HALF_THE_LANES>(array, places + p * LANES / 2))
    return result;
}
template <class T> INLINE void scatter_add(T* array, Vec<int> index, Vec<T> value, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) array[index[lane]] += value[lane];
}
template <class T> INLINE void scatter_store(T* array, Vec<int> index, Vec<T> value, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) array[index[lane]] = value[lane];
}

INLINE bool load(const Flags* flags, int index) { return ((const unsigned char*)flags)[index >> 3] >> (index & 7) & 1; }
INLINE void store(Flags* flags, int index, bool value) {
    unsigned char& byte = ((unsigned char*)flags)[index >> 3];
    byte = (byte & ~(1 << (index & 7))) | value << (index & 7);
}
INLINE Mask load(const Flags* flags, int index, int lanes) {
    if (LANES >= 8 && index % LANES == 0) {
        unsigned short bits = 0;
        __builtin_memcpy(&bits, (const char*)flags + (index >> 3), LANES / 8);
        return mask_of(bits);
    }
    const int shift = index & 63;
    Word bits = flags[index >> 6].bits >> shift;
    if (shift + lanes > 64) bits |= flags[(index >> 6) + 1].bits << (64 - shift);
    return mask_of(bits);
}
INLINE void store(Flags* flags, int index, Mask value, int lanes) {
    const Word wanted = low_bits(lanes), bits = bits_of(value) & wanted;
    if (LANES >= 8 && index % LANES == 0) {
        unsigned short all = 0;
        char* bytes = (char*)flags + (index >> 3);
        if (lanes < LANES) __builtin_memcpy(&all, bytes, LANES / 8);
        all = (all & ~wanted) | bits;
        __builtin_memcpy(bytes, &all, LANES / 8);
        return;
    }
    const int shift = index & 63;
    Flags* word = flags + (index >> 6);
    word[0].bits = (word[0].bits & ~(wanted << shift)) | bits << shift;
    if (shift + lanes > 64) word[1].bits = (word[1].bits & ~(wanted >> (64 - shift))) | bits >> (64 - shift);
}
INLINE Mask gather(const Flags* flags, Vec<int> index, int lanes) {
    unsigned bits = 0;
    for (int lane = 0; lane < lanes; ++lane) bits |= unsigned(load(flags, index[lane])) << lane;
    return mask_of(bits);
}
INLINE void scatter_store(Flags* flags, Vec<int> index, Mask value, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) store(flags, index[lane], bool(bits_of(value) >> lane & 1));
}

template <class To, class From> SEPARATE void copy(To* target, int first, const From* source, int from, int count) {
    for (int element = 0; element < count; ++element) {
        if constexpr (same_type<To, Flags>) store(target, first + element, to<bool>(load(source, from + element)));
        else store(target, first + element, to<To>(load(source, from + element)));
    }
}
template <class T> INLINE void copy(T* target, int first, const T* source, int from, int count) {
    __builtin_memcpy(target + first, source + from, count * sizeof(T));
}
INLINE void copy(Flags* target, int first, const Flags* source, int from, int count) {
    int done = 0;
    if (first % 64 == 0 && from % 64 == 0) {
        done = count / 64 * 64;
        __builtin_memcpy(target + first / 64, source + from / 64, done / 8);
    }
    for (; done < count; done += LANES) {
        const int lanes = count - done < LANES ? count - done : LANES;
        store(target, first + done, load(source, from + done, lanes), lanes);
    }
}

// The set flags from `first + from` up to `first + to`, in order, counted from `first`.
// Few are set, so it first finds which of 64 pieces have any, without a branch for each.
class Events {
    const int* const pieces;  // of 32 flags
    const int first, low, high, end_piece;
    int block, piece = 0;
    Word occupied = 0;
    unsigned bits = 0;

    INLINE void look_at_block() {
        for (int k = 0; k < 64 && block + k < end_piece; k += LANES) {
            const int left = end_piece - block - k;
            occupied |= Word(bits_of(load(pieces, block + k, left < LANES ? left : LANES) != splat(0))) << k;
        }
    }

public:
    INLINE Events(const Flags* flags, int first, int from, int to)
        : pieces((const int*)flags), first(first), low(first + from), high(first + to), end_piece(from < to ? (high + 31) >> 5 : 0), block((low >> 5) - 64) {}

    INLINE bool next(int& row) {
        while (!bits) {
            while (!occupied) {
                if ((block += 64) >= end_piece) return false;
                look_at_block();
            }
            piece = block + __builtin_ctzll(occupied);
            occupied &= occupied - 1;
            __builtin_memcpy(&bits, pieces + piece, sizeof bits);
            bits &= (piece == low >> 5 ? ~0u << (low & 31) : ~0u) & (piece == high >> 5 ? ~(~0u << (high & 31)) : ~0u);
        }
        row = piece * 32 + __builtin_ctz(bits) - first;
        bits &= bits - 1;
        return true;
    }
};

// The synapses of some events, in order, as one list. Short rows would each cost a mispredicted
// branch, behind which their reads from memory could not overlap.
struct Synapses {
    static constexpr int ROOM = 256, AT_ONCE = 16;
    int rows[ROOM + AT_ONCE], elements[ROOM + AT_ONCE];
    int row = 0, first = 0, end = 0;

    // Gives how many there are now. `bounds` sets a row's first element and its end.
    template <class Bounds> INLINE int refill(Events& events, Bounds bounds) {
        int count = 0;
        while (count < ROOM) {
            if (first >= end) {
                if (!events.next(row)) break;
                bounds(row, first, end);
            }
            _Pragma("omp simd") for (int k = 0; k < AT_ONCE; ++k) rows[count + k] = row, elements[count + k] = first + k;
            count += end - first < AT_ONCE ? end - first : AT_ONCE;
            first += AT_ONCE;
        }
        return count;
    }
};

// Hands out a block for each row that runs. Past its capacity it only counts, and writes over its start.
struct Log {
    char* const start;
    const Long capacity;
    Long used;
    char* next;

    INLINE void open_row() { next = start + (used <= capacity ? used : 0); }
    template <class T> INLINE T* take(int count) {
        const Long bytes = same_type<T, Flags> ? (count + 63) / 64 * 8 : (count * sizeof(T) + 7) / 8 * 8;
        used += bytes;
        next += bytes;
        return (T*)(next - bytes);
    }
};

}  // namespace brainlearn
