// The primitives of the language on SIMD values. A lane's result never depends on the
// other lanes, so an element's result never depends on its position.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <bit>
#include <concepts>
#include <numbers>

#include "runtime/core/formulas.h"
#include "runtime/cpu/vec.h"

namespace of {

using F32 = at::vec::Vectorized<float>;
using F64 = at::vec::Vectorized<double>;

constexpr bool kHasNativeRegisters = kRegisterBytes > 16;

// Through std::invoke, g++ sees a pointer until it is too late to inline.
template <auto kFunction, class Native, class... Rest>
OF_INLINE Native direct(const Native& first, const Rest&... rest) {
  if constexpr (std::is_member_pointer_v<decltype(kFunction)>)
    return (first.*kFunction)(rest...);
  else
    return kFunction(first, rest...);
}

// Applies a function of at::vec vectors, or one of their methods.
template <auto kFunction, class U, class T, class... Rest>
OF_INLINE Vec<U, T> vectorized(Vec<U, T> first, Rest... rest) {
  using Native = at::vec::Vectorized<U>;
  using Part = typename Vec<U, T>::Part;
  if constexpr (kHasNativeRegisters && sizeof(Native) == sizeof(Part)) {
    const auto apply = [&](int i) __attribute__((always_inline)) {
      return Part(direct<kFunction>(Native(first.parts[i]), Native(rest.parts[i])...));
    };
    OF_REPEAT(i, (Vec<U, T>::kParts), first.parts[i] = apply(i));
  } else {
    // The baseline's at::vec is an array, of another length than a register's.
    constexpr int kStep = std::min<int>(Native::size(), kLanes<T>);
    for (int i = 0; i < first.kParts; i += kStep / first.kWidth) {
      direct<kFunction>(Native::loadu(&first.parts[i], kStep),
                        Native::loadu(&rest.parts[i], kStep)...)
          .store(&first.parts[i], kStep);
    }
  }
  return first;
}

#define OF_VECTORIZED(name, method)                        \
  template <class U, class T>                              \
  OF_INLINE Vec<U, T> name(Vec<U, T> x) {                  \
    return vectorized<&at::vec::Vectorized<U>::method>(x); \
  }

OF_VECTORIZED(float_floor, floor)
OF_VECTORIZED(float_round, round)
OF_VECTORIZED(float_sqrt, sqrt)
OF_VECTORIZED(float_trunc, trunc)
#undef OF_VECTORIZED

template <class U, class T>
OF_INLINE Vec<U, T> float_abs(Vec<U, T> x) {
  using Bits = Integer<sizeof(U)>;
  return (x.template as<Bits>() & kHighest<Bits>).template as<U>();
}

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

// at::vec's f32 sin and cos are 3.5 ULP off, and its erf has only absolute accuracy.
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
OF_MATHS(erf, vectorized)
OF_MATHS(log2, vectorized)  // The baseline's method is a template, which has no address.
#undef OF_MATHS
#undef OF_ACCURATE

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
  if constexpr (kHasNativeRegisters) {
    return vectorized<&of::fmadd<U>>(a, b, c);
  } else {
    // at::vec's baseline fmadd rounds twice.
    return each_lane([](U x, U y, U z) { return float_fma(x, y, z); }, a, b, c);
  }
}

