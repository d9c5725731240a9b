// The primitives of the language on SIMD values. A lane's result never depends on the
// other lanes, so an element's result never depends on its position.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <bit>
#include <concepts>

#include "runtime/core/formulas.h"
#include "runtime/cpu/vec.h"

namespace of {

template <class U>
using AtenVec = at::vec::Vectorized<U>;
using F32 = AtenVec<float>;
using F64 = AtenVec<double>;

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
