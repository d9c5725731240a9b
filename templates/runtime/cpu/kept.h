// Rows that a point keeps on its stack, or fetches ahead for the next point.
// See opforge's target/kept_rows.py and target/row_prefetch.py.
#pragma once

#include "runtime/core/nest.h"
#include "runtime/cpu/whole.h"

namespace of {

// Longer rows would be as slow to fetch from the outer caches as to compute again.
constexpr int kKeptLength = 1 << 14;

template <DType kType, class T>
struct Kept {
  alignas(kRegisterBytes) Stored<kType> elements[kKeptLength];
};

inline bool can_keep(const Nest&, int64_t length) { return length <= kKeptLength; }

// These move every lane, since no one uses those that a mask or the row's end rules out.
template <DType kType, class T, class Index, class Where>
OF_INLINE auto load(const Kept<kType, T>& row, Lanes<Index, T>, Where, Ramp<Index> at) {
  return load_dense<kType, T>(row.elements + at.first);
}

template <DType kType, class T, class Index, class Where>
OF_INLINE void store(Kept<kType, T>& row, Lanes<Index, T>, Where, Vec<Loaded<kType>, T> value,
                     Ramp<Index> at) {
  store_dense<kType>(value, row.elements + at.first);
}

// Asks for what a later point will load. A short or a strided vector is not worth it.
template <DType kType, int kRank, class Iteration, class... Subscripts>
OF_INLINE void prefetch(const View<kType, kRank>& view, Iteration, Subscripts... subscripts) {
  using T = typename Iteration::Tile;
  if constexpr (std::is_same_v<Iteration, WholeLanes<int32_t, T>> && kIsDense<Subscripts...>)
    prefetch<T>(view.data, Place<T, false, true>(view.strides, subscripts...).offset);
}

}  // namespace of
