// The primitives of the language on SIMD values. A lane's result never depends on the
// other lanes, so an element's result never depends on its position.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include "runtime/cpu/vec.h"

namespace of {

using F32 = at::vec::Vectorized<float>;
using F64 = at::vec::Vectorized<double>;

// Applies a function of at::vec vectors, or one of their methods.
template <auto kFunction, class U, class T, class... Rest>
OF_INLINE Vec<U, T> vectorized(Vec<U, T> first, Rest... rest) {
  using Native = at::vec::Vectorized<U>;
  constexpr int kStep = std::min<int>(Native::size(), kLanes<T>);
  constexpr int kParts = kStep / Vec<U, T>::kWidth;
  OF_FOR(i, kLanes<T> / kStep) {
    const auto native = [i](const Vec<U, T>& v) { return Native::loadu(&v.parts[i * kParts], kStep); };
    std::invoke(kFunction, native(first), native(rest)...).store(&first.parts[i * kParts], kStep);
  }
  return first;
}

#define OF_VECTORIZED(name, method)                                  \
  template <class U, class T>                                        \
  OF_INLINE Vec<U, T> name(Vec<U, T> x) {                            \
    return vectorized<&at::vec::Vectorized<U>::method>(x);           \
  }

OF_VECTORIZED(exponential, exp)
OF_VECTORIZED(float_floor, floor)
OF_VECTORIZED(float_round, round)
OF_VECTORIZED(float_sqrt, sqrt)
OF_VECTORIZED(float_trunc, trunc)
#undef OF_VECTORIZED

// at::vec's sin, cos and tan reduce every lane by the method that the largest lane needs,
// and its erf has only absolute accuracy. SLEEF's "finz" functions have neither fault.
#if defined(CPU_CAPABILITY_AVX512)
#define OF_SLEEF_F32(name) Sleef_finz_##name##f16_u10avx512f
#define OF_SLEEF_F64(name) Sleef_finz_##name##d8_u10avx512f
#elif defined(CPU_CAPABILITY_AVX2)
#define OF_SLEEF_F32(name) Sleef_finz_##name##f8_u10avx2
#define OF_SLEEF_F64(name) Sleef_finz_##name##d4_u10avx2
#endif

#if defined(OF_SLEEF_F32)
#define OF_SLEEF(name)                                                          \
  inline F32 name##_f32(F32 x) { return OF_SLEEF_F32(name)(x); }                \
  inline F64 name##_f64(F64 x) { return OF_SLEEF_F64(name)(x); }
#else
#define OF_SLEEF(name)                                                          \
  inline F32 name##_f32(F32 x) { return x.map(::name##f); }                     \
  inline F64 name##_f64(F64 x) { return x.map(::name); }
#endif

#define OF_LANEWISE(name)                                                       \
  OF_SLEEF(name)                                                                \
  template <class U, class T>                                                   \
  OF_INLINE Vec<U, T> name(Vec<U, T> x) {                                       \
    if constexpr (sizeof(U) == 4) return vectorized<name##_f32>(x);             \
    else return vectorized<name##_f64>(x);                                      \
  }

OF_LANEWISE(sin)
OF_LANEWISE(cos)
OF_LANEWISE(tan)
OF_LANEWISE(erf)
#undef OF_LANEWISE
#undef OF_SLEEF
#undef OF_SLEEF_F32
#undef OF_SLEEF_F64

template <class U, class T>
OF_INLINE Vec<U, T> float_abs(Vec<U, T> x) {
  using Bits = Integer<sizeof(U)>;
  return (x.template as<Bits>() & kHighest<Bits>).template as<U>();
}

template <class U, class T>
OF_INLINE Vec<U, T> copysign(Vec<U, T> x, Vec<U, T> sign) {
  using Bits = Integer<sizeof(U)>;
  const auto sign_bit = sign.template as<Bits>() & kLowest<Bits>;
  return (float_abs(x).template as<Bits>() | sign_bit).template as<U>();
}

template <class U>
OF_INLINE at::vec::Vectorized<U> fmadd(at::vec::Vectorized<U> a, at::vec::Vectorized<U> b,
                                       at::vec::Vectorized<U> c) {
  return at::vec::fmadd(a, b, c);
}

template <class U, class T>
OF_INLINE Vec<U, T> float_fma(Vec<U, T> a, Vec<U, T> b, Vec<U, T> c) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  return vectorized<&of::fmadd<U>>(a, b, c);
#else
  // at::vec's baseline fmadd rounds twice.
  return each_lane([](U x, U y, U z) { return float_fma(x, y, z); }, a, b, c);
#endif
}

