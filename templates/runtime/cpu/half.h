// Conversions between f32 and the half types.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include "runtime/cpu/vec.h"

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

template <class T>
constexpr int kHalfSteps = std::max(kLanes<T> / kHalfStep, 1);

// The same for one Vec, whose lanes may be fewer than a step.
template <class T>
OF_INLINE Vec<float, T> widen_f16(const uint16_t* from) {
  c10::Half halves[std::max(kLanes<T>, kHalfStep)] = {};
  float lanes[std::max(kLanes<T>, kHalfStep)];
  std::memcpy(static_cast<void*>(halves), from, kLanes<T> * sizeof *from);
  OF_REPEAT(i, kHalfSteps<T>, widen(halves + i * kHalfStep, lanes + i * kHalfStep));
  return Vec<float, T>::load(lanes);
}

template <class T>
OF_INLINE void narrow_f16(Vec<float, T> x, uint16_t* to) {
  float lanes[std::max(kLanes<T>, kHalfStep)] = {};
  c10::Half halves[std::max(kLanes<T>, kHalfStep)];
  x.store(lanes);
  OF_REPEAT(i, kHalfSteps<T>, narrow(lanes + i * kHalfStep, halves + i * kHalfStep));
  std::memcpy(to, halves, kLanes<T> * sizeof *to);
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
