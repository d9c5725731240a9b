// The primitives of the language on single numbers, for the host and for CUDA.
// None traps or is undefined: a zero divisor has been checked for, and gives anything.
#pragma once

#include <math.h>
#include <string.h>

#include "runtime/core/call.h"

namespace of {

// The type of one lane. For a single number, that is its own type.
template <class V>
struct Lane {
  using type = V;
};

template <class V>
using LaneOf = typename Lane<V>::type;

template <class V>
constexpr bool kIsFloat = std::is_floating_point_v<LaneOf<V>>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
template <class T>
constexpr T kLowest = std::numeric_limits<T>::lowest();
template <class T>
constexpr T kHighest = std::numeric_limits<T>::max();

// Integer arithmetic in this type wraps, and is not promoted to a signed one.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
OF_INLINE T add(T a, T b) {
  return T(Wrapping<T>(a) + Wrapping<T>(b));
}

template <class T>
OF_INLINE T subtract(T a, T b) {
  return T(Wrapping<T>(a) - Wrapping<T>(b));
}

template <class T>
OF_INLINE T multiply(T a, T b) {
  return T(Wrapping<T>(a) * Wrapping<T>(b));
}

template <class T>
OF_INLINE T negate(T a) {
  return subtract(T{0}, a);
}

template <class T>
OF_INLINE T where(bool condition, T a, T b) {
  return condition ? a : b;
}

OF_INLINE bool any(bool condition) { return condition; }

#define OF_OVERLOADS(name, function)                 \
  template <class... Floats>                         \
  OF_INLINE float name(float x, Floats... rest) {    \
    return ::function##f(x, rest...);                \
  }                                                  \
  template <class... Doubles>                        \
  OF_INLINE double name(double x, Doubles... rest) { \
    return ::function(x, rest...);                   \
  }

OF_OVERLOADS(copysign, copysign)
OF_OVERLOADS(error_complement, erfc)
OF_OVERLOADS(error_function, erf)
OF_OVERLOADS(exponential, exp)
OF_OVERLOADS(float_abs, fabs)
OF_OVERLOADS(float_floor, floor)
OF_OVERLOADS(float_fma, fma)
OF_OVERLOADS(float_round, rint)
OF_OVERLOADS(float_sqrt, sqrt)
OF_OVERLOADS(log_one_plus, log1p)
OF_OVERLOADS(sin, sin)
#undef OF_OVERLOADS

// A function of C's maths library, in the precision of its operands: `expf` or `exp`.
#define OF_LIBM(function, ...)                        \
  [](auto x, auto... rest) {                          \
    if constexpr (std::is_same_v<decltype(x), float>) \
      return ::function##f(x, rest...);               \
    else                                              \
      return ::function(x, rest...);                  \
  }(__VA_ARGS__)

// A constant that has one value in a kernel for floats, and another in that for doubles.
template <class T, class ForFloat, class ForDouble>
OF_INLINE auto by_precision(ForFloat for_float, ForDouble for_double) {
  if constexpr (std::is_same_v<T, float>)
    return for_float;
  else
    return for_double;
}

// a mod b, exactly, for a and b that are not negative.
OF_INLINE double positive_fmod(double a, double b) { return ::fmod(a, b); }

#if defined(__CUDA_ARCH__)
__device__ __noinline__ inline float long_fmod(float a, float b) { return ::fmodf(a, b); }
#endif

OF_INLINE float positive_fmod(float a, float b) {
#if defined(__CUDA_ARCH__)
  // The quick quotient is within 2 ULP, unless the reciprocal is out of range. Nudged upward,
  // it truncates to the true quotient or one more, and either way the fused residual is exact.
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
  const float ratio = a * reciprocal * (1 + 0x1p-21f);
  const float r = ::fmaf(-::truncf(ratio), b, a);
  if (!(ratio < 0x1p19f && reciprocal > 0)) return long_fmod(a, b);
  return r < 0 ? r + b : r;
#else
  return ::fmodf(a, b);
#endif
}

// Integer division toward zero.
template <class T>
OF_INLINE T quotient(T a, T b) {
  if (b == 0) return 0;
  if (std::is_signed_v<T> && b == T(-1)) return negate(a);
  return T(a / b);
}

template <class T>
OF_INLINE T truncated_remainder(T a, T b) {
  return b == 0 || (std::is_signed_v<T> && b == T(-1)) ? T{0} : T(a % b);
}

// Of floats. A zero may count as either sign.
template <class T>
OF_INLINE bool signs_differ(T a, T b) {
  return (a < 0) != (b < 0);
}

// For a count that is in range.
template <class T>
OF_INLINE T bits_left(T a, T count) {
  return T(Wrapping<T>(a) << count);
}

template <class T>
OF_INLINE T bits_right(T a, T count) {
  return T(a >> count);
}

// A float becomes the nearest integer toward zero that the type has; NaN becomes 0.
template <class To, class From>
OF_INLINE To cast(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<To>) {
    if (x != x) return 0;
    if (x <= From(kLowest<To>)) return kLowest<To>;
    if (x >= From(kHighest<To>)) return kHighest<To>;
  }
  return static_cast<To>(x);
}

template <class To, class From>
OF_INLINE To bitcast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To same;
  ::memcpy(&same, &x, sizeof same);
  return same;
}

// The nearest f32 that a half type also has.
template <DType kHalf>
OF_INLINE float round_to(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (kHalf == f16)
    asm("{.reg .b16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h;}" : "+f"(x));
  else
    asm("{.reg .b32 p; cvt.rn.bf16x2.f32 p, %0, 0f00000000; mov.b32 %0, p;}" : "+f"(x));
  return x;
#else
  constexpr int kDropped = kHalf == f16 ? 13 : 16;
  constexpr float kOverflow = kHalf == f16 ? 65520.0f : 0x1.ffp127f;
  const float size = float_abs(x);
  if (!(size < kOverflow)) return x * kInfinity<float>;
  // Below 2**-14, f16 has a fixed spacing, which adding a half rounds to.
  if (kHalf == f16 && size < 0x1p-14f) return copysign((size + 0.5f) - 0.5f, x);
  uint32_t bits;
  ::memcpy(&bits, &x, sizeof bits);
  bits += (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  bits = bits >> kDropped << kDropped;
  ::memcpy(&x, &bits, sizeof bits);
  return x;
#endif
}

}  // namespace of
