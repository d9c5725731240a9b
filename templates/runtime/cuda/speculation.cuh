// The chain rule's arithmetic, with or without its guards.
// See opforge's target/speculation.py.
#pragma once

#include "runtime/core/formulas.h"
#include "runtime/cuda/lanes.cuh"

namespace of {

template <bool kIsGuarded>
class Chain {
 public:
  // Whether a NaN may have been stored, which a guard might have prevented.
  __device__ __forceinline__ bool has_nan() const { return is_nan(products_); }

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
    note(value, value);
    return value;
  }

  template <class Value, class Lanes, class Where>
  __device__ __forceinline__ Value watch(const Value& values, Lanes lanes, const Where& where) {
    const auto stored = [&](int lane) {
      return lanes.has(lane) && lane_of(where, lane) ? values[lane] : 0;
    };
#pragma unroll
    for (int lane = 0; lane < Value::kLanes; lane += 2)
      note(stored(lane), stored(Value::kLanes == 1 ? lane : lane + 1));
    return values;
  }

 private:
  // One instruction takes in two values. An overflow may give a NaN too, which only costs time.
  template <class T>
  __device__ __forceinline__ void note(T a, T b) {
    products_ = float_fma(a, b, T(products_));
  }

  float products_ = 0;
};

}  // namespace of
