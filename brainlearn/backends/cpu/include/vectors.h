// Vectors of LANES values, built on the vector extensions of GCC and Clang.
// They are explicit because auto-vectorisers give up at one conditional load or one exp.
#pragma once

namespace brainlearn {

#if defined(__AVX512F__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define BRAINLEARN_AVX512
constexpr int REGISTER_BYTES = 64;
#elif defined(__AVX2__)
constexpr int REGISTER_BYTES = 32;
#else
constexpr int REGISTER_BYTES = 16;
#endif
constexpr int LANES = REGISTER_BYTES / sizeof(real);

template <class T, int count> struct Native { typedef T type __attribute__((vector_size(sizeof(T) * count))); };
template <int bytes> struct IntOfSize { typedef int type; };
template <> struct IntOfSize<8> { typedef long long type; };
template <class T> using IntLike = typename IntOfSize<sizeof(T)>::type;

template <class To, class From> INLINE To same_bits(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

// Not a loop, since one in every operator would add much to the time to compile.
#define EACH_PART(T, ...) { \
        { constexpr int p = 0; __VA_ARGS__; } \
        if constexpr (Vec<T>::PARTS == 2) { constexpr int p = Vec<T>::PARTS - 1; __VA_ARGS__; } \
    }

// Doubles beside floats take two registers. Compilers handle one oversized vector lane by lane.
template <class T> struct Vec {
    static constexpr int PARTS = sizeof(T) > sizeof(real) ? 2 : 1, PART_LANES = LANES / PARTS;
    typedef typename Native<T, PART_LANES>::type Part;
    Part part[PARTS];

    Vec() = default;
    INLINE explicit Vec(T value) { EACH_PART(T, part[p] = value - Part{}) }
    INLINE T operator[](int lane) const { return part[lane / PART_LANES][lane % PART_LANES]; }
};

template <class T, class Function> INLINE Vec<T> by_lane(Function function, int lanes = LANES) {
    T values[LANES] = {};
    for (int lane = 0; lane < lanes; ++lane) values[lane] = function(lane);
    return same_bits<Vec<T>>(values);
}

template <class Part, int... lane> INLINE auto half_of(Part whole, int p) {
    typedef typename Native<__typeof__(+whole[0]), sizeof...(lane)>::type Half;
    return p ? Half{whole[sizeof...(lane) + lane]...} : Half{whole[lane]...};
}
template <class Half, int... lane> INLINE auto joined(Half low, Half high) {
    return typename Native<__typeof__(+low[0]), LANES>::type{low[lane]..., high[lane]...};
}
#if defined(BRAINLEARN_AVX512)
#define HALF_THE_LANES 0, 1, 2, 3, 4, 5, 6, 7
#elif defined(__AVX2__)
#define HALF_THE_LANES 0, 1, 2, 3
#else
#define HALF_THE_LANES 0, 1
#endif

template <class To, class From> INLINE To cast_lanes(From a) {
#if defined(__clang__) || __GNUC__ >= 9
    return __builtin_convertvector(a, To);
#else
    To result = {};
    for (unsigned lane = 0; lane < sizeof a / sizeof a[0]; ++lane) result[lane] = a[lane];
    return result;
#endif
}

template <class To, class From> INLINE Vec<To> converted(Vec<From> a) {
    Vec<To> result;
    typedef typename Vec<To>::Part Part;
    if constexpr (Vec<To>::PARTS == Vec<From>::PARTS) {
        EACH_PART(To, result.part[p] = cast_lanes<Part>(a.part[p]))
    } else if constexpr (Vec<To>::PARTS == 2) {
        typedef typename Vec<From>::Part Whole;
        EACH_PART(To, result.part[p] = cast_lanes<Part>(half_of<Whole, HALF_THE_LANES>(a.part[0], p)))
    } else {
        typedef typename Native<To, LANES / 2>::type Half;
        result.part[0] = joined<Half, HALF_THE_LANES>(cast_lanes<Half>(a.part[0]), cast_lanes<Half>(a.part[1]));
    }
    return result;
}

#define ARITHMETIC(op) \
    template <class T> INLINE Vec<T> operator op(Vec<T> a, Vec<T> b) { \
        EACH_PART(T, a.part[p] = a.part[p] op b.part[p]) \
        return a; \
    }
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^)
template <class T> INLINE Vec<T> operator-(Vec<T> a) { EACH_PART(T, a.part[p] = -a.part[p]) return a; }
template <class T> INLINE Vec<T> operator>>(Vec<T> a, int by) { EACH_PART(T, a.part[p] >>= by) return a; }
template <class T> INLINE Vec<T> operator<<(Vec<T> a, int by) { EACH_PART(T, a.part[p] <<= by) return a; }

template <class T> INLINE Vec<T> splat(T value) { return Vec<T>(value); }
template <class T = int> INLINE Vec<T> count_from(int first) {
    static constexpr T counting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Vec<T> result;
    __builtin_memcpy(&result, counting, sizeof result);
    return result + splat(T(first));
}

template <class T, int count> INLINE T folded(typename Native<T, count>::type a) {
    if constexpr (count == 2) {
        return a[0] + a[1];
    } else {
        struct Halves { typename Native<T, count / 2>::type low, high; };
        const Halves halves = same_bits<Halves>(a);
        return folded<T, count / 2>(halves.low + halves.high);
    }
}
template <class T> INLINE T sum(Vec<T> a) {
    if constexpr (Vec<T>::PARTS == 2) a.part[0] += a.part[1];
    return folded<T, Vec<T>::PART_LANES>(a.part[0]);
}

// Terms go to one sum or, so that an addition need not wait for the last, to four in turn.
template <class T, int ways> struct Sum {
    Vec<T> a = splat(T(0)), b = a, c = a, d = a;
    INLINE void add(Vec<T> term) {
        const Vec<T> next = a + term;
        if constexpr (ways == 1) a = next;
        else a = b, b = c, c = d, d = next;
    }
    INLINE T total() const { return sum(ways == 1 ? a : (a + b) + (c + d)); }
};

}  // namespace brainlearn