// a mod b for 0 <= a < b * kExactQuotient. The rounded quotient is the true one or one
// more, and either way the fused residual is exact.
template <class U>
constexpr U kExactQuotient = U(int64_t{1} << (std::numeric_limits<U>::digits - 2));

template <class U, class T>
OF_INLINE Vec<U, T> reduce_once(Vec<U, T> a, Vec<U, T> b, Vec<U, T> ratio) {
  const auto r = float_fma(-float_trunc(ratio), b, a);
  return where(r < U(0), r + b, r);
}

// a mod b for any a, b >= 0, by long division: b is scaled up by powers of two, then down.
template <class U, class T>
[[gnu::noinline]] Vec<U, T> long_fmod(Vec<U, T> a, Vec<U, T> b) {
  using V = Vec<U, T>;
  constexpr U kUp = kExactQuotient<U>, kDown = 1 / kUp;
  const auto valid = (a < kInfinity<U>) & (b > U(0));
  const auto divides = valid & (a >= b);
  V r = where(divides, a, V(0)), divisor = where(divides, b, V(1)), scaled = divisor;
  for (auto low = r / scaled >= kUp; any(low); low = r / scaled >= kUp) {
    scaled = where(low, scaled * kUp, scaled);
  }
  for (bool more = true; more; scaled = where(scaled > divisor, scaled * kDown, scaled)) {
    r = reduce_once(r, scaled, r / scaled);
    more = any(scaled > divisor);
  }
  return where(divides, r, where(valid, a, V(kNan<U>)));
}

template <class U, class T>
OF_INLINE Vec<U, T> float_fmod(Vec<U, T> a, Vec<U, T> b) {
  const auto x = float_abs(a), y = float_abs(b), ratio = x / y;
  if (any(~(ratio < kExactQuotient<U>) | (y == kInfinity<U>))) [[unlikely]] {
    return copysign(long_fmod(x, y), a);
  }
  return copysign(reduce_once(x, y, ratio), a);
}

template <class U, class T>
OF_INLINE Vec<U, T> add(Vec<U, T> a, Vec<U, T> b) { return a + b; }

template <class U, class T>
OF_INLINE Vec<U, T> subtract(Vec<U, T> a, Vec<U, T> b) { return a - b; }

template <class U, class T>
OF_INLINE Vec<U, T> multiply(Vec<U, T> a, Vec<U, T> b) { return a * b; }

template <class U, class T>
OF_INLINE Vec<U, T> negate(Vec<U, T> a) { return -a; }

template <class U, class T>
OF_INLINE Vec<U, T> bits_left(Vec<U, T> a, Vec<U, T> count) { return a << count; }

template <class U, class T>
OF_INLINE Vec<U, T> bits_right(Vec<U, T> a, Vec<U, T> count) { return a >> count; }

// Integer division toward zero. There is no vector instruction for it, but a float type
// with more digits than the operands gives a quotient that truncates to the right value.
template <class U, class T>
OF_INLINE Vec<U, T> quotient(Vec<U, T> a, Vec<U, T> b) {
  constexpr bool kMayUseDoubles = !std::is_same_v<T, float>;
  if constexpr (sizeof(U) <= 2 || (sizeof(U) == 4 && kMayUseDoubles)) {
    using Real = std::conditional_t<sizeof(U) <= 2, float, double>;
    const auto flips = std::is_signed_v<U> ? b == U(-1) : Vec<bool, T>(false);
    const auto divisor = where(flips | (b == U(0)), Vec<U, T>(1), b);
    const auto ratio = a.template convert<Real>() / divisor.template convert<Real>();
    const auto q = ratio.template convert<U>();
    return where(flips, -q, q);
  } else {
    if constexpr (sizeof(U) == 8 && kMayUseDoubles) {
      // Most int64 data fits int32. Its lowest value is left out, as negating it overflows.
      constexpr U kHalf = U{1} << 31;
      const auto high = ((a + kHalf) | (b + kHalf)) & ~(2 * kHalf - 1);
      if (!any((high != U(0)) | (a == -kHalf))) {
        const auto q = quotient(a.template convert<int32_t>(), b.template convert<int32_t>());
        return q.template convert<U>();
      }
    }
    return each_lane([](U x, U y) { return quotient(x, y); }, a, b);
  }
}

}  // namespace of
