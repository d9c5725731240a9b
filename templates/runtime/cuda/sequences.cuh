// What long sequential loops need on CUDA. See opforge's target/sweeps.py.
//
// In a sweep, the threads of a team have consecutive packets. The team is a squad at most, and all
// its threads make every iteration, even those that are past the end and have no lanes.
#pragma once

#include <algorithm>

#include "runtime/core/sequences.h"
#include "runtime/cuda/lanes.cuh"

namespace of {

// The elements that tapes may take. Saving a few megabytes is not worth more launches.
inline int64_t workspace(int64_t elements) { return std::max<int64_t>(elements, 1 << 22); }

// The pieces to cut a scan into. Each goes through the results of all that are before it, so they
// are never more than they are long. A dense one has a team, and any other a thread.
inline int64_t scan_chunks(int64_t length, bool is_dense) {
  if (length < (is_dense ? 8192 : 256)) return 1;
  int64_t size = is_dense ? 1024 : 64;
  while (size < length / size) size *= 2;
  return length / size;
}

// The lanes of a stage that sweeps: one packet.
template <class Plain, bool kIsSquad = false>
struct Swept : Plain {
  static constexpr int kLanes = Plain::kPacket;
};

template <class Plain, bool kIsSquad>
constexpr bool kMayHaveNoLanes<Swept<Plain, kIsSquad>> = true;

template <class Plain>
constexpr bool kHasSquads<Swept<Plain, true>> = true;

// The iterations that one thread makes, for a range-based `for`. The highest may be partial.
template <class Index, class T, bool kDescends>
struct Sweep {
  // Where the team's lanes start, how many they are, and where this thread's lie among them.
  Index at;
  int32_t width, own;
  Index stop, iterations;

  OF_INLINE Sweep begin() const { return *this; }
  OF_INLINE int end() const { return 0; }
  OF_INLINE bool operator!=(int) const { return iterations > 0; }
  OF_INLINE void operator++() { at += kDescends ? -width : width, --iterations; }
  OF_INLINE Lanes<Index, T> operator*() const { return {at + own, 1, T::kPacket, stop - at - own}; }

