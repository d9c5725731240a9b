// Loads and stores of a vector of elements, each at its own subscripts.
#pragma once

#include "runtime/core/views.h"
#include "runtime/cpu/half.h"
#include "runtime/cpu/vec_math.h"

namespace of {

// The type whose vectors set the number of lanes in a stage, given its main tensor's dtype.
template <DType kType>
using Tile = std::conditional_t<size_of(kType) == 8, double, float>;

template <DType kHalf>
OF_INLINE float from_half(uint16_t bits) {
  return std::bit_cast<Half<kHalf>>(bits);
}

template <DType kHalf>
OF_INLINE uint16_t to_half(float value) {
  return Half<kHalf>(value).x;
}

template <class U, class T>
OF_INLINE Vec<U, T> lane_numbers() {
  U numbers[kLanes<T>];
  OF_REPEAT(i, kLanes<T>, numbers[i] = i);
  return Vec<U, T>::load(numbers);
}

// One pass of a loop that runs as lanes.
template <class Index, class T>
struct Lanes {
  Index first;
  // The lanes that have an element: all but at the end of the loop.
  int count;

  OF_INLINE Vec<Index, T> indices(Index from) const { return lane_numbers<Index, T>() + from; }
  OF_INLINE Vec<bool, T> mask() const {
    return lane_numbers<Integer<sizeof(T)>, T>() < Integer<sizeof(T)>(count);
  }
};

template <DType kType, class T>
OF_INLINE Vec<Loaded<kType>, T> load_dense(const Stored<kType>* source) {
  if constexpr (kType == bf16) {
    return (Vec<uint16_t, T>::load(source).template convert<int32_t>() << 16).template as<float>();
  } else if constexpr (kType == f16) {
    return widen_f16<T>(source);
  } else if constexpr (kType == boolean) {
    return Vec<uint8_t, T>::load(source) != 0;
  } else {
    return Vec<Loaded<kType>, T>::load(source);
  }
}

template <DType kType, class T>
OF_INLINE void store_dense(Vec<Loaded<kType>, T> value, Stored<kType>* target) {
  if constexpr (kType == bf16) {
    const auto bits = value.template as<int32_t>();
    const auto rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    where(value != value, Vec<int32_t, T>(0x7fc0), rounded)
        .template convert<int16_t>()
        .store(target);
  } else if constexpr (kType == f16) {
    narrow_f16(value, target);
  } else if constexpr (kType == boolean) {
    cast<uint8_t>(value).store(target);
  } else {
    value.store(target);
  }
}

// Lane i is at `offset + i * step`, plus `offsets[i]` where the subscripts are scattered.
template <class T, bool kIsScattered>
struct Place {
  int64_t offset = 0, step = 0;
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

// Moves the lanes of a mask one by one, between memory and an array.
template <bool kIsLoad, class Element, class T>
[[gnu::noinline]] void move_lanes(Element* __restrict staged, Element* data, int64_t step,
                                  const Vec<int32_t, T>* offsets, const Vec<bool, T>& mask) {
  const auto each = [&](auto is_wanted, auto offset) __attribute__((always_inline)) {
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if constexpr (kIsLoad)
        staged[lane] = is_wanted(lane) ? data[offset(lane)] : Element{};
      else if (is_wanted(lane))
        data[offset(lane)] = staged[lane];
    }
  };
  const auto* flags = reinterpret_cast<const Integer<sizeof(T)> [[gnu::may_alias]]*>(&mask);
  const auto* places = reinterpret_cast<const int32_t [[gnu::may_alias]]*>(offsets);
  const auto flagged = [=](int lane) { return flags[lane] != 0; };
  const auto stepped = [=](int lane) { return lane * step; };
  if (offsets)
    each(flagged, [=](int lane) { return places[lane]; });
  else if (any(~mask))
    each(flagged, stepped);
  else if (step == 0)
    each([](int) { return true; }, [](int) { return 0; });
  else
    each([](int) { return true; }, stepped);
}

// Resampling reads neighbours. Where each register's lanes lie within one vector's reach of its
// first, a plain load and a permutation do the work of a gather.
template <DType kType, class T>
OF_INLINE bool load_near(Vec<Loaded<kType>, T>& result, const Stored<kType>* data, int64_t span,
                         const Place<T, true>& place, Vec<bool, T> mask) {
  using U = Loaded<kType>;
  using Bits = Integer<sizeof(T)>;
  if constexpr (!kHasNativeRegisters || kType == boolean || sizeof(U) > sizeof(T) ||
                (kIsFloat<U> && sizeof(U) < sizeof(T))) {
    return false;
  } else {
    using Wide = std::conditional_t<kIsFloat<U>, U, Bits>;
    auto picks = place.offsets.template convert<Bits>();
    const int64_t low = place.offset + picks.parts[0][0], high = place.offset + picks.parts[1][0];
    OF_REPEAT(i, 2, picks.parts[i] -= picks.parts[i][0]);
    const bool is_inside = std::min(low, high) >= 0 && std::max(low, high) + kLanes<T> <= span;
    if (!is_inside || any(mask & ((picks & -kLanes<T>) != 0))) return false;
    Vec<Wide, T> picked;
    const auto pick = [&](int i) __attribute__((always_inline)) {
      const auto window = load_dense<kType, T>(data + (i ? high : low)).template convert<Wide>();
      picked.parts[i] = permute(window.parts[0], window.parts[1], picks.parts[i]);
    };
    OF_REPEAT(i, 2, pick(i));
    result = picked.template convert<U>();
    return true;
  }
}

// A lane that `where` rules out gets any value, and reads nothing outside the tensor.
template <DType kType, int kRank, class Index, class T, class Where, class... Subscripts>
OF_INLINE Vec<Loaded<kType>, T> load(const View<kType, kRank>& view, Lanes<Index, T> lanes,
                                     Where where, Subscripts... subscripts) {
  constexpr bool kIsScattered = kScatters<Subscripts...>;
  const Place<T, kIsScattered> place(view.strides, subscripts...);
  const int64_t span = view.footprint.span;
  if constexpr (kIsScattered) {
    Vec<Loaded<kType>, T> near;
    if (load_near<kType>(near, view.data, span, place, lanes.mask() & where)) return near;
  } else if (place.step == 1 && place.offset >= 0 && place.offset <= span - kLanes<T>) [[likely]] {
    return load_dense<kType, T>(view.data + place.offset);
  }
  Stored<kType> staged[kLanes<T>];
  const Vec<int32_t, T> offsets = place.offsets;
  move_lanes<true>(staged, view.data + place.offset, place.step, kIsScattered ? &offsets : nullptr,
                   lanes.mask() & where);
  return load_dense<kType, T>(staged);
}

template <DType kType, int kRank, class Index, class T, class Where, class... Subscripts>
OF_INLINE void store(const View<kType, kRank>& view, Lanes<Index, T> lanes, Where where,
                     Vec<Loaded<kType>, T> value, Subscripts... subscripts) {
  constexpr bool kIsScattered = kScatters<Subscripts...>;
  const Place<T, kIsScattered> place(view.strides, subscripts...);
  bool is_whole = !kIsScattered && place.step == 1 && lanes.count == kLanes<T>;
  if constexpr (std::is_same_v<Where, bool>)
    is_whole = is_whole && where;
  else
    is_whole = is_whole && !any(~where);
  if (is_whole) [[likely]]
    return store_dense<kType>(value, view.data + place.offset);
  Stored<kType> staged[kLanes<T>];
  store_dense<kType>(value, staged);
  const Vec<int32_t, T> offsets = place.offsets;
  move_lanes<false>(staged, view.data + place.offset, place.step, kIsScattered ? &offsets : nullptr,
                    lanes.mask() & where);
}

}  // namespace of
