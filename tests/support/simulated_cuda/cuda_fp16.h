#pragma once

#include <array>

using __half = _Float16;

inline std::array<__half, 2> __floats2half2_rn(float low, float high) {
  return {__half(low), __half(high)};
}