// SLEEF's is as accurate, but a call costs the loop around it all its vector registers.
// With x = n ln(2) + r, this is 2**n times the Taylor series of exp(r), within 1 ULP.
template <class U, class T>
OF_INLINE Vec<U, T> exponential(Vec<U, T> x) {
  using V = Vec<U, T>;
  if constexpr (!kHasNativeRegisters || sizeof(U) == 8) {
    return vectorized<&at::vec::Vectorized<U>::exp>(x);
  } else {
    constexpr double kLn2 = std::numbers::ln2;
    // Adding this rounds a number to an integer, and leaves that in the lowest bits.
    constexpr U kAnchor = 0x1.8p23;
    // Beyond these the result is 0 or inf. Underflowing to get there would be slow.
    const auto vanishes = x < U(-104);
    x = where(vanishes, V(0), where(x > U(89), V(89), x));
    const V anchored = float_fma(x, V(1 / kLn2), V(kAnchor)), n = anchored - kAnchor;
    const V r = float_fma(n, V(U(kLn2) - kLn2), float_fma(n, V(-kLn2), x));
    V series = float_fma(r, V(1. / 5040), V(1. / 720));
    series = float_fma(series, r, V(1. / 120));
    series = float_fma(series, r, V(1. / 24));
    series = float_fma(series, r, V(1. / 6));
    series = float_fma(series, r, V(1. / 2));
    series = float_fma(float_fma(series, r, V(1)), r, V(1));
    // In two factors, since 2**n itself may be out of range.
    const auto biased = anchored.template as<int32_t>() - (std::bit_cast<int32_t>(kAnchor) - 254);
    const auto half = biased >> 1;
    const V scaled =
        series * (half << 23).template as<U>() * ((biased - half) << 23).template as<U>();
    return where(vanishes, V(0), scaled);
  }
}

