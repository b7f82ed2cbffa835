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
    EACH_PART(T) {
        const T* from = array + index + p * Vec<T>::PART_LANES;
        if (lanes == LANES) __builtin_memcpy(&result.part[p], from, sizeof result.part[p]);
        else load_part(from, result.part[p], lanes_of_part<T>(p, lanes));
    }
    return result;
}
template <class T> INLINE void store(T* array, int index, Vec<T> value, int lanes) {
    EACH_PART(T) {
        T* to = array + index + p * Vec<T>::PART_LANES;
        if (lanes == LANES) __builtin_memcpy(to, &value.part[p], sizeof value.part[p]);
        else store_part(to, value.part[p], lanes_of_part<T>(p, lanes));
    }
}
template <class T> INLINE void add(T* array, int index, Vec<T> value, int lanes) {
    store(array, index, load(array, index, lanes) + value, lanes);
}
template <class T> INLINE Vec<T> gather(const T* array, Vec<int> index, int lanes) {
    return by_lane<T>([&](int lane) { return array[index[lane]]; }, lanes);
}
template <class T> INLINE void scatter_add(T* array, Vec<int> index, Vec<T> value, int lanes) {
    for (int lane = 0; lane < lanes; ++lane) array[index[lane]] += value[lane];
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

// The set flags among `count` from `first` on, in order, counted from `first`.
template <int first, int count> class Events {
    static constexpr int FIRST_WORD = first / 64, LAST_WORD = (first + count - 1) / 64;
    const Flags* flags;
    int word = FIRST_WORD;
    Word bits;

    INLINE Word read() const { return flags[word].bits & (word == LAST_WORD ? ~0ull >> (63 - (first + count - 1) % 64) : ~0ull); }

public:
    INLINE explicit Events(const Flags* flags) : flags(flags) { bits = read() & ~0ull << first % 64; }
    INLINE bool next(int& row) {
        while (!bits) {
            if (word == LAST_WORD) return false;
            ++word;
            bits = read();
        }
        row = word * 64 + __builtin_ctzll(bits) - first;
        bits &= bits - 1;
        return true;
    }
};

}  // namespace brainlearn
