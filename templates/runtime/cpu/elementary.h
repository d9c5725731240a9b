// The elementary functions for which at::vec's own methods will not do.
#pragma once

#include <bit>
#include <numbers>

#include "runtime/cpu/philox.h"
#include "runtime/cpu/vec_math.h"

namespace of {

// SLEEF reduces the angles of a whole vector by the method that the largest needs, which
// changes last bits. So lanes go to it in groups, split where it changes its method.
template <auto kFunction, class U, class T>
OF_INLINE Vec<U, T> by_magnitude(Vec<U, T> x) {
  const auto size = float_abs(x);
  const auto small = size < U(sizeof(U) == 4 ? 125 : 15);
  Vec<U, T> result = vectorized<kFunction>(where(small, x, Vec<U, T>(0)));
  if (!any(~small)) return result;
  const auto medium = ~small & (size < U(1e14));
  for (const auto& group : {medium, ~(small | medium)}) {
    if (any(group))
      result = where(group, vectorized<kFunction>(where(group, x, Vec<U, T>(0))), result);
  }
  return result;
}

// at::vec's f32 sin and cos are 3.5 ULP off.
#if defined(CPU_CAPABILITY_AVX512)
#define OF_ACCURATE(name, x) Sleef_##name##f16_u10(x)
#elif defined(CPU_CAPABILITY_AVX2)
#define OF_ACCURATE(name, x) Sleef_##name##f8_u10(x)
#else
#define OF_ACCURATE(name, x) x.map(::name##f)
#endif

#define OF_MATHS(name, apply)                                   \
  inline F32 name##_f32(F32 x) { return OF_ACCURATE(name, x); } \
  inline F64 name##_f64(F64 x) { return x.name(); }             \
  template <class U, class T>                                   \
  OF_INLINE Vec<U, T> name(Vec<U, T> x) {                       \
    if constexpr (sizeof(U) == 4)                               \
      return apply<name##_f32>(x);                              \
    else                                                        \
      return apply<name##_f64>(x);                              \
  }

OF_MATHS(sin, by_magnitude)
OF_MATHS(cos, by_magnitude)
OF_MATHS(tan, by_magnitude)
OF_MATHS(log2, vectorized)  // The baseline's method is a template, which has no address.
#undef OF_MATHS
#undef OF_ACCURATE

// SLEEF's versions of the functions below are as accurate, but several times slower, and a call
// costs the loop around it all its vector registers.
template <class U>
constexpr bool kIsInline = kHasNativeRegisters && sizeof(U) == 4;

// A polynomial, from the highest power down.
template <class V, int kCount>
OF_INLINE V horner(V x, const float (&coefficients)[kCount]) {
  V total(coefficients[0]);
  OF_REPEAT(i, kCount - 1, total = float_fma(total, x, V(coefficients[i + 1])));
  return total;
}

// Adding this rounds a number to an integer, and leaves that in the lowest bits.
constexpr float kAnchor = 0x1.8p23;

// x * 2**n, rounded once, given n + kAnchor.
template <class T>
OF_INLINE Vec<float, T> times_power_of_two(Vec<float, T> x, Vec<float, T> anchored) {
#if defined(CPU_CAPABILITY_AVX512)
  const auto n = anchored - kAnchor;
  OF_REPEAT(i, (Vec<float, T>::kParts),
            x.parts[i] = _mm512_maskz_scalef_ps(0xffff, x.parts[i], n.parts[i]));
  return x;
#else
  // In two factors, since the power itself may be out of range.
  const auto biased = anchored.template as<int32_t>() - (std::bit_cast<int32_t>(kAnchor) - 254);
  const auto half = biased >> 1;
  return x * (half << 23).template as<float>() * ((biased - half) << 23).template as<float>();
#endif
}

// With x = n ln(2) + r, this is 2**n times the Taylor series of exp(r), within 1 ULP.
template <class U, class T>
OF_INLINE Vec<U, T> exponential(Vec<U, T> x) {
  using V = Vec<U, T>;
  if constexpr (!kIsInline<U>) {
    return vectorized<&at::vec::Vectorized<U>::exp>(x);
  } else {
    constexpr double kLn2 = std::numbers::ln2;
    // Beyond these the result is 0 or inf. Underflowing to get there would be slow.
    const auto vanishes = x < U(-104);
    x = where(vanishes, V(0), where(x > U(89), V(89), x));
    const V anchored = float_fma(x, V(1 / kLn2), V(kAnchor)), n = anchored - kAnchor;
    const V r = float_fma(n, V(U(kLn2) - kLn2), float_fma(n, V(-kLn2), x));
    const V series = horner(r, {1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1});
    return where(vanishes, V(0), times_power_of_two(series, anchored));
  }
}

// With 1 + x = 2**n (1 + f) and s = f / (2 + f), this is n ln(2) plus the Taylor series of
// 2 atanh(s), within 1.5 ULP.
template <class U, class T>
OF_INLINE Vec<U, T> log_one_plus(Vec<U, T> x) {
  using V = Vec<U, T>;
  if constexpr (!kIsInline<U>) {
    return vectorized<&at::vec::Vectorized<U>::log1p>(x);
  } else {
    constexpr double kLn2 = std::numbers::ln2;
    constexpr int32_t kOne = std::bit_cast<int32_t>(U(1));
    constexpr int32_t kRootHalf = std::bit_cast<int32_t>(U(1 / std::numbers::sqrt2));
    // Tiny numbers are their own results, and would underflow slowly.
    const auto is_plain = (float_abs(x) > U(0x1p-25)) & (x > U(-1)) & (x < kInfinity<U>);
    const V other = where(x < U(-1), V(kNan<U>), where(x == U(-1), V(-kInfinity<U>), x));
    x = where(is_plain, x, V(0));
    // The sum 1 + x has lost bits, so it gives only n, and f comes from x itself.
    const auto exponent = ((x + U(1)).template as<int32_t>() - kRootHalf) >> 23;
    const auto shift = exponent << 23;
    const V unit = where(shift < kOne, (kOne - shift).template as<U>(), V(0));
    const V f = (x.template as<int32_t>() - shift).template as<U>() + (unit - U(1));
    const V s = f / (f + U(2)), square = s * s, n = exponent.template convert<U>();
    const V series = horner(square, {2. / 9, 2. / 7, 2. / 5, 2. / 3});
    // 2s is f - sf, which leaves the rounding of s in a small term.
    const V rest = float_fma(s, float_fma(series, square, -f), n * U(kLn2 - U(kLn2)));
    return where(is_plain, float_fma(n, V(kLn2), f + rest), other);
  }
}

// Near zero, five levels of Lambert's continued fraction, less x. Elsewhere 1 - 2 / (exp(2x) + 1).
// The two share their division, and are within 1.5 ULP.
template <class U, class T>
OF_INLINE Vec<U, T> hyperbolic_tangent(Vec<U, T> x) {
  using V = Vec<U, T>;
  if constexpr (!kIsInline<U>) {
    return vectorized<&at::vec::Vectorized<U>::tanh>(x);
  } else {
    const V size = float_abs(x);
    const auto is_near = size < U(0.75);
    // Beyond these limits the result is x or 1, and the terms would underflow slowly.
    const V a = where(size < U(0x1p-20), V(0), where(size > U(10), V(10), size)), s = a * a;
    const V top = where(is_near, a * s * horner(s, {14, 315}), V(2));
    const V bottom = where(is_near, horner(s, {15, 420, 945}), exponential(a + a) + U(1));
    return copysign(where(is_near, size, V(1)) - top / bottom, x);
  }
}

// From tools/fit_erf.py in opforge's repository, which has the formulas.
constexpr float kErfNear[] = {7.842288e-05, -0.0008006793, 0.0051879627, -0.026853643,
                              0.112835824,  -0.37612626,   0.12837917};
constexpr float kErfFar[] = {-2.2762424e-05, 5.0452354e-06, 0.0013773597,
                             -0.0055647795,  -0.003671539,  0.050786443,
                             0.0043287417,   -0.4154857,    0.6297695};

// Within 1.5 ULP. at::vec's f32 erf has only absolute accuracy.
template <class U, class T>
OF_INLINE Vec<U, T> error_function(Vec<U, T> x) {
  using V = Vec<U, T>;
  if constexpr (sizeof(U) == 8) {
    return vectorized<&F64::erf>(x);
  } else if constexpr (!kIsInline<U>) {
    return each_lane([](U y) { return ::erff(y); }, x);
  } else {
    // The square of a tiny number would underflow slowly.
    const V size = float_abs(x), a = where(size < U(0x1p-20), V(0), size);
    const V near = float_fma(size, horner(a * a, kErfNear), size);
    const V root = horner(size - U(1), kErfFar), square = root * root;
    const V far = where(size >= U(4), V(1), float_fma(-square, square, V(1)));
    return copysign(where(size < U(1), near, far), x);
  }
}

template <class U, class T>
OF_INLINE Vec<U, T> error_complement(Vec<U, T> x) {
  return vectorized<&AtenVec<U>::erfc>(x);
}

// at::vec's hyperbolic functions overflow too soon, or go lane by lane. Past this size, exp(-x)
// counts for nothing, and exp(x) is taken as a square, since it overflows before half of it does.
constexpr int kOneSided = 80;

template <class U, class T>
OF_INLINE Vec<U, T> sinh(Vec<U, T> x) {
  const auto size = float_abs(x);
  const auto is_far = size > U(kOneSided);
  const auto e = vectorized<&AtenVec<U>::expm1>(where(is_far, size * U(0.5), size));
  return copysign(where(is_far, e * U(0.5) * e, (e + e / (e + U(1))) * U(0.5)), x);
}

template <class U, class T>
OF_INLINE Vec<U, T> cosh(Vec<U, T> x) {
  const auto size = float_abs(x);
  const auto is_far = size > U(kOneSided);
  const auto e = exponential(where(is_far, size * U(0.5), size)), half = e * U(0.5);
  return where(is_far, half * e, half + U(0.5) / e);
}

// log(1 + near), which stands for log(x + sqrt(x * x +- 1)). For a large x that is log(2x).
template <class U, class T>
OF_INLINE Vec<U, T> hyperbolic_angle(Vec<U, T> x, Vec<U, T> near) {
  const auto is_far = x > U(0x1p28);
  const auto angle = log_one_plus(where(is_far, x - U(1), near));
  return where(is_far, angle + std::numbers::ln2_v<U>, angle);
}

template <class U, class T>
OF_INLINE Vec<U, T> asinh(Vec<U, T> x) {
  const auto size = float_abs(x), square = size * size;
  return copysign(hyperbolic_angle(size, size + square / (float_sqrt(square + U(1)) + U(1))), x);
}

template <class U, class T>
OF_INLINE Vec<U, T> acosh(Vec<U, T> x) {
  const auto rise = where(x < U(1), Vec<U, T>(kNan<U>), x - U(1));
  return hyperbolic_angle(x, rise + float_sqrt(rise * (x + U(1))));
}

template <class U, class T>
OF_INLINE Vec<U, T> atanh(Vec<U, T> x) {
  const auto size = float_abs(x);
  return copysign(log_one_plus((size + size) / (U(1) - size)) * U(0.5), x);
}

}  // namespace of
