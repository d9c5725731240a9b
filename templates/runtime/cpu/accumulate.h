// Accumulates a vector of terms into elements that its lanes may share.
#pragma once

#include "runtime/cpu/lanes.h"

namespace of {

// A tensor of floats whose stores accumulate. The thread owns the elements, so it is enough that
// its lanes take turns.
template <DType kType, int kRank, class Combine>
struct InTurn {
  static_assert(kType == f32 || kType == f64);

  template <class... Indices>
  OF_INLINE void set(Loaded<kType> value, Indices... subscripts) const {
    view.set(Combine()(view.get(subscripts...), value), subscripts...);
  }

  const View<kType, kRank>& view;
};

template <DType kType, int kRank, class Combine>
OF_INLINE auto atomic(const View<kType, kRank>& view, Combine) {
  return InTurn<kType, kRank, Combine>{view};
}

template <DType kType, int kRank, class Combine, class Index, class T, class Where,
          class... Subscripts>
OF_INLINE void store(InTurn<kType, kRank, Combine> target, Lanes<Index, T> lanes, Where where,
                     Vec<Loaded<kType>, T> value, Subscripts... subscripts) {
  const Place<T, kScatters<Subscripts...>> place(target.view.strides, subscripts...);
  alignas(kRegisterBytes) Loaded<kType> terms[kLanes<T>];
  spill(value, terms);
  Stored<kType>* const data = target.view.data;
  const auto add = [&](int64_t lane, int64_t at) __attribute__((always_inline)) {
    data[at] = Combine()(data[at], terms[lane]);
  };
  if constexpr (kScatters<Subscripts...>) {
    alignas(kRegisterBytes) int32_t offsets[kLanes<T>];
    spill_offsets(place, Vec<bool, T>(true), offsets);
    constexpr uint32_t kAll = (1 << kGroup<T>)-1;
    uint32_t bits = bits_taking_part(lanes, where);
    for (int64_t first = 0; bits; first += kGroup<T>, bits >>= kGroup<T>) {
      if ((bits & kAll) == kAll) {
        OF_REPEAT(i, kGroup<T>, add(first + i, offsets[first + i]));
        continue;
      }
      for (uint32_t own = bits & kAll; own; own &= own - 1) {
        const int64_t lane = first + std::countr_zero(own);
        add(lane, offsets[lane]);
      }
    }
  } else {
    one_by_one(lanes, place, where, add);
  }
}

// The chunks to sum terms in, each with its own copy of the elements. Zero if that does not pay.
inline int64_t bin_chunks(int64_t terms, int64_t elements, int64_t element_size) {
  if (elements <= 0 || elements > (1 << 20) / element_size) return 0;
  const int64_t chunks = terms / std::max<int64_t>(16 * elements, 1 << 15);
  // A power of two divides evenly among the usual numbers of threads.
  return chunks < 2 ? 0 : std::bit_floor(uint64_t(std::min<int64_t>(chunks, 64)));
}

// The threads that should each get a list of their own terms, or zero. Each of the `keys` has a
// `row` of terms. Without lists, threads divide the `points`, and then the rest of the `span`
// that does not collide. Results do not depend on the answer.
int64_t owner_lists(int64_t keys, int64_t row, int64_t span, int64_t points);

}  // namespace of
