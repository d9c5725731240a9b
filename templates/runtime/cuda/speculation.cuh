// The chain rule's arithmetic, with or without its guards.
// See opforge's schedule/shaped/speculation.py.
#pragma once

#include "runtime/core/formulas.h"
#include "runtime/cuda/lanes.cuh"

namespace of {

template <bool kIsGuarded>
struct Chain {
  // Whether a NaN has been stored, which a guard might have prevented.
  bool has_nan = false;

  template <class T>
  __device__ __forceinline__ T strong_multiply(T a, T b) const {
    return kIsGuarded ? of::strong_multiply(a, b) : a * b;
  }

  template <class T>
  __device__ __forceinline__ T strong_divide(T a, T b) const {
    return kIsGuarded ? of::strong_divide(a, b) : a / b;
  }

  // Each passes on a value that is about to be stored.
  template <class T>
  __device__ __forceinline__ T watch(T value) {
    has_nan |= is_nan(value);
    return value;
  }

  template <class Value, class Lanes, class Where>
  __device__ __forceinline__ Value watch(const Value& values, Lanes lanes, const Where& where) {
#pragma unroll
    for (int lane = 0; lane < Value::kLanes; ++lane)
      has_nan |= is_nan(values[lane]) & lanes.has(lane) & lane_of(where, lane);
    return values;
  }
};

}  // namespace of
