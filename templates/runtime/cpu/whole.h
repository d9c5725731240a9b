// Loads and stores of whole vectors, which need none of the tests that lanes.h makes.
#pragma once

#include "runtime/cpu/lanes.h"

namespace of {

// A tile of up to eight registers, for plain arithmetic on whole vectors.
template <class T>
struct Broad {
  T unused;
};

template <class T>
constexpr int kLanes<Broad<T>> = std::min(8 * kRegisterBytes, 256) / sizeof(T);

template <class T>
constexpr bool kIsBroad = false;
template <class T>
constexpr bool kIsBroad<Broad<T>> = true;

// An iteration in which every lane exists, and every `Dense` subscript has a stride of one.
template <class Index, class T>
struct WholeLanes : Lanes<Index, T> {
  OF_INLINE Vec<bool, T> mask() const { return true; }
};

template <DType kType, int kRank, class Index, class T, class Where, class... Subscripts>
  requires kIsDense<Subscripts...>
OF_INLINE Vec<Loaded<kType>, T> load(const View<kType, kRank>& view, WholeLanes<Index, T> lanes,
                                     Where where, Subscripts... subscripts) {
  if constexpr (std::is_same_v<Where, bool>) {
    if (!where) return Loaded<kType>(0);
  } else if (any(~where)) [[unlikely]] {
    return load(view, Lanes<Index, T>(lanes), where, subscripts...);
  }
  const Place<T, false, true> place(view.strides, subscripts...);
  if constexpr (kHasLead<Subscripts...>) {
    prefetch<T>(view.data, place.offset + place.lead);
  } else if constexpr (kIsBroad<T>) {
    // An inner loop steps from row to row, and the processor follows only a few at once.
    prefetch<T>(view.data, place.offset + 2 * kLanes<T>);
  }
  return load_dense<kType, T>(view.data + place.offset);
}

template <DType kType, int kRank, class Index, class T, class Where, class... Subscripts>
  requires kIsDense<Subscripts...>
OF_INLINE void store(const View<kType, kRank>& view, WholeLanes<Index, T> lanes, Where where,
                     Vec<Loaded<kType>, T> value, Subscripts... subscripts) {
  if constexpr (std::is_same_v<Where, bool>) {
    if (!where) return;
  } else if (any(~where)) [[unlikely]] {
    return store(view, Lanes<Index, T>(lanes), where, value, subscripts...);
  }
  const Place<T, false, true> place(view.strides, subscripts...);
  prefetch<T>(view.data, place.offset + (kHasLead<Subscripts...> ? place.lead : kAhead<kType>));
  store_dense<kType>(value, view.data + place.offset);
}

}  // namespace of
