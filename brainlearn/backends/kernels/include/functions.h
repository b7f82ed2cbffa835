// The operators that are written once for scalars and vectors, on the CPU and in CUDA.
// The including file defines INLINE and INFINITE, and `select`, `to` and C's functions for each of its types.
#pragma once

namespace brainlearn {

template <class T> INLINE T clip(T a, T low, T high) { return select(a < low, low, select(a > high, high, a)); }
template <class T> INLINE T wrap(T a, T size) { return select(a < size, a, a - size); }
template <class T> INLINE T sign(T a) { return select(a > T(0), T(1), select(a < T(0), T(-1), T(0))); }
template <class T> INLINE T finite_or_zero(T a) { return select(abs(a) < T(INFINITE), a, T(0)); }
template <class T> INLINE T near_zero(T a, T near, T far) { return select(abs(a) < T(0.04), near, far); }
template <class T> INLINE T exprel(T a) { return select(a == T(0), T(1), expm1(a) / a); }
template <class T> INLINE T inverse_exprel(T a) { return select(a == T(0), T(1), a / expm1(a)); }

// Signs are Python's. A zero divisor gives zero, as it does in NumPy.
INLINE int floor_divide(int a, int b) {
    if (b == 0) return 0;
    if (b == -1) return int(0u - unsigned(a));
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
INLINE int modulo(int a, int b) { return b == 0 ? 0 : int(unsigned(a) - unsigned(floor_divide(a, b)) * unsigned(b)); }
template <class T> INLINE T floor_divide(T a, T b) { return floor(a / b); }
template <class T> INLINE T modulo(T a, T b) {
    const T rest = fmod(a, b);
    return select((rest != T(0)) & ((rest < T(0)) ^ (b < T(0))), rest + b, rest);
}

template <class T> INLINE T fraction(T word) {
    const T value = (word + T(0.5)) * T(0x1p-31), most = T(sizeof(real) == 4 ? 1 - 0x1p-24 : 1 - 0x1p-53);
    return select(value > most, most, value);
}
INLINE int poisson_quantile(double probability, double mean);  // generated, as is mix

}  // namespace brainlearn
