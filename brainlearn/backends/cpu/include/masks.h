// A boolean for each lane: bits in a mask register with AVX-512, and whole lanes elsewhere.
#pragma once
#include "vectors.h"

namespace brainlearn {

INLINE unsigned low_bits(int count) { return (1u << count) - 1; }

#ifdef BRAINLEARN_AVX512

struct Mask { unsigned short lanes; };
INLINE Mask mask_of(unsigned bits) { return {(unsigned short)bits}; }
INLINE unsigned bits_of(Mask a) { return a.lanes & low_bits(LANES); }
INLINE Mask operator&(Mask a, Mask b) { return mask_of(a.lanes & b.lanes); }
INLINE Mask operator|(Mask a, Mask b) { return mask_of(a.lanes | b.lanes); }
INLINE Mask operator^(Mask a, Mask b) { return mask_of(a.lanes ^ b.lanes); }
INLINE Mask operator!(Mask a) { return mask_of(~a.lanes); }

typedef Native<float, 16>::type Floats;
typedef Native<double, 8>::type Doubles;
template <int real_code, int int_code> INLINE unsigned compared(Floats a, Floats b) { return __builtin_ia32_cmpps512_mask(a, b, real_code, -1, 4); }
template <int real_code, int int_code> INLINE unsigned compared(Doubles a, Doubles b) { return __builtin_ia32_cmppd512_mask(a, b, real_code, -1, 4); }
template <int real_code, int int_code> INLINE unsigned compared(Native<int, 16>::type a, Native<int, 16>::type b) { return __builtin_ia32_cmpd512_mask(a, b, int_code, -1); }
template <int real_code, int int_code> INLINE unsigned compared(Native<int, 8>::type a, Native<int, 8>::type b) { return __builtin_ia32_cmpd256_mask(a, b, int_code, -1); }

#define COMPARISON(op, real_code, int_code) \
    template <class T> INLINE Mask operator op(Vec<T> a, Vec<T> b) { \
        const unsigned low = compared<real_code, int_code>(a.part[0], b.part[0]); \
        if constexpr (Vec<T>::PARTS == 1) return mask_of(low); \
        else return {__builtin_ia32_kunpckhi(compared<real_code, int_code>(a.part[1], b.part[1]), low)}; \
    }

#ifdef __clang__
#define BLEND(gcc, clang, mask, a, b) __builtin_ia32_##clang(mask, a, b)
#else
#define BLEND(gcc, clang, mask, a, b) __builtin_ia32_##gcc(b, a, mask)
#endif
INLINE Floats blended(unsigned mask, Floats a, Floats b) { return BLEND(blendmps_512_mask, selectps_512, mask, a, b); }
INLINE Doubles blended(unsigned mask, Doubles a, Doubles b) { return BLEND(blendmpd_512_mask, selectpd_512, mask, a, b); }
INLINE auto blended(unsigned mask, Native<int, 16>::type a, Native<int, 16>::type b) { return BLEND(blendmd_512_mask, selectd_512, mask, a, b); }
INLINE auto blended(unsigned mask, Native<int, 8>::type a, Native<int, 8>::type b) { return BLEND(blendmd_256_mask, selectd_256, mask, a, b); }

template <class T> INLINE Vec<T> select(Mask mask, Vec<T> a, Vec<T> b) {
    EACH_PART(T, a.part[p] = blended(mask.lanes >> 8 * p, a.part[p], b.part[p]))
    return a;
}

#else

typedef IntLike<real> MaskLane;
struct Mask { Vec<MaskLane> lanes; };
INLINE Mask operator&(Mask a, Mask b) { return {a.lanes & b.lanes}; }
INLINE Mask operator|(Mask a, Mask b) { return {a.lanes | b.lanes}; }
INLINE Mask operator^(Mask a, Mask b) { return {a.lanes ^ b.lanes}; }
INLINE Mask operator!(Mask a) { return {a.lanes ^ splat(MaskLane(-1))}; }

#define COMPARISON(op, real_code, int_code) \
    template <class T> INLINE Mask operator op(Vec<T> a, Vec<T> b) { \
        Vec<IntLike<T>> result; \
        EACH_PART(T, result.part[p] = (typename Vec<IntLike<T>>::Part)(a.part[p] op b.part[p])) \
        return {converted<MaskLane>(result)}; \
    }

template <class T> INLINE Vec<T> select(Mask mask, Vec<T> a, Vec<T> b) {
    const auto wide = converted<IntLike<T>>(mask.lanes);
    EACH_PART(T, a.part[p] = wide.part[p] < 0 ? a.part[p] : b.part[p])
    return a;
}

INLINE Mask mask_of(unsigned bits) {
    const auto own = 1 << count_from<MaskLane>(0).part[0];
    Mask mask;
    mask.lanes.part[0] = (Vec<MaskLane>::Part)((own & MaskLane(bits)) == own);
    return mask;
}
template <class M = Mask> INLINE unsigned bits_of(M a) {
#ifdef __AVX2__
    if constexpr (sizeof(real) == 4) return __builtin_ia32_movmskps256(same_bits<Native<float, 8>::type>(a));
    else return __builtin_ia32_movmskpd256(same_bits<Native<double, 4>::type>(a));
#else
    unsigned bits = 0;
    for (int lane = 0; lane < LANES; ++lane) bits |= (a.lanes[lane] & 1) << lane;
    return bits;
#endif
}

#endif

COMPARISON(<, 17, 1) COMPARISON(<=, 18, 2) COMPARISON(>, 30, 6) COMPARISON(>=, 29, 5) COMPARISON(==, 0, 0) COMPARISON(!=, 4, 4)

INLINE Mask splat(bool value) { return mask_of(value ? ~0u : 0); }
INLINE Mask select(Mask mask, Mask a, Mask b) { return (mask & a) | ((!mask) & b); }
template <class T> INLINE T select(bool condition, T a, T b) { return condition ? a : b; }
template <class T> INLINE Vec<T> first_lanes(Vec<T> a, int lanes) {
    return lanes == LANES ? a : select(mask_of(low_bits(lanes)), a, splat(T(0)));
}

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

template <class To, class From> INLINE To to(From a) {
    // Out of range, a conversion to int is undefined. This is what x86's vectors give.
    if constexpr (same_type<To, int> && (same_type<From, float> || same_type<From, double>))
        return a > From(-0x1p31) && a < From(0x1p31) ? int(a) : -0x7FFFFFFF - 1;
    else return To(a);
}
template <class To, class From> INLINE auto to(Vec<From> a) {
    if constexpr (same_type<To, bool>) return a != splat(From(0));
    else return converted<To>(a);
}
template <class To> INLINE Vec<To> to(Mask a) { return select(a, splat(To(1)), splat(To(0))); }

}  // namespace brainlearn
