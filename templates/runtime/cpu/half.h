// Conversions between f32 and the narrower floats.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include "runtime/cpu/vec_math.h"

namespace of {

template <DType kHalf>
using Half = std::conditional_t<kHalf == f16, c10::Half, c10::BFloat16>;

// The conversions work on this many elements at a time.
constexpr int kHalfStep = at::vec::Vectorized<c10::Half>::size();

template <class H>
OF_INLINE void widen(const H* from, float* to) {
  const auto [low, high] = at::vec::convert_to_float(at::vec::Vectorized<H>::loadu(from));
  low.store(to);
  high.store(to + kHalfStep / 2);
}

template <class H>
OF_INLINE void narrow(const float* from, H* to) {
  using Floats = at::vec::Vectorized<float>;
  at::vec::convert_from_float<H>(Floats::loadu(from), Floats::loadu(from + kHalfStep / 2))
      .store(to);
}

// The same for one Vec. Only lanes that are fewer than a step go through a copy, since a wide
// load waits long for the narrow stores that made one.
template <class T>
OF_INLINE Vec<float, T> widen_f16(const uint16_t* from) {
  float lanes[std::max(kLanes<T>, kHalfStep)];
  if constexpr (kLanes<T> < kHalfStep) {
    c10::Half halves[kHalfStep] = {};
    std::memcpy(static_cast<void*>(halves), from, kLanes<T> * sizeof *from);
    widen(halves, lanes);
  } else {
    const auto* halves = reinterpret_cast<const c10::Half*>(from);
    OF_REPEAT(i, kLanes<T> / kHalfStep, widen(halves + i * kHalfStep, lanes + i * kHalfStep));
  }
  return Vec<float, T>::load(lanes);
}

template <class T>
OF_INLINE void narrow_f16(Vec<float, T> x, uint16_t* to) {
  float lanes[std::max(kLanes<T>, kHalfStep)] = {};
  x.store(lanes);
  if constexpr (kLanes<T> < kHalfStep) {
    c10::Half halves[kHalfStep];
    narrow(lanes, halves);
    std::memcpy(to, halves, kLanes<T> * sizeof *to);
  } else {
    auto* halves = reinterpret_cast<c10::Half*>(to);
    OF_REPEAT(i, kLanes<T> / kHalfStep, narrow(lanes + i * kHalfStep, halves + i * kHalfStep));
  }
}

template <DType kType, class T>
OF_INLINE Vec<float, T> widen_float8(const uint8_t* from) {
  return float8_value<kType>(Vec<uint8_t, T>::load(from).template convert<uint32_t>());
}

template <DType kType, class T>
OF_INLINE void narrow_float8(Vec<float, T> x, uint8_t* to) {
  float8_code<kType>(x).template convert<uint8_t>().store(to);
}

template <DType kHalf, class T>
OF_INLINE Vec<float, T> round_to(Vec<float, T> x) {
  float lanes[std::max(kLanes<T>, kHalfStep)] = {};
  x.store(lanes);
  for (int i = 0; i < kLanes<T>; i += kHalfStep) {
    Half<kHalf> halves[kHalfStep];
    narrow(lanes + i, halves);
    widen(halves, lanes + i);
  }
  return Vec<float, T>::load(lanes);
}

}  // namespace of
