#pragma once

#include <array>
#include <bit>
#include <cstdint>

struct __nv_bfloat16 {
  __nv_bfloat16() = default;
  __nv_bfloat16(float x) {
    const auto wide = std::bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

inline std::array<__nv_bfloat16, 2> __floats2bfloat162_rn(float low, float high) {
  return {low, high};
}
