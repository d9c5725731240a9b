// The loops around a stage's body on the CPU.
#pragma once

#include "runtime/core/inverse.h"
#include "runtime/cpu/accumulate.h"
#include "runtime/cpu/confined.h"
#include "runtime/cpu/kept.h"
#include "runtime/cpu/masked.h"
#include "runtime/cpu/sequences.h"
#include "runtime/cpu/walk.h"
#include "runtime/cpu/whole.h"

namespace of {

// The iterations of a loop that runs as lanes, for a range-based `for`.
template <class Index, class T>
struct Iterations {
  Index at, stop;

  OF_INLINE Iterations begin() const { return *this; }
  OF_INLINE Index end() const { return stop; }
  OF_INLINE bool operator!=(Index) const { return at < stop; }
  OF_INLINE void operator++() { at += kLanes<T>; }
  OF_INLINE Lanes<Index, T> operator*() const { return {at, stop - at}; }

  // The same loop, with a copy of the body for whole vectors that lie densely in memory.
  template <bool kMayBeBroad = false, class Body>
  OF_INLINE void each(bool is_dense, Body body) {
    if (is_dense && at < stop) {
      if constexpr (kMayBeBroad) each_whole<Broad<T>>(body);
      each_whole<T>(body);
    }
    for (; at < stop; ++*this) body(**this);
  }

 private:
  template <class Tile, class Body>
  OF_INLINE void each_whole(Body body) {
    for (const Index end = at + ((stop - at) & -kLanes<Tile>); at != end; at += kLanes<Tile>)
      body(WholeLanes<Index, Tile>{{at, kLanes<Tile>}});
  }
};

// What a body knows about the point that it computes.
template <int kAxes, class T, int kVersion>
struct Point {
  using Index = std::conditional_t<kVersion == kScalar, int64_t, int32_t>;

  const char* op;
  Index at[kAxes + !kAxes];
  // Along the axis of the lanes: how much a point takes, and where the axis ends.
  Index stretch, extent;

  OF_INLINE Index operator[](int axis) const { return at[axis]; }

  // A stretch of the stage's own axis, or all of an inner loop.
  OF_INLINE Iterations<Index, T> lanes() const {
    return {at[kVersion], std::min(at[kVersion] + stretch, extent)};
  }
  template <class Bound>
  OF_INLINE Iterations<Bound, T> lanes(Bound start, std::type_identity_t<Bound> stop) const {
    return {start, stop};
  }

  template <int kDistance = kLanes<T> / 2, class Combine, class U>
  OF_INLINE U across(Combine combine, Vec<U, T> lanes) const {
    if constexpr (kDistance == 0)
      return U(lanes.parts[0][0]);
    else
      return across<kDistance / 2>(combine, combine(lanes, swapped<kDistance>(lanes)));
  }

  template <class... Values>
  OF_INLINE void require(bool holds, const char* message, Values... values) const {
    if (!holds) [[unlikely]]
      fail(op, message, {Shown(values)...});
  }

  template <class... Values>
  OF_INLINE void require(Vec<bool, T> holds, const char* message, Values... values) const {
    if (any(~holds)) [[unlikely]]
      fail_first(op, holds, message, values...);
  }

 private:
  template <class... Values>
  [[noreturn, gnu::cold, gnu::noinline]] static void fail_first(const char* op, Vec<bool, T> holds,
                                                                const char* message,
                                                                Values... values) {
    int lane = 0;
    while (holds[lane]) ++lane;
    fail(op, message, {Shown(LaneOf<Values>(Vec<LaneOf<Values>, T>(values)[lane]))...});
  }
};

template <int kAxes, class T>
class Stage : public Nest {
 public:
  Stage(const Call& call, std::array<int64_t, kAxes> extents, int64_t inner_length, int cost)
      : Nest(call, kAxes, extents.data(), kLanes<T>, inner_length, cost) {}

  int choose(std::initializer_list<Offer> offers, int64_t row_stride) const {
    // Tiny members would have only partial vectors. With no inner loop, the bits are the same.
    if (call.batch > 1 && cost <= kLightCost && inner_length == 1 && points() <= 2 * width &&
        std::ranges::all_of(extents, extents + axes, [&](int64_t n) { return n < width; }))
      return kScalar;
    return best(offers, row_stride, cost <= kLightCost || adds_in_order ? kLightWeights : kWeights);
  }

  // Whether a point adds to elements again and again. Strided lanes would move each both ways.
  bool adds_in_order = false;

  template <int kVersion, class Body>
  void run(const Body& body, Jam jam = {}) const {
    run_walks(*this, kVersion, jam, &body, visit<kVersion, Body>);
  }

 private:
  // A gather costs about as much as moving its lanes one by one, but arithmetic still gains.
  static constexpr CostWeights kWeights = {.strided = 0.3,
                                           .irregular = 0.9,
                                           .irregular_and_unaligned = 0.9,
                                           .ragged = 1,
                                           .row = 4,
                                           .gathered_row = 0.1,
                                           .scalar = 0.5,
                                           .short_row = 6};
  // With little arithmetic nothing gains, and a partial vector costs as much as several points.
  static constexpr int kLightCost = 20;
  static constexpr CostWeights kLightWeights = {.strided = 0.1,
                                                .irregular = 0.9,
                                                .irregular_and_unaligned = 0.9,
                                                .ragged = 1,
                                                .row = 4,
                                                .gathered_row = 0.1,
                                                .scalar = 3.5,
                                                .short_row = 6};

  template <int kVersion, class Body>
  [[gnu::flatten]] static void visit(const void* erased, Walk& walk, int64_t steps) {
    // A local copy cannot alias the results, so it stays in registers. It is the running member's.
    const Body body = *static_cast<const Body*>(erased);
    Point<kAxes, T, kVersion> point{walk.op};
    if constexpr (kVersion >= 0) point.stretch = walk.stretch, point.extent = walk.extent;
    // A walk mostly runs along this axis. A loop in which no other moves lets the compiler hoist
    // what the others decide, which is most of a short row's work.
    constexpr int kInner = std::max(kAxes - 1 - (kVersion == kAxes - 1), 0);
    const bool is_along = walk.moving > 0 && walk.digits[0].axis == kInner;
    const int64_t stride = is_along ? walk.digits[0].step : 0;
    while (steps > 0) {
      OF_REPEAT(axis, kAxes, point.at[axis] = walk.at[axis]);
      const Walk::Leg leg = walk.advance(steps);
      steps -= leg.runs * leg.length;
      for (int64_t run = leg.runs; run > 0; --run) {
        for (int64_t step = is_along ? 1 : leg.length; step > 0; --step) {
          for (int64_t left = is_along ? leg.length : 1; left > 0; --left) {
            body(point);
            point.at[kInner] += stride;
          }
          if (!is_along) OF_REPEAT(axis, kAxes, point.at[axis] += walk.steps[axis]);
        }
        OF_REPEAT(axis, kAxes, point.at[axis] += walk.carries[axis]);
      }
    }
  }
};

}  // namespace of
