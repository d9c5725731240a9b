// The built-ins that are made of primitives. `V` is a single number or a SIMD vector, so
// that the host, the CPU and CUDA share one statement of each rule.
#pragma once

#include "runtime/core/float8.h"
#include "runtime/core/philox.h"

namespace of {

template <class V>
OF_INLINE V constant(LaneOf<V> value) {
  return V(value);
}

template <class V>
OF_INLINE auto is_negative(V x) {
  if constexpr (std::is_signed_v<LaneOf<V>>)
    return x < constant<V>(0);
  else
    return x != x;
}

template <class V>
OF_INLINE V abs(V x) {
  if constexpr (kIsFloat<V>)
    return float_abs(x);
  else
    return where(is_negative(x), negate(x), x);
}

template <class V>
OF_INLINE auto is_nan(V x) {
  return x != x;
}

template <class V>
OF_INLINE auto is_inf(V x) {
  return float_abs(x) == V(kInfinity<LaneOf<V>>);
}

template <class V>
OF_INLINE V min(V a, V b) {
  return where((b < a) | is_nan(b), b, a);
}

template <class V>
OF_INLINE V max(V a, V b) {
  return where((b > a) | is_nan(b), b, a);
}

template <class V>
OF_INLINE V grad_as(V value, V /*proxy*/) {
  return value;
}

// The chain rule's product and quotient, in which zero times anything is zero.
template <class V>
OF_INLINE V strong_multiply(V a, V b) {
  const V zero = constant<V>(0);
  return where((a != zero) & (b != zero), a * b, zero);
}

template <class V>
OF_INLINE V strong_divide(V a, V b) {
  const V zero = constant<V>(0);
  return where((a == zero) | is_inf(b), zero, a / b);
}

template <class V>
OF_INLINE V fma(V a, V b, V c) {
  if constexpr (kIsFloat<V>)
    return float_fma(a, b, c);
  else
    return add(multiply(a, b), c);
}

template <class V>
OF_INLINE V fmod(V a, V b) {
  if constexpr (kIsFloat<V>)
    return copysign(positive_fmod(float_abs(a), float_abs(b)), a);
  else
    return truncated_remainder(a, b);
}

// Whether a truncated remainder is on the other side of zero from its divisor.
template <class V>
OF_INLINE auto overshoots(V remainder, V divisor) {
  return (remainder != constant<V>(0)) & is_negative(V(remainder ^ divisor));
}

template <class V>
OF_INLINE V float_floor_modulo(V a, V b) {
  const V size = float_abs(b), r = positive_fmod(float_abs(a), size);
  return copysign(where(signs_differ(a, b) & (r > constant<V>(0)), size - r, r), b);
}

template <class V>
OF_INLINE V floor_modulo(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return float_floor_modulo(a, b);
  } else {
    const V r = truncated_remainder(a, b);
    return where(overshoots(r, b), add(r, b), r);
  }
}

template <class V>
OF_INLINE V floor_divide(V a, V b) {
  const V zero = constant<V>(0), one = constant<V>(1);
  if constexpr (kIsFloat<V>) {
    // The rounded quotient is the exact one's floor, or one more. The residual's sign
    // says which, and fma gets that sign right.
    const V q = float_floor(a / b);
    const V residual = where(q == zero, a, float_fma(-q, b, a));
    const auto high = ((residual < zero) & (b > zero)) | ((residual > zero) & (b < zero));
    return where(is_inf(a) & (b != zero), a - a, where(high, q - one, q));
  } else {
    const V q = quotient(a, b);
    return where(overshoots(subtract(a, multiply(q, b)), b), subtract(q, one), q);
  }
}

template <class V>
OF_INLINE auto shifts_out(V count) {
  return is_negative(count) | (count >= constant<V>(8 * sizeof(LaneOf<V>)));
}

template <class V>
OF_INLINE V shift_left(V a, V count) {
  const V zero = constant<V>(0);
  return where(shifts_out(count), zero, bits_left(a, where(shifts_out(count), zero, count)));
}

