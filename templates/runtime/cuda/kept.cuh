// Rows that a team keeps in its registers. See opforge's target/kept_rows.py.
#pragma once

#include "runtime/cuda/lanes.cuh"

namespace of {

// The vectors of a row that one thread keeps.
constexpr int kSlots = 4;

// A whole iteration of an unrolled loop. Its number is a constant by the time that it matters.
template <class Index, class T>
struct Slot : Lanes<Index, T, /*kIsWhole=*/true> {
  int number;
};

template <DType kType, class T>
struct Kept {
  // With no value, a slot that is skipped would hold its registers throughout the kernel.
  Fetched<kType, T> slots[kSlots] = {};
};

// Whether each thread's share of a row is whole vectors, and no more of them than it can keep.
inline bool can_keep(const Nest& nest, int64_t length) {
  const cuda::Launch launch = cuda::plan_launch(nest, kRows, {});
  const int64_t round = int64_t{nest.width} << launch.team_bits;
  const bool is_whole = length % (nest.width == nest.packet ? nest.packet : round) == 0;
  return is_whole && !launch.is_spaced && length <= kSlots * round;
}

// Runs the iterations of a loop over such a row.
template <class Index, class T, class Body>
__device__ __forceinline__ void each_slot(Iterations<Index, T> own, Body body) {
#pragma unroll
  for (int number = 0; number < kSlots; ++number, ++own) {
    if (own.at < own.stop) body(Slot<Index, T>{{own.at, 1, own.gap, own.stop - own.at}, number});
  }
}

// These move every lane, since no one uses those that a mask rules out.
template <DType kType, class T, class Index, class Where>
__device__ __forceinline__ auto load(const Kept<kType, T>& row, Slot<Index, T> slot, const Where&,
                                     Ramp<Index>) {
  return row.slots[slot.number];
}

template <DType kType, class T, class Index, class Where, class Value>
__device__ __forceinline__ void store(Kept<kType, T>& row, Slot<Index, T> slot, const Where&,
                                      const Value& value, Ramp<Index>) {
  if constexpr (std::is_same_v<Value, Fetched<kType, T>>)
    row.slots[slot.number] = value;
  else
    row.slots[slot.number] = cuda::same_bits<Fetched<kType, T>>(
        each_lane<Stored<kType>, T>([&](int lane) { return packed<kType>(lane_of(value, lane)); }));
}

// The blocks that fit on a multiprocessor, if each thread keeps so many rows of 16 registers.
constexpr int blocks_keeping(int rows) { return rows <= 2 ? 4 : rows == 3 ? 3 : 2; }

}  // namespace of