  // Runs a body that is also compiled for whole vectors. The team takes one copy together.
  template <class Body>
  OF_INLINE void each(bool is_dense, Body body) {
    for (const bool is_aligned = is_dense && at % T::kPacket == 0; iterations > 0; ++*this) {
      if (is_aligned && stop - at >= width)
        body(Lanes<Index, T, true>{at + own, 1, T::kPacket, stop - at - own});
      else
        body(**this);
    }
  }
};

template <bool kDescends, class T, class Point, class Index>
__device__ __forceinline__ Sweep<Index, T, kDescends> sweep(const Point& point, Index start,
                                                            Index stop) {
  const int bits = point.mapping.team_bits(), width = T::kLanes << bits;
  const Index count = start < stop ? ((stop - start - 1) / T::kLanes >> bits) + 1 : 0;
  const Index at = kDescends ? start + (count - 1) * width : start;
  return {at, width, point.rank * T::kLanes, stop, count};
}

namespace cuda {

// What the thread of this rank in the team has. Every thread of the team must call this.
template <class Point, class U>
__device__ __forceinline__ U from_rank(const Point& point, U value, int rank) {
  const int first = threadIdx.x % kSquad - point.rank;
  return U(value_of(point.peers(), +value, first + rank));
}

// What the thread has whose turn is so many before this one's, or `otherwise` if there is none.
template <bool kDescends, class Point, class U>
__device__ __forceinline__ U from_earlier(const Point& point, U value, int turns, U otherwise) {
  const int rank = point.rank + (kDescends ? turns : -turns);
  const bool exists = unsigned(rank) >> point.mapping.team_bits() == 0;
  const U found = from_rank(point, value, exists ? rank : point.rank);
  return exists ? found : otherwise;
}

template <bool kDescends, class T>
__device__ __forceinline__ int lane_at_turn(int turn) {
  return kDescends ? T::kLanes - 1 - turn : turn;
}

}  // namespace cuda

template <class Point, class Iteration, class Values>
__device__ __forceinline__ auto first_lane(const Point& point, Iteration, const Values& values) {
  return cuda::from_rank(point, values[0], 0);
}

template <class Point, class Index, class T, bool kIsWhole, class Values>
__device__ __forceinline__ auto last_lane(const Point& point, Lanes<Index, T, kIsWhole> lanes,
                                          const Values& values) {
  auto last = values[0];
#pragma unroll
  for (int lane = 1; lane < T::kLanes; ++lane) last = lanes.has(lane) ? values[lane] : last;
  const Index left = lanes.left + point.rank * T::kLanes;
  const int width = T::kLanes << point.mapping.team_bits();
  return cuda::from_rank(point, last, (int(left < width ? left : width) - 1) / T::kLanes);
}

// The value with which each lane's iteration starts, given that of the team's first.
template <bool kDescends, class Point, class Index, class T, bool kIsWhole, class Way, class U,
          class Terms, class Scales, class Resets>
__device__ __forceinline__ Vec<U, T> prefix(const Point& point, Lanes<Index, T, kIsWhole> lanes,
                                            Way, U identity, U first, const Terms& terms,
                                            const Scales& scales, const Resets& resets) {
  using Own = Update<Way, U, decltype(scales[0]), decltype(resets[0])>;
  const Own idle = Own::idle(identity);
  const auto update = [&](int turn) {
    const int lane = cuda::lane_at_turn<kDescends, T>(turn);
    return lanes.has(lane) ? Own{terms[lane], scales[lane], resets[lane]} : idle;
  };
  Own total = update(0);
#pragma unroll
  for (int turn = 1; turn < T::kLanes; ++turn) total = update(turn).after(total);
#pragma unroll
  for (int distance = 1; distance < cuda::kSquad; distance *= 2) {
    if (distance >> point.mapping.team_bits()) break;
    total = total.after(total.with(idle, [&](auto own, auto otherwise) {
      return cuda::from_earlier<kDescends>(point, own, distance, otherwise);
    }));
  }
  U value = cuda::from_earlier<kDescends>(point, total(first), 1, first);
  Vec<U, T> starts;
#pragma unroll
  for (int turn = 0; turn < T::kLanes; ++turn) {
    starts.lanes[cuda::lane_at_turn<kDescends, T>(turn)] = value;
    value = update(turn)(value);
  }
  return starts;
}

// A value in a relay: what each lane starts with, what the thread does, and what it has now.
template <class U, class T>
struct Relayed {
  Vec<U, T>& starts;
  U entering, now;
};

template <class U, class T>
__device__ __forceinline__ Relayed<U, T> relayed(Vec<U, T>& starts, U first) {
  return {starts, first, first};
}

// Runs `step(lane, next values...)` for one lane of the team after another. In each round all the
// threads step through their lanes, from what their neighbours had left. That is right for the
// first thread from the start, and for one more with each round.
template <bool kDescends, class Point, class Index, class T, bool kIsWhole, class Step, class... Us>
__device__ __forceinline__ void relay(const Point& point, Lanes<Index, T, kIsWhole> lanes,
                                      Step step, Relayed<Us, T>... values) {
#pragma unroll 1
  for (int rounds = 1 << point.mapping.team_bits(); rounds > 0; --rounds) {
#pragma unroll
    for (int turn = 0; turn < T::kLanes; ++turn) {
      const int lane = cuda::lane_at_turn<kDescends, T>(turn);
      ((values.starts.lanes[lane] = values.now), ...);
      if (lanes.has(lane)) step(lane, values.now...);
    }
    ((values.now = cuda::from_earlier<kDescends>(point, values.now, 1, values.entering)), ...);
  }
}

}  // namespace of
