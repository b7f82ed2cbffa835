// C's functions for scalars and vectors. The common ones have vector code, good to about an ulp.
#pragma once
#include "masks.h"

#define INFINITE __builtin_inf()
#define NOT_A_NUMBER __builtin_nan("")

namespace brainlearn {

#define SCALAR(name) \
    INLINE float name(float a) { return __builtin_##name##f(a); } \
    INLINE double name(double a) { return __builtin_##name(a); }
#define BY_LANE(name) \
    SCALAR(name) \
    template <class T> SEPARATE Vec<T> name(Vec<T> a) { return by_lane<T>([&](int lane) { return name(a[lane]); }); }
#define BINARY_BY_LANE(name) \
    INLINE float name(float a, float b) { return __builtin_##name##f(a, b); } \
    INLINE double name(double a, double b) { return __builtin_##name(a, b); } \
    template <class T> SEPARATE Vec<T> name(Vec<T> a, Vec<T> b) { return by_lane<T>([&](int lane) { return name(a[lane], b[lane]); }); }

BY_LANE(tan) BY_LANE(sinh) BY_LANE(cosh) BY_LANE(asin) BY_LANE(acos) BY_LANE(atan)
BY_LANE(log10) BY_LANE(log1p) BY_LANE(sin) BY_LANE(cos) BINARY_BY_LANE(pow) BINARY_BY_LANE(fmod)
SCALAR(exp) SCALAR(expm1) SCALAR(log) SCALAR(tanh) SCALAR(sqrt) SCALAR(floor) SCALAR(ceil) SCALAR(trunc)

extern "C" double lgamma_r(double, int*);
INLINE double lgamma(double a) { int sign; return lgamma_r(a, &sign); }  // lgamma writes a global

template <class T> INLINE T abs(T a) { return select(a < T(0), -a, a); }
template <class T> INLINE Vec<T> abs(Vec<T> a) {
    if constexpr (same_type<T, int>) return select(a < splat(0), -a, a);
    else return same_bits<Vec<T>>(same_bits<Vec<IntLike<T>>>(a) & splat(~same_bits<IntLike<T>>(T(-0.0))));
}

#ifdef BRAINLEARN_AVX512
template <int mode> INLINE Floats rounded(Floats a) { return __builtin_ia32_rndscaleps_mask(a, mode, a, -1, 4); }
template <int mode> INLINE Doubles rounded(Doubles a) { return __builtin_ia32_rndscalepd_mask(a, mode, a, -1, 4); }
#elif defined(__AVX2__)
template <int mode> INLINE auto rounded(Native<float, 8>::type a) { return __builtin_ia32_roundps256(a, mode); }
template <int mode> INLINE auto rounded(Native<double, 4>::type a) { return __builtin_ia32_roundpd256(a, mode); }
#else
template <int mode, class Part> INLINE Part rounded(Part a) {
    for (unsigned lane = 0; lane < sizeof a / sizeof a[0]; ++lane)
        a[lane] = mode == 9 ? floor(a[lane]) : mode == 10 ? ceil(a[lane]) : trunc(a[lane]);
    return a;
}
#endif
template <class T> INLINE Vec<T> floor(Vec<T> a) { EACH_PART(T, a.part[p] = rounded<9>(a.part[p])) return a; }
template <class T> INLINE Vec<T> ceil(Vec<T> a) { EACH_PART(T, a.part[p] = rounded<10>(a.part[p])) return a; }
template <class T> INLINE Vec<T> trunc(Vec<T> a) { EACH_PART(T, a.part[p] = rounded<11>(a.part[p])) return a; }
template <class T> INLINE Vec<T> sqrt(Vec<T> a) {
    T values[LANES];
    __builtin_memcpy(values, &a, sizeof a);
    _Pragma("omp simd") for (int lane = 0; lane < LANES; ++lane) values[lane] = sqrt(values[lane]);
    return same_bits<Vec<T>>(values);
}

template <class T> constexpr int MANTISSA = sizeof(T) == 4 ? 23 : 52;
template <class T> constexpr int BIAS = sizeof(T) == 4 ? 127 : 1023;
// Adding this pushes a number's fraction out, and leaves its nearest integer in the low bits.
template <class T> constexpr T SHIFTER = T(1.5) * T(1ll << MANTISSA<T>);
template <class T> INLINE Vec<T> nearest(Vec<T> a) { return (a + splat(SHIFTER<T>)) - splat(SHIFTER<T>); }

// a * 2**whole, for whole numbers that exp can come to. Floats have no denormals here.
template <class T> INLINE Vec<T> scaled(Vec<T> a, Vec<T> whole) {
#ifdef BRAINLEARN_AVX512
    EACH_PART(T,
        if constexpr (sizeof(T) == 4) a.part[p] = __builtin_ia32_scalefps512_mask(a.part[p], whole.part[p], a.part[p], -1, 4);
        else a.part[p] = __builtin_ia32_scalefpd512_mask(a.part[p], whole.part[p], a.part[p], -1, 4);
    )
    return a;
#else
    const auto power = [](Vec<T> exponent, int less = 0) {
        return same_bits<Vec<T>>(same_bits<Vec<IntLike<T>>>(exponent + splat(SHIFTER<T> + (BIAS<T> - less))) << MANTISSA<T>);
    };
    if constexpr (sizeof(T) == 4) return (a + a) * power(whole, 1);
    const Vec<T> half = nearest(whole * splat(T(0.5)));
    return a * power(half) * power(whole - half);
#endif
}

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

// The sum of x**k / (first + stride*k)! for first + stride*k up to last.
template <int first, int last, int stride, class T> INLINE Vec<T> series(Vec<T> x) {
    constexpr T coefficient = inverse_factorial(first);
    if constexpr (first == last) return splat(coefficient);
    else return series<first + stride, last, stride>(x) * x + splat(coefficient);
}

// NaN stays.
template <class T> INLINE Vec<T> within(Vec<T> a, T low, T high) {
#if defined(__AVX2__) && !defined(BRAINLEARN_AVX512)
    if constexpr (sizeof(T) == 4) {
        a.part[0] = __builtin_ia32_minps256(splat(high).part[0], __builtin_ia32_maxps256(splat(low).part[0], a.part[0]));
        return a;
    }
#endif
    return select(a > splat(high), splat(high), select(a < splat(low), splat(low), a));
}

// Split a into whole*log(2) + rest, and return exp(rest) - 1.
template <class T> INLINE Vec<T> reduced_expm1(Vec<T> a, Vec<T>& whole) {
    a = within(a, T(sizeof(T) == 4 ? -87.6 : -760), T(sizeof(T) == 4 ? 89 : 710));
    whole = nearest(a * splat(T(1.4426950408889634)));
    // The first part of log(2) has few enough bits for its product to be exact.
    const T high = sizeof(T) == 4 ? 0x1.62e4p-1 : 0x1.62e42feep-1;
    const T low = sizeof(T) == 4 ? 1.4286068203094173e-06 : 1.9082149292705877e-10;
    const Vec<T> rest = (a - whole * splat(high)) - whole * splat(low);
    return rest + rest * rest * series<2, sizeof(T) == 4 ? 7 : 13, 1>(rest);
}
template <class T> COSTLY Vec<T> exp(Vec<T> a) {
    Vec<T> whole;
    const Vec<T> part = reduced_expm1(a, whole);
    return scaled(part + splat(T(1)), whole);
}
template <class T> COSTLY Vec<T> expm1(Vec<T> a) {
    Vec<T> whole;
    const Vec<T> part = reduced_expm1(a, whole), half = splat(T(0.5)), power = scaled(half, whole);
    return (power * part + (power - half)) * splat(T(2));
}
template <class T> COSTLY Vec<T> tanh(Vec<T> a) {
    const Vec<T> less_one = expm1(abs(a) * splat(T(-2))), negative = less_one / (less_one + splat(T(2)));
    return select(a < splat(T(0)), negative, -negative);
}

template <int order, int last, class T> INLINE Vec<T> odd_reciprocals(Vec<T> x) {
    if constexpr (order == last) return splat(T(1.0 / order));
    else return odd_reciprocals<order + 2, last>(x) * x + splat(T(1.0 / order));
}
template <class T> SEPARATE Vec<T> log_by_lane(Vec<T> a) { return by_lane<T>([&](int lane) { return log(a[lane]); }); }
template <class T> COSTLY Vec<T> log(Vec<T> a) {
    const T least = sizeof(T) == 4 ? 1e-37 : 1e-307;
    if (bits_of(!((a > splat(least)) & (a < splat(T(INFINITE)))))) return log_by_lane(a);
    // a is 2**whole times a number near 1, whose logarithm is 2*atanh(ratio).
    typedef Vec<IntLike<T>> Bits;
    const Bits whole = (same_bits<Bits>(a) - same_bits<Bits>(splat(T(0.7071067811865476)))) >> MANTISSA<T>;
    const Vec<T> near = same_bits<Vec<T>>(same_bits<Bits>(a) - (whole << MANTISSA<T>)), one = splat(T(1));
    const Vec<T> ratio = (near - one) / (near + one);
    const Vec<T> rest = (ratio + ratio) * odd_reciprocals<1, sizeof(T) == 4 ? 9 : 21>(ratio * ratio);
    return converted<T>(whole) * splat(T(0.6931471805599453)) + rest;
}

// sin(a + halves*pi) for floats of moderate size.
template <class T> INLINE Vec<T> shifted_sine(Vec<T> a, T halves) {
    const Vec<T> turns = nearest(a * splat(T(0.3183098861837907)) + splat(halves)), back = turns - splat(halves);
    const Vec<T> rest = ((a - back * splat(T(3.140625))) - back * splat(T(0x1.fb4p-11))) - back * splat(T(1.509957990978376e-07));
    const Vec<T> value = rest * series<1, 13, 2>(-(rest * rest));
    const auto odd = converted<IntLike<T>>(turns) << (8 * sizeof(T) - 1);
    return same_bits<Vec<T>>(same_bits<Vec<IntLike<T>>>(value) ^ odd);
}
template <class T = float> INLINE Vec<T> sine(Vec<T> a, bool cosine) {
    if constexpr (sizeof(T) == 4)
        if (!bits_of(!(abs(a) < splat(T(1000))))) return shifted_sine(a, T(cosine ? 0.5 : 0));
    return cosine ? cos<T>(a) : sin<T>(a);
}
INLINE Vec<real> sin(Vec<real> a) { return sine(a, false); }
INLINE Vec<real> cos(Vec<real> a) { return sine(a, true); }

}  // namespace brainlearn

#include "functions.h"

namespace brainlearn {

INLINE Vec<int> floor_divide(Vec<int> a, Vec<int> b) { return by_lane<int>([&](int lane) { return floor_divide(a[lane], b[lane]); }); }
INLINE Vec<int> modulo(Vec<int> a, Vec<int> b) { return by_lane<int>([&](int lane) { return modulo(a[lane], b[lane]); }); }
INLINE Vec<int> poisson_quantile(Vec<double> probability, Vec<double> mean) {
    return by_lane<int>([&](int lane) { return poisson_quantile(probability[lane], mean[lane]); });
}

}  // namespace brainlearn
