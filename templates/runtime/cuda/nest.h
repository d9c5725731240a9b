// How a stage is laid over CUDA threads. This is plain arithmetic, which the host can run.
//
// A *team* of threads takes one point at a time. Points are numbered, and a kernel strides over
// the numbers, so any grid covers them all. A team is one thread, except in the version with rows.
#pragma once

#include "runtime/core/nest.h"
#include "runtime/cuda/indexers.h"

namespace of {

// The pieces to cut rows into, each of which sums so many columns for itself. At least one.
int64_t strips(int64_t rows, int64_t columns);

// The levels of blocks over so many sorted terms. See opforge's reduce/sort_reduce.py.
int64_t levels(int64_t terms);

// The chunks to sum terms in, each with its own copy of the elements. Zero if those do not fit.
int64_t bin_chunks(int64_t terms, int64_t elements, int64_t element_size);

// Whether a thread may make an iteration that is wholly past the end of its loop.
template <class T>
constexpr bool kMayHaveNoLanes = false;

// Whether every team is a squad.
template <class T>
constexpr bool kHasSquads = false;

// One iteration of a loop that runs as lanes. `T` gives their number, and how many make a packet,
// which one instruction can move. Between a thread's packets lie those of its neighbours.
// In a whole iteration every lane exists, and each packet starts at a multiple of its length.
template <class Index, class T, bool kIsWhole = false>
struct Lanes {
  Index first;
  // Within a packet. It is 1, unless the packets are not aligned in memory: lanes are then
  // spaced out, so that neighbouring threads still touch neighbouring elements.
  int32_t spacing;
  // From one packet to the next.
  int32_t gap;
  // What is left of the loop, from the first lane on.
  Index left;

  OF_INLINE int32_t offset(int lane) const {
    return lane % T::kPacket * (kIsWhole ? 1 : spacing) + lane / T::kPacket * gap;
  }
  // The mask changes nothing, but lets a compiler fold `index / 8` and `index % 8`.
  OF_INLINE Index index(Index from, int lane) const {
    return (kIsWhole ? from & -T::kPacket : from) + offset(lane);
  }
  OF_INLINE bool has(int lane) const {
    return kIsWhole || (lane == 0 && !kMayHaveNoLanes<T>) || offset(lane) < left;
  }
};

// The iterations that one thread makes, for a range-based `for`.
template <class Index, class T>
struct Iterations {
  Index at, stop;
  int32_t spacing, gap;

  OF_INLINE Iterations begin() const { return *this; }
  OF_INLINE Index end() const { return stop; }
  OF_INLINE bool operator!=(Index) const { return at < stop; }
  OF_INLINE void operator++() { at += gap * (T::kLanes / T::kPacket); }
  OF_INLINE Lanes<Index, T> operator*() const { return {at, spacing, gap, stop - at}; }

  // Runs a body that is also compiled for whole vectors. See target/version_loops.py.
  template <class Body>
  OF_INLINE void each(bool is_dense, Body body) {
    if (is_dense && spacing == 1 && at % T::kPacket == 0) {
      for (; (**this).offset(T::kLanes - 1) < stop - at; ++*this)
        body(Lanes<Index, T, true>{at, 1, gap, stop - at});
    }
    for (; at < stop; ++*this) body(**this);
  }
};

// The same for a single iteration. Compilers would spend registers on speeding up a second.
template <class Index, class T>
struct OneIteration {
  Lanes<Index, T> lanes;

  OF_INLINE const Lanes<Index, T>* begin() const { return &lanes; }
  OF_INLINE const Lanes<Index, T>* end() const { return &lanes + 1; }
};

namespace cuda {

// A block of a binned stage. Each squad has its own copy of the elements, in shared memory.
constexpr int kBinThreads = 128;
constexpr int kBinBytes = 48 * 1024 / (kBinThreads / kSquad);

struct Launch {
  int64_t points;
  // A point's place along an axis is its number over the divisor, modulo the size. Along the
  // axis of the lanes, that is its rank among the threads that share the axis.
  int64_t divisors[kMaxLoops], sizes[kMaxLoops];
  // A team has 2**team_bits threads. One that is larger than a squad has a block to itself.
  int team_bits;
  int threads;
  unsigned blocks;
  bool is_spaced;
};

int choose_version(const Nest& nest, std::initializer_list<Offer> offers, int64_t row_stride,
                   const Limits& limits);

Launch plan_launch(const Nest& nest, int version, const Limits& limits);

// What a kernel needs of a launch.
template <int kAxes, class T, int kVersion>
struct Mapping {
  using Index = std::conditional_t<kVersion == kScalar, int64_t, int32_t>;
  using Number = std::make_unsigned_t<Index>;

  Mapping(const Nest& nest, const Launch& launch)
      : points(launch.points),
        extent(kVersion >= 0 ? nest.extents[kVersion < 0 ? 0 : kVersion] : 0),
        launched_team_bits(launch.team_bits),
        is_spaced(launch.is_spaced) {
    for (int axis = 0; axis < kAxes; ++axis) {
      divisors[axis] = Divider<Number>(launch.divisors[axis]);
      sizes[axis] = Divider<Number>(launch.sizes[axis]);
    }
  }

  OF_INLINE int team_bits() const {
    static_assert(kSquad == 1 << 5);
    return kVersion != kRows ? 0 : kHasSquads<T> ? 5 : launched_team_bits;
  }

  // Calls `visit(point, rank in its team)` for all that falls to one thread.
  template <class Visit>
  OF_INLINE void for_each(unsigned block, unsigned blocks, unsigned thread, unsigned threads,
                          Visit visit) const {
    const int bits = team_bits();
    const Number teams = threads >> bits;
    for (Number point = block * teams + (thread >> bits); point < points; point += blocks * teams)
      visit(point, int(thread & ((1 << bits) - 1)));
  }

  OF_INLINE Index place(Number point, int axis) const {
    const Number rest = divisors[axis].divide(point);
    return rest - sizes[axis].divide(rest) * sizes[axis].divisor;
  }

  OF_INLINE OneIteration<Index, T> along(Number point) const {
    return {*shared(Index{0}, extent, place(point, kVersion), sizes[kVersion].divisor)};
  }

  template <class Bound>
  OF_INLINE Iterations<Bound, T> row(Bound start, Bound stop, int rank) const {
    return shared(start, stop, rank, 1 << team_bits());
  }

  // The iterations of one among some threads that share a loop.
  template <class Bound>
  OF_INLINE Iterations<Bound, T> shared(Bound start, Bound stop, int rank, int threads) const {
    return {start + rank * (is_spaced ? 1 : T::kPacket), stop, is_spaced ? threads : 1,
            threads * T::kPacket};
  }

  Number points;
  Index extent;
  int launched_team_bits;
  bool is_spaced;
  Divider<Number> divisors[kAxes + !kAxes], sizes[kAxes + !kAxes];
};

}  // namespace cuda
}  // namespace of