template <class V>
OF_INLINE V shift_right(V a, V count) {
  const V zero = constant<V>(0);
  const V sign = where(is_negative(a), negate(constant<V>(1)), zero);
  return where(shifts_out(count), sign, bits_right(a, where(shifts_out(count), zero, count)));
}

// (stop - start) / step, rounded up, where the difference may not fit. A count above the type
// becomes its highest value, and one below it becomes zero.
template <class V>
OF_INLINE V trip_count(V start, V stop, V step) {
  const V zero = constant<V>(0), one = constant<V>(1);
  const V whole = subtract(floor_divide(stop, step), floor_divide(start, step));
  const V rest = subtract(floor_modulo(stop, step), floor_modulo(start, step));
  const V count = add(whole, where((rest != zero) & (V(rest ^ step) >= zero), one, zero));
  const auto runs = ((step > zero) & (start < stop)) | ((step < zero) & (start > stop));
  const V highest = constant<V>(kHighest<LaneOf<V>>);
  return where(runs, where(is_negative(count), highest, count), of::min(count, zero));
}

// Only the sizes of a shape function can be symbolic.
template <class T>
OF_INLINE T unless_symbolic(T value) {
  return value;
}

// An integer power. A negative exponent has been checked for, and counts as zero.
template <class V>
OF_INLINE V power(V base, V exponent) {
  const V zero = constant<V>(0), one = constant<V>(1);
  V result = one;
  for (V bits = of::max(exponent, zero); any(bits != zero); bits = bits_right(bits, one)) {
    result = where(V(bits & one) != zero, multiply(result, base), result);
    base = multiply(base, base);
  }
  return result;
}

template <class V>
OF_INLINE V rsqrt(V x) {
  return constant<V>(1) / float_sqrt(x);
}

template <class V>
OF_INLINE V sigmoid(V x) {
  return constant<V>(1) / (constant<V>(1) + exponential(-x));
}

// Given y = sigmoid(x). The usual y * (1 - y) would lose every digit as y nears 1.
template <class V>
OF_INLINE V sigmoid_slope(V x, V y) {
  return y * where(x > constant<V>(0), y * exponential(-x), constant<V>(1) - y);
}

// The difference of equal infinities would be NaN.
template <class V>
OF_INLINE V logaddexp(V a, V b) {
  const V gap = where(a == b, constant<V>(0), -float_abs(a - b));
  return of::max(a, b) + log_one_plus(exponential(gap));
}

// Winitzki's estimate has two or three digits, and each step of Halley's method triples them.
template <class V>
inline V erfinv(V x) {
  const V one = constant<V>(1), half = constant<V>(0.5), size = float_abs(x);
  const V w = -log_one_plus(-size * size), scaled = w * constant<V>(1 / 0.147);
  const V middle = constant<V>(4.3307) - half * w;
  V y = float_sqrt(scaled / (float_sqrt(middle * middle + scaled) + middle));
  for (int step = 0; step < (sizeof(LaneOf<V>) == 4 ? 2 : 3); ++step) {
    const V excess = where(size < half, error_function(y) - size, one - size - error_complement(y));
    const V newton = excess * exponential(y * y) * constant<V>(0.886226925452758);
    y = y - newton / (one + y * newton);
  }
  return copysign(where(size == one, V(kInfinity<LaneOf<V>>), y), x);
}

// x less the nearest even integer, exactly.
template <class V>
OF_INLINE V half_turns(V x) {
  return x - constant<V>(2) * float_round(constant<V>(0.5) * x);
}

template <class V>
OF_INLINE V sin_of_half_turns(V x) {
  return sin(constant<V>(3.141592653589793) * x);
}

template <class V>
OF_INLINE V sinpi(V x) {
  const V r = half_turns(x), size = float_abs(r);
  const V value = sin_of_half_turns(of::min(size, constant<V>(1) - size));
  return copysign(value, where(value == constant<V>(0), x, r));
}

template <class V>
OF_INLINE V cospi(V x) {
  return sin_of_half_turns(constant<V>(0.5) - float_abs(half_turns(x)));
}

}  // namespace of
