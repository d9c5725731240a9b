// Converts between a vector and consecutive elements, as each dtype stores them.
#pragma once

#include "runtime/core/views.h"
#include "runtime/cpu/elementary.h"
#include "runtime/cpu/half.h"

namespace of {

template <DType kHalf>
OF_INLINE float from_half(uint16_t bits) {
  return std::bit_cast<Half<kHalf>>(bits);
}

template <DType kHalf>
OF_INLINE uint16_t to_half(float value) {
  return Half<kHalf>(value).x;
}

template <DType kType, class T>
OF_INLINE Vec<Loaded<kType>, T> load_dense(const Stored<kType>* source) {
  if constexpr (kType == bf16) {
    return (Vec<uint16_t, T>::load(source).template convert<int32_t>() << 16).template as<float>();
  } else if constexpr (kType == f16) {
    return widen_f16<T>(source);
  } else if constexpr (kIsFloat8<kType>) {
    return widen_float8<kType, T>(source);
  } else if constexpr (kType == boolean) {
    return Vec<uint8_t, T>::load(source) != 0;
  } else {
    return Vec<Loaded<kType>, T>::load(source);
  }
}

template <DType kType, class T>
OF_INLINE void store_dense(Vec<Loaded<kType>, T> value, Stored<kType>* target) {
  if constexpr (kType == bf16) {
    const auto bits = value.template as<int32_t>();
    const auto rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    where(value != value, Vec<int32_t, T>(0x7fc0), rounded)
        .template convert<int16_t>()
        .store(target);
  } else if constexpr (kType == f16) {
    narrow_f16(value, target);
  } else if constexpr (kIsFloat8<kType>) {
    narrow_float8<kType>(value, target);
  } else if constexpr (kType == boolean) {
    cast<uint8_t>(value).store(target);
  } else {
    value.store(target);
  }
}

// A tensor of narrow floats as integers, for elements that are only moved. Any other, as it is.
template <DType kType, int kRank>
OF_INLINE auto bits(const View<kType, kRank>& view) {
  if constexpr (compute_dtype(kType) != kType) {
    View<kIsHalf<kType> ? i16 : i8, kRank> same;
    same.data = reinterpret_cast<decltype(same.data)>(view.data);
    OF_REPEAT(axis, kRank, same.strides[axis] = view.strides[axis]);
    same.footprint = view.footprint;
    return same;
  } else {
    return view;
  }
}

}  // namespace of