// Inline for the same reason, and within 1.5 ULP. With 1 + x = 2**n (1 + f) and s = f / (2 + f),
// this is n ln(2) plus the Taylor series of 2 atanh(s).
template <class U, class T>
OF_INLINE Vec<U, T> log_one_plus(Vec<U, T> x) {
  using V = Vec<U, T>;
  if constexpr (!kHasNativeRegisters || sizeof(U) == 8) {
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
    V series = float_fma(square, V(2. / 9), V(2. / 7));
    series = float_fma(float_fma(series, square, V(2. / 5)), square, V(2. / 3));
    // 2s is f - sf, which leaves the rounding of s in a small term.
    const V rest = float_fma(s, float_fma(series, square, -f), n * U(kLn2 - U(kLn2)));
    return where(is_plain, float_fma(n, V(kLn2), f + rest), other);
  }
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
  const auto valid = (a < kInfinity<U>)&(b > U(0));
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
OF_INLINE Vec<U, T> positive_fmod(Vec<U, T> a, Vec<U, T> b) {
  const auto ratio = a / b, r = reduce_once(a, b, ratio);
  // A zero or infinite divisor has made r NaN.
  if (any((ratio >= kExactQuotient<U>) | (r != r))) [[unlikely]]
    return long_fmod(a, b);
  return r;
}

template <class U, class T>
OF_INLINE Vec<bool, T> signs_differ(Vec<U, T> a, Vec<U, T> b) {
  using Bits = Integer<sizeof(U)>;
  return (a.template as<Bits>() ^ b.template as<Bits>()) < 0;
}

template <class U, class T>
OF_INLINE Vec<U, T> add(Vec<U, T> a, Vec<U, T> b) {
  return a + b;
}

template <class U, class T>
OF_INLINE Vec<U, T> subtract(Vec<U, T> a, Vec<U, T> b) {
  return a - b;
}

template <class U, class T>
OF_INLINE Vec<U, T> multiply(Vec<U, T> a, Vec<U, T> b) {
  return a * b;
}

template <class U, class T>
OF_INLINE Vec<U, T> negate(Vec<U, T> a) {
  return -a;
}

template <class U, class T>
OF_INLINE Vec<U, T> bits_left(Vec<U, T> a, Vec<U, T> count) {
  return a << count;
}

template <class U, class T>
OF_INLINE Vec<U, T> bits_right(Vec<U, T> a, Vec<U, T> count) {
  return a >> count;
}

// Nearly always, the rounded quotient has the true one's floor, and the fused residual is then
// the remainder, rounded once. Otherwise the residual has the wrong sign.
template <std::floating_point U, class T>
OF_INLINE Vec<U, T> floor_modulo(Vec<U, T> a, Vec<U, T> b) {
  using Bits = Integer<sizeof(U)>;
  const auto q = float_floor(a / b), r = float_fma(-q, b, a);
  const auto sign = b.template as<Bits>() & kLowest<Bits>;
  const auto size = (r.template as<Bits>() ^ sign).template as<U>();
  if (any(~((size >= U(0)) & (float_abs(q) < kExactQuotient<U>)))) [[unlikely]] {
    return float_floor_modulo(a, b);
  }
  return (float_abs(size).template as<Bits>() | sign).template as<U>();
}

// The truncated remainder of any int64 by one below 2**50, in exact steps on doubles.
template <class T>
OF_INLINE Vec<int64_t, T> remainder_by_small(Vec<int64_t, T> a, Vec<int64_t, T> b) {
  // An integer below 2**51, added to the bits of this number, is added to its value.
  constexpr double kAnchor = 0x1.8p52;
  constexpr int64_t kAnchorBits = std::bit_cast<int64_t>(kAnchor);
  const auto to_double = [](Vec<int64_t, T> n) {
    return (n + kAnchorBits).template as<double>() - kAnchor;
  };
  const auto divisor = to_double(b), high = to_double(a >> 32) * 0x1p32;
  const auto rest =
      float_fma(-float_trunc(high / divisor), divisor, high) + to_double(a & 0xffffffff);
  const auto floored = float_fma(-float_floor(rest / divisor), divisor, rest);
  const auto r = (floored + kAnchor).template as<int64_t>() - kAnchorBits;
  return where((r != 0) & ((a ^ b) < 0), r - b, r);
}

// Integer division toward zero, or its remainder. There is no vector instruction, but in a
// float type with more digits than the operands the quotient truncates to the right value.
template <bool kRemainder, class U, class T>
OF_INLINE Vec<U, T> divide_integers(Vec<U, T> a, Vec<U, T> b) {
  using V = Vec<U, T>;
  constexpr bool kMayUseDoubles = !std::is_same_v<T, float>;
  if constexpr (sizeof(U) == 8 && kMayUseDoubles && kRemainder) {
    constexpr U kLimit = U{1} << 50;
    if (!any((b >= kLimit) | (b <= -kLimit))) return remainder_by_small(a, b);
  } else if constexpr (sizeof(U) == 8 && kMayUseDoubles) {
    // Most int64 data fits int32. Its lowest value is left out, as negating it overflows.
    constexpr U kHalf = U{1} << 31;
    const V high = ((a + kHalf) | (b + kHalf)) & ~(2 * kHalf - 1);
    if (!any((high != 0) | (a == -kHalf))) {
      return divide_integers<kRemainder>(a.template convert<int32_t>(),
                                         b.template convert<int32_t>())
          .template convert<U>();
    }
  }
  const auto flips = std::is_signed_v<U> ? b == U(-1) : Vec<bool, T>(false);
  const V divisor = where(flips | (b == 0), V(1), b);
  if constexpr (sizeof(U) <= 2 || (sizeof(U) == 4 && kMayUseDoubles)) {
    using Real = std::conditional_t<sizeof(U) <= 2, float, double>;
    const V q =
        (a.template convert<Real>() / divisor.template convert<Real>()).template convert<U>();
    return kRemainder ? a - q * divisor : where(flips, -q, q);
  } else if constexpr (kRemainder) {
    return each_lane([](U x, U y) { return x % y; }, a, divisor);
  } else {
    return each_lane([](U x, U y) { return x / y; }, where(flips, -a, a), divisor);
  }
}

// Lanes wider than the kernel's own fill many registers, which is too much code to inline.
template <bool kRemainder, class U, class T>
[[gnu::noinline]] Vec<U, T> divide_wide_integers(Vec<U, T> a, Vec<U, T> b) {
  return divide_integers<kRemainder>(a, b);
}

template <bool kRemainder, class U, class T>
OF_INLINE Vec<U, T> divide(Vec<U, T> a, Vec<U, T> b) {
  if constexpr (sizeof(U) > sizeof(T))
    return divide_wide_integers<kRemainder>(a, b);
  else
    return divide_integers<kRemainder>(a, b);
}

template <class U, class T>
OF_INLINE Vec<U, T> quotient(Vec<U, T> a, Vec<U, T> b) {
  return divide</*kRemainder=*/false>(a, b);
}

template <class U, class T>
OF_INLINE Vec<U, T> truncated_remainder(Vec<U, T> a, Vec<U, T> b) {
  return divide</*kRemainder=*/true>(a, b);
}

}  // namespace of
