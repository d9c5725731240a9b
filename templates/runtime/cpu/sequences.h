// What long sequential loops need on the CPU. See opforge's target/sweeps.py.
#pragma once

#include "runtime/core/sequences.h"
#include "runtime/cpu/whole.h"

namespace of {

// The elements that tapes may take. Those that fit a core's cache are not worth saving.
inline int64_t workspace(int64_t elements) { return std::max<int64_t>(elements, 1 << 16); }

// The pieces to cut a scan into. They cost another pass, which only threads make up for.
inline int64_t scan_chunks(int64_t length, bool /*is_dense*/) {
  return length < 1 << 17 ? 1 : std::min<int64_t>(length >> 14, 256);
}

// The vectors of a loop in their order, for a range-based `for`. The highest may be partial.
template <class Index, class T, bool kDescends>
struct Sweep {
  Index at, stop, vectors;

  OF_INLINE Sweep begin() const { return *this; }
  OF_INLINE int end() const { return 0; }
  OF_INLINE bool operator!=(int) const { return vectors > 0; }
  OF_INLINE void operator++() { at += kDescends ? -kLanes<T> : kLanes<T>, --vectors; }
  OF_INLINE Lanes<Index, T> operator*() const { return {at, stop - at}; }

  // The same loop, with a copy of the body for whole vectors that lie densely in memory.
  template <class Body>
  OF_INLINE void each(bool is_dense, Body body) {
    while (vectors > 0) {
      for (; is_dense && vectors > 0 && stop - at >= kLanes<T>; ++*this)
        body(WholeLanes<Index, T>{{at, kLanes<T>}});
      if (vectors > 0) body(**this), ++*this;
    }
  }
};

template <bool kDescends, class T, class Point, class Index>
OF_INLINE Sweep<Index, T, kDescends> sweep(const Point&, Index start, Index stop) {
  const Index vectors = start < stop ? (stop - start - 1) / kLanes<T> + 1 : 0;
  return {kDescends ? start + (vectors - 1) * kLanes<T> : start, stop, vectors};
}

template <class Point, class Index, class U, class T>
OF_INLINE U first_lane(const Point&, Lanes<Index, T>, Vec<U, T> values) {
  return U(values[0]);
}

template <class Point, class Index, class U, class T>
OF_INLINE U last_lane(const Point&, Lanes<Index, T> lanes, Vec<U, T> values) {
  if (lanes.left >= kLanes<T>) [[likely]]
    return U(values.parts[values.kParts - 1][values.kWidth - 1]);
  typename Vec<U, T>::Element stored[kLanes<T>];
  values.store(stored);
  return U(stored[lanes.left - 1]);
}

// The register that starts at a lane of `x`. Past either end it takes from `fill`.
template <int kFirst, class U, class T>
OF_INLINE auto register_at(const Vec<U, T>& x, const Vec<U, T>& fill) {
  constexpr int kWidth = Vec<U, T>::kWidth, kSkipped = kFirst & (kWidth - 1);
  constexpr int kLow = (kFirst - kSkipped) / kWidth;
  const auto part = [&](int at) __attribute__((always_inline)) {
    return 0 <= at && at < Vec<U, T>::kParts ? x.parts[at] : fill.parts[0];
  };
  return [&]<int... lane>(std::integer_sequence<int, lane...>) __attribute__((always_inline)) {
    const typename Vec<U, T>::Part low = part(kLow), high = part(kLow + 1);
    return __builtin_shufflevector(low, high, (kSkipped + lane)...);
  }(std::make_integer_sequence<int, kWidth>());
}

// Lane i takes the value of lane i - kBy.
template <int kBy, class U, class T>
OF_INLINE Vec<U, T> shifted(Vec<U, T> x, Vec<U, T> fill) {
  Vec<U, T> v;
  OF_REPEAT(i, (Vec<U, T>::kParts), v.parts[i] = register_at<i * Vec<U, T>::kWidth - kBy>(x, fill));
  return v;
}

// Each lane's update, after those of all the lanes before it. The distance doubles at each step.
template <int kBy, int kLaneCount, class Updates>
OF_INLINE Updates accumulated(Updates own, Updates idle) {
  if constexpr (kBy * kBy >= kLaneCount * kLaneCount) {
    return own;
  } else {
    const auto shift = [](auto x, auto fill)
                           __attribute__((always_inline)) { return shifted<kBy>(x, fill); };
    return accumulated<2 * kBy, kLaneCount>(own.after(own.with(idle, shift)), idle);
  }
}

// The value with which each lane's iteration starts, given that of the first.
template <bool kDescends, class Point, class Iteration, class Way, class U, class T, class Scale,
          class Resets>
OF_INLINE Vec<U, T> prefix(const Point&, Iteration lanes, Way, std::type_identity_t<U> identity,
                           std::type_identity_t<U> first, Vec<U, T> term, Scale scale,
                           Resets resets) {
  constexpr int kStep = kDescends ? -1 : 1;
  Update<Way, Vec<U, T>, Scale, Resets> own{term, scale, resets}, idle = own.idle(identity);
  if constexpr (kDescends) {
    own = own.with(idle, [&](auto a, auto b)
                             __attribute__((always_inline)) { return where(lanes.mask(), a, b); });
  }
  const Vec<U, T> entering = first;
  return shifted<kStep>(accumulated<kStep, kLanes<T>>(own, idle)(entering), entering);
}

}  // namespace of
