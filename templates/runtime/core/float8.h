// Conversions between f32 and the 8-bit floats. `V` is a single number or a SIMD vector.
// Both types round to even. Past its largest value, f8e4m3 stays there and f8e5m2 is infinite.
#pragma once

#include "runtime/core/scalar.h"

namespace of {

template <DType kType>
constexpr bool kIsFloat8 = kType == f8e4m3 || kType == f8e5m2;

template <DType kType>
struct Float8Format {
  static constexpr uint32_t kFraction = kType == f8e4m3 ? 3 : 2, kBias = kType == f8e4m3 ? 7 : 15;
  // The bits of an f32's fraction that are dropped, and of the smallest normal number as an f32.
  static constexpr uint32_t kDropped = 23 - kFraction, kNormal = (128 - kBias) << 23;
  // Anything larger has this number's code.
  static constexpr float kCeiling = kType == f8e4m3 ? 448 : 65536;
};

// Adding a power of two whose last bit is worth one step rounds to a step, and counts the steps.
template <DType kType, class V>
OF_INLINE auto float8_code(V x) {
  using Format = Float8Format<kType>;
  using Bits = decltype(bitcast<uint32_t>(x));
  const V ceiling(+Format::kCeiling), size = where(float_abs(x) < ceiling, float_abs(x), ceiling);
  const Bits normal(+Format::kNormal), own = bitcast<uint32_t>(size) & 0x7f800000u;
  const Bits power = where(own < normal, normal, own), anchor = power + (Format::kDropped << 23);
  const Bits steps = bitcast<uint32_t>(size + bitcast<float>(anchor)) - anchor;
  const Bits code = ((power - normal) >> +Format::kDropped) + steps;
  return where(x != x, Bits(0x7f), code) | (bitcast<uint32_t>(x) >> 24u & 0x80u);
}

// No f32 on the way is subnormal, which would be slow.
template <DType kType, class Bits>
OF_INLINE auto float8_value(Bits code) {
  using Format = Float8Format<kType>;
  using V = decltype(bitcast<float>(code));
  const Bits rest = code & 0x7fu;
  V size = bitcast<float>((rest << +Format::kDropped) + (Format::kNormal - (1u << 23)));
  size =
      where(rest < (1u << Format::kFraction), size + size - bitcast<float>(+Format::kNormal), size);
  if constexpr (kType == f8e5m2) size = where(rest == 0x7cu, V(+kInfinity<float>), size);
  size = where(rest > (kType == f8e5m2 ? 0x7cu : 0x7eu), V(+kNan<float>), size);
  return bitcast<float>(bitcast<uint32_t>(size) | (code & 0x80u) << 24u);
}

// The hardware always saturates, which suits only f8e4m3, and it drops the sign of a NaN.
template <DType kType>
OF_INLINE uint8_t to_float8(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  if constexpr (kType == f8e4m3) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return uint8_t(pair | (bitcast<uint32_t>(x) >> 24 & 0x80));
  } else
#endif
    return uint8_t(float8_code<kType>(x));
}

// An f8e5m2 is the upper byte of an f16.
template <DType kType>
OF_INLINE float from_float8(uint8_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t half = uint16_t(code << 8);
  if constexpr (kType == f8e4m3) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t{code}));
    half = uint16_t(halves);
  }
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
#else
  return float8_value<kType>(uint32_t{code});
#endif
}

// The nearest number that the type also has.
template <DType kType, class V>
OF_INLINE V round_to_float8(V x) {
  if constexpr (std::is_same_v<V, float>)
    return from_float8<kType>(to_float8<kType>(x));
  else
    return cast<LaneOf<V>>(float8_value<kType>(float8_code<kType>(cast<float>(x))));
}

// An element of a tensor.
template <DType kType>
struct Float8 {
  Float8() = default;
  OF_INLINE explicit Float8(float value) : code(to_float8<kType>(value)) {}
  OF_INLINE explicit operator float() const { return from_float8<kType>(code); }

  uint8_t code;
};

}  // namespace of
