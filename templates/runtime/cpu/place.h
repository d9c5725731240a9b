// The lanes of a vector loop, the kinds of subscript, and where in memory those put each lane.
#pragma once

#include <numeric>

#include "runtime/core/views.h"
#include "runtime/cpu/elementary.h"

namespace of {

// The type whose vectors set the number of lanes in a stage, given its main tensor's dtype.
template <DType kType>
using Tile = std::conditional_t<size_of(kType) == 8, double, float>;

// In memory, since g++ would piece a local array together on the stack at each use.
template <class U, int kCount>
constexpr auto kCounting = [] {
  std::array<U, kCount> numbers;
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}();

template <class U, class T>
OF_INLINE Vec<U, T> lane_numbers() {
  return Vec<U, T>::load(kCounting<U, kLanes<T>>.data());
}

// One iteration of a loop that runs as lanes.
template <class Index, class T>
struct Lanes {
  using Tile = T;

  Index first;
  // What is left of the loop, from the first lane on.
  Index left;

  OF_INLINE int count() const { return std::min<Index>(left, kLanes<T>); }
  OF_INLINE Vec<Index, T> indices(Index from) const { return lane_numbers<Index, T>() + from; }
  OF_INLINE Vec<bool, T> mask() const {
    return lane_numbers<Integer<sizeof(T)>, T>() <
           Integer<sizeof(T)>(sizeof(Index) <= sizeof(T) ? left : count());
  }
};

// The only subscript of an access that differs between lanes, if it rises by one.
template <class Index>
struct Dense : Ramp<Index> {};

template <class Index>
OF_INLINE Dense<Index> dense(Index first) {
  return {{first, 1}};
}

// A subscript from an index tensor, and a guess at one that is to come.
struct Key {
  int64_t now, later;
};

OF_INLINE Key key(int64_t now, int64_t later) { return {now, later}; }

// How many indices ahead the guess looks.
constexpr int kLead = 16;

// A subscript that steps through an index tensor, and so through the terms that go with it.
struct Cursor {
  int64_t now;
};

OF_INLINE Cursor cursor(int64_t now) { return {now}; }

// The guess: what follows an element in memory. It is never checked, so it must stay a hint.
template <DType kType, int kRank, class... Subscripts>
OF_INLINE int64_t later(const View<kType, kRank>& view, Subscripts... subscripts) {
  const Stored<kType>* last = view.data + view.footprint.span - 1;
  return *std::min<const Stored<kType>*>(view.at(subscripts...) + kLead, last);
}

// How far ahead to ask for memory. Between short rows, the processor's own guess falls behind.
template <DType kType>
constexpr int kAhead = 1024 / size_of(kType);

// Lane i is at `offset + i * step`, plus `offsets[i]` where the subscripts are scattered.
template <class T, bool kIsScattered, bool kHasUnitStride = false>
struct Place {
  int64_t offset = 0, step = 0;
  // From here to the same place in a row that is to come.
  int64_t lead = 0;
  Vec<int32_t, T> offsets = 0;

  template <class... Subscripts>
  OF_INLINE Place(const int64_t* strides, Subscripts... subscripts) {
    (add(subscripts, *strides++), ...);
  }

 private:
  template <std::integral Index>
  OF_INLINE void add(Index subscript, int64_t stride) {
    offset += subscript * stride;
  }

  OF_INLINE void add(Key subscript, int64_t stride) {
    offset += subscript.now * stride;
    lead += (subscript.later - subscript.now) * stride;
  }

  // From too far ahead, a line would leave the cache before its turn.
  OF_INLINE void add(Cursor subscript, int64_t stride) {
    offset += subscript.now * stride;
    lead += std::min<int64_t>(kLead * stride, 4096);
  }

  template <class Index>
  OF_INLINE void add(Dense<Index> subscript, int64_t stride) {
    add(Ramp<Index>(subscript), kHasUnitStride ? 1 : stride);
  }

  template <class Index>
  OF_INLINE void add(Ramp<Index> subscript, int64_t stride) {
    if constexpr (kIsScattered) {
      add(lane_numbers<int32_t, T>() * int32_t(subscript.step) + int32_t(subscript.first), stride);
    } else {
      offset += subscript.first * stride;
      step += subscript.step * stride;
    }
  }

  template <class Index>
  OF_INLINE void add(Vec<Index, T> subscript, int64_t stride) {
    const auto narrow = subscript.template convert<int32_t>();
    offsets = offsets + (stride == 1 ? narrow : narrow * int32_t(stride));
  }
};

template <class... Subscripts>
constexpr bool kScatters = (!std::is_same_v<LaneOf<Subscripts>, Subscripts> || ...);

template <class... Subscripts>
constexpr bool kIsDense =
    ((std::is_same_v<Dense<int32_t>, Subscripts> || std::is_same_v<Dense<int64_t>, Subscripts>) ||
     ...);

template <class... Subscripts>
constexpr bool kHasLead =
    ((std::is_same_v<Key, Subscripts> || std::is_same_v<Cursor, Subscripts>) || ...);

// A wrong guess may point anywhere, which a prefetch allows and a pointer does not.
template <class Element>
OF_INLINE void prefetch_line(const Element* data, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(data) + offset * sizeof(Element)));
}

template <class T, class Element>
OF_INLINE void prefetch(const Element* data, int64_t offset) {
  constexpr int kLine = 64 / sizeof(Element);
  OF_REPEAT(i, (kLanes<T> + kLine - 1) / kLine, prefetch_line(data, offset + i * kLine));
}

// The lanes of an access that take part. A mask has no lane past the end of the loop.
template <class Index, class T>
OF_INLINE Vec<bool, T> taking_part(Lanes<Index, T> lanes, bool where) {
  return lanes.mask() & where;
}

template <class Index, class T>
OF_INLINE Vec<bool, T> taking_part(Lanes<Index, T>, Vec<bool, T> where) {
  return where;
}

template <class Index, class T>
OF_INLINE uint32_t bits_taking_part(Lanes<Index, T> lanes, bool where) {
  return where ? (uint64_t{1} << lanes.count()) - 1 : 0;
}

template <class Index, class T>
OF_INLINE uint32_t bits_taking_part(Lanes<Index, T>, Vec<bool, T> where) {
  return lane_bits(where);
}

}  // namespace of
