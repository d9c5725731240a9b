// How a stage is laid over CUDA threads. This is plain arithmetic, which the host can run.
//
// A *team* of threads takes one point at a time. Points are numbered, and a kernel strides over
// the numbers, so any grid covers them all. A team is one thread, except in the form with rows.
#pragma once

#include "runtime/core/nest.h"
#include "runtime/cuda/indexers.h"

namespace of {

// The pieces to cut reductions into. `stride` is that of their loops.
int64_t chunks(int64_t points, int64_t length, int64_t stride);

// One pass of a loop that runs as lanes.
template <class Index, int kWidth>
struct Lanes {
  Index first;
  // Lanes are neighbours if one access can move them all. If not, they are spaced out, and
  // the neighbours are in neighbouring threads.
  int32_t spacing;
  // The lanes that have an element: all but at the end of the loop.
  int count;

  OF_INLINE Index index(Index from, int lane) const { return from + lane * spacing; }
  OF_INLINE bool has(int lane) const { return lane < count; }
};

// The passes that one thread makes, for a range-based `for`. A `stride` of 0 means one pass.
template <class Index, int kWidth>
struct Passes {
  Index at, stop;
  int32_t spacing, stride;
  bool is_done = false;

  OF_INLINE Passes begin() const { return *this; }
  OF_INLINE Index end() const { return stop; }
  OF_INLINE bool operator!=(Index) const { return stride ? at < stop : !is_done; }
  OF_INLINE void operator++() { at += stride, is_done = true; }
  OF_INLINE Lanes<Index, kWidth> operator*() const {
    int count = kWidth;
    if (stop - at <= (kWidth - 1) * spacing) {
      count = 1;
      for (int lane = 1; lane < kWidth - 1; ++lane) count += lane * spacing < stop - at;
    }
    return {at, spacing, count};
  }
};

namespace cuda {

struct Launch {
  int64_t points;
  // A point's place along an axis is its number over the divisor, modulo the size. Along the
  // axis of the lanes, that counts vectors.
  int64_t divisors[kMaxLoops], sizes[kMaxLoops];
  // A team has 2**team_bits threads. One that is larger than a warp has a block to itself.
  int team_bits;
  int threads;
  unsigned blocks;
  bool is_spaced;
};

int choose_form(const Nest& nest, std::initializer_list<Offer> offers, int64_t row_stride,
                const Limits& limits);

Launch plan_launch(const Nest& nest, int form, const Limits& limits);

// What a kernel needs of a launch.
template <int kAxes, int kWidth, int kForm>
struct Mapping {
  using Index = std::conditional_t<kForm == kScalar, int64_t, int32_t>;
  using Number = std::make_unsigned_t<Index>;

  Mapping(const Nest& nest, const Launch& launch)
      : points(launch.points),
        extent(kForm >= 0 ? nest.extents[kForm] : 0),
        team_bits(launch.team_bits),
        is_spaced(launch.is_spaced) {
    for (int axis = 0; axis < kAxes; ++axis) {
      divisors[axis] = Divider<Number>(launch.divisors[axis]);
      sizes[axis] = Divider<Number>(launch.sizes[axis]);
    }
  }

  // Calls `visit(point, rank in its team)` for all that falls to one thread.
  template <class Visit>
  OF_INLINE void for_each(unsigned block, unsigned blocks, unsigned thread, unsigned threads,
                          Visit visit) const {
    const int bits = kForm == kRows ? team_bits : 0;
    const Number teams = threads >> bits;
    for (Number point = block * teams + (thread >> bits); point < points; point += blocks * teams)
      visit(point, int(thread & ((1 << bits) - 1)));
  }

  OF_INLINE Index place(Number point, int axis) const {
    const Number rest = divisors[axis].divide(point);
    return rest - sizes[axis].divide(rest) * sizes[axis].divisor;
  }

  OF_INLINE Passes<Index, kWidth> along(Number point) const {
    const Index vector = place(point, kForm);
    if (is_spaced) return {vector, extent, int32_t(sizes[kForm].divisor), 0};
    return {vector * kWidth, extent, 1, 0};
  }

  template <class Bound>
  OF_INLINE Passes<Bound, kWidth> row(Bound start, Bound stop, int rank) const {
    const int team = 1 << team_bits;
    return {start + rank * (is_spaced ? 1 : kWidth), stop, is_spaced ? team : 1, team * kWidth};
  }

  Number points;
  Index extent;
  int team_bits;
  bool is_spaced;
  Divider<Number> divisors[kAxes + !kAxes], sizes[kAxes + !kAxes];
};

}  // namespace cuda
}  // namespace of
