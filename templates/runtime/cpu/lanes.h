// Loads and stores of a vector of elements, each at its own subscripts.
#pragma once

#include <numeric>

#include "runtime/core/views.h"
#include "runtime/cpu/elementary.h"
#include "runtime/cpu/half.h"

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

template <DType kType, class T>
OF_INLINE Vec<Loaded<kType>, T> load_dense(const Stored<kType>* source) {
  if constexpr (kType == bf16) {
    return (Vec<uint16_t, T>::load(source).template convert<int32_t>() << 16).template as<float>();
  } else if constexpr (kType == f16) {
    return widen_f16<T>(source);
  } else if constexpr (kIsFloat8<kType>) {
    return widen_float8<kType, T>(source);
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
  } else if constexpr (kIsFloat8<kType>) {
    narrow_float8<kType>(value, target);
  } else if constexpr (kType == boolean) {
    cast<uint8_t>(value).store(target);
  } else {
    value.store(target);
  }
}

// A tensor of narrow floats as integers, for elements that are only moved. Any other, as it is.
template <DType kType, int kRank>
OF_INLINE auto bits(const View<kType, kRank>& view) {
  if constexpr (compute_dtype(kType) != kType) {
    View<kIsHalf<kType> ? i16 : i8, kRank> same;
    same.data = reinterpret_cast<decltype(same.data)>(view.data);
    OF_REPEAT(axis, kRank, same.strides[axis] = view.strides[axis]);
    same.footprint = view.footprint;
    return same;
  } else {
    return view;
  }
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
constexpr bool kHasLead =
    ((std::is_same_v<Key, Subscripts> || std::is_same_v<Cursor, Subscripts>) || ...);

// A wrong guess may point anywhere, which a prefetch allows and a pointer does not.
template <class T, class Element>
OF_INLINE void prefetch(const Element* data, int64_t offset) {
  constexpr int kLine = 64, kLines = (kLanes<T> * sizeof(Element) + kLine - 1) / kLine;
  const uintptr_t first = uintptr_t(data) + offset * sizeof(Element);
  OF_REPEAT(i, kLines, __builtin_prefetch(reinterpret_cast<void*>(first + i * kLine)));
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

// Puts the lanes where they can be loaded one by one, which is cheaper than taking each out of
// its register. A load from the second half of a 64-byte store would wait for that to finish.
template <class U, class T>
OF_INLINE void spill(Vec<U, T> value, U (&lanes)[kLanes<T>]) {
#if defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof value.parts[0] == 64) {
    auto* halves = reinterpret_cast<__m256i_u*>(lanes);
    OF_REPEAT(i, (Vec<U, T>::kParts),
              halves[2 * i] = _mm512_castsi512_si256(__m512i(value.parts[i])),
              halves[2 * i + 1] = _mm512_extracti64x4_epi64(__m512i(value.parts[i]), 1));
  } else
#endif
    value.store(lanes);
  asm("" : "+m"(lanes));
}

// Calls `move(lane, offset)` for each of them. A call to a shared function would cost the
// vector code around it all its registers, even where it is never made.
template <class Index, class T, bool kIsScattered, class Where, class Move>
OF_INLINE void one_by_one(Lanes<Index, T> lanes, const Place<T, kIsScattered>& place, Where where,
                          Move move) {
  int32_t offsets[kLanes<T>];
  if constexpr (kIsScattered) spill(place.offsets, offsets);
  const auto move_lane = [&](int lane) __attribute__((always_inline)) {
    move(lane, place.offset + (kIsScattered ? offsets[lane] : lane * place.step));
  };
  if constexpr (std::is_same_v<Where, bool>) {
    for (int lane = 0, count = where ? lanes.count() : 0; lane < count; ++lane) move_lane(lane);
  } else {
    for (uint32_t bits = lane_bits(where); bits; bits &= bits - 1)
      move_lane(std::countr_zero(bits));
  }
}

// Fetches the lanes that take part into an array, whose other elements become zero.
template <DType kType, int kRank, class Index, class T, class Where>
OF_INLINE void fetch(Stored<kType>* staged, const View<kType, kRank>& view, Lanes<Index, T> lanes,
                     const Place<T, false>& place, Where where) {
  Vec<Stored<kType>, T>(0).store(staged);
  one_by_one(lanes, place, where, [&](int lane, int64_t at) { staged[lane] = view.data[at]; });
}

// Scattered lanes are moved in groups of this many, with no test for each.
template <class T>
constexpr int kGroup = std::min(kLanes<T> / 2, 8);

// Each lane's offset from the start of the tensor, or zero where a mask rules it out.
template <class T>
OF_INLINE void spill_offsets(const Place<T, true>& place, Vec<bool, T> mask,
                             int32_t (&offsets)[kLanes<T>]) {
  spill(where(mask, place.offsets + int32_t(place.offset), Vec<int32_t, T>(0)), offsets);
}

// Many processors' own gathers are slower than this. A lane that is ruled out gets any value.
template <DType kType, int kRank, class T>
OF_INLINE Vec<Loaded<kType>, T> gather(const View<kType, kRank>& view, const Place<T, true>& place,
                                       Vec<bool, T> mask) {
  alignas(kRegisterBytes) int32_t offsets[kLanes<T>];
  spill_offsets(place, mask, offsets);
  const uint32_t bits = lane_bits(mask);
  using V = Vec<Stored<kType>, T>;
  V result = 0;
  if constexpr (size_of(kType) != sizeof(T) || !kHasNativeRegisters) {
    Stored<kType> staged[kLanes<T>];
    result.store(staged);
    for (int64_t first = 0, end = std::bit_width(bits); first < end; first += kGroup<T>)
      OF_REPEAT(i, kGroup<T>, staged[first + i] = view.data[offsets[first + i]]);
    return load_dense<kType, T>(staged);
  } else {
    // Through memory, a load would wait for many stores.
    const auto group =
        [&]<int... lane>(int first, std::integer_sequence<int, lane...>)
            __attribute__((always_inline)) {
              Register<Stored<kType>, kGroup<T>> own = {view.data[offsets[first + lane]]...};
              // Left to itself, g++ loads every offset first, and runs out of registers.
              asm("" : "+x"(own), "+m"(offsets));
              return own;
            };
    const auto part = [&](int i) __attribute__((always_inline)) {
      constexpr auto kEach = std::make_integer_sequence<int, kGroup<T>>();
      if (!(bits >> i * V::kWidth)) return;
      const auto low = group(i * V::kWidth, kEach);
      if constexpr (V::kWidth == kGroup<T>)
        result.parts[i] = low;
      else
        result.parts[i] =
            __builtin_shufflevector(low, group(i * V::kWidth + kGroup<T>, kEach), 0, 1, 2, 3, 4, 5,
                                    6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    };
    OF_REPEAT(i, 2, part(i));
    return result;
  }
}

constexpr bool kHasMaskedMoves = kRegisterBytes == 64;

// With those, these move the lanes whose bits are set, and touch no other memory.
template <class T, class Element>
OF_INLINE void load_some(Element* staged, const Element* source, uint32_t bits) {
#if defined(CPU_CAPABILITY_AVX512)
  using V = Vec<Element, T>;
  const auto part = [&](int first) __attribute__((always_inline)) {
    const Element* from = source + first;
    const uint32_t own = bits >> first;
    const __m512i loaded = sizeof(Element) == 1   ? _mm512_maskz_loadu_epi8(own, from)
                           : sizeof(Element) == 2 ? _mm512_maskz_loadu_epi16(own, from)
                           : sizeof(Element) == 4 ? _mm512_maskz_loadu_epi32(own, from)
                                                  : _mm512_maskz_loadu_epi64(own, from);
    std::memcpy(staged + first, &loaded, sizeof(typename V::Part));
  };
  OF_REPEAT(i, V::kParts, part(i * V::kWidth));
#endif
}

template <class T, class Element>
OF_INLINE void store_some(Element* target, const Element* staged, uint32_t bits) {
#if defined(CPU_CAPABILITY_AVX512)
  using V = Vec<Element, T>;
  const auto part = [&](int first) __attribute__((always_inline)) {
    const uint32_t own = bits >> first;
    if (first > 0 && own == 0) return;
    __m512i values = {};
    std::memcpy(&values, staged + first, sizeof(typename V::Part));
    if constexpr (sizeof(Element) == 1) _mm512_mask_storeu_epi8(target + first, own, values);
    if constexpr (sizeof(Element) == 2) _mm512_mask_storeu_epi16(target + first, own, values);
    if constexpr (sizeof(Element) == 4) _mm512_mask_storeu_epi32(target + first, own, values);
    if constexpr (sizeof(Element) == 8) _mm512_mask_storeu_epi64(target + first, own, values);
  };
  OF_REPEAT(i, V::kParts, part(i * V::kWidth));
#endif
}

// Fetches every other one of two vectors' elements, as a window with a stride of two reads them.
template <class T, class Element>
OF_INLINE void fetch_evens(Element* staged, const Element* source) {
  using V = Vec<Element, T>;
  const auto evens = [&]<int... lane>(int at, std::integer_sequence<int, lane...>)
                         __attribute__((always_inline)) {
                           typename V::Part low, high;
                           std::memcpy(&low, source + 2 * at, sizeof low);
                           std::memcpy(&high, source + 2 * at + V::kWidth, sizeof high);
                           low = __builtin_shufflevector(low, high, (2 * lane)...);
                           std::memcpy(staged + at, &low, sizeof low);
                         };
  OF_REPEAT(i, V::kParts, evens(i * V::kWidth, std::make_integer_sequence<int, V::kWidth>()));
}

// Copies fewer than kLimit elements, in a piece for each bit of their number.
template <int kLimit, class Element>
OF_INLINE void copy_few(Element* to, const Element* from, int count) {
  if constexpr (kLimit > 1) {
    constexpr int kHalf = kLimit / 2;
    if (count & kHalf) {
      std::memcpy(to, from, kHalf * sizeof *to);
      to += kHalf, from += kHalf;
    }
    copy_few<kHalf>(to, from, count);
  }
}

// Whether a native register has any bit set.
template <class Part>
OF_INLINE bool has_bits(Part part) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_test_epi32_mask(__m512i(part), __m512i(part));
#elif defined(CPU_CAPABILITY_AVX2)
  return !_mm256_testz_si256(__m256i(part), __m256i(part));
#else
  return true;
#endif
}

// Resampling reads neighbours. Where each register's lanes lie within one vector's reach of its
// first, a plain load and a permutation do the work of a gather.
template <DType kType, class T>
OF_INLINE bool load_near(Vec<Loaded<kType>, T>& result, const Stored<kType>* data, uint64_t starts,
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
    // One register at a time, so that scattered lanes are soon found out.
    const auto is_far = [&](int i) __attribute__((always_inline)) {
      picks.parts[i] -= picks.parts[i][0];
      return has_bits(picks.parts[i] & mask.parts[i] & -kLanes<T>);
    };
    if (is_far(0) || is_far(1) || std::max<uint64_t>(low, high) >= starts) return false;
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

// The offsets at which a whole vector lies within the tensor are those below this.
template <class T, DType kType, int kRank>
OF_INLINE uint64_t starts_of(const View<kType, kRank>& view) {
  return std::max<int64_t>(view.footprint.span - kLanes<T> + 1, 0);
}

template <class U, class T>
OF_INLINE Vec<int64_t, T> widened(Vec<U, T> integers) {
  return integers.template convert<int64_t>();
}

// A lane that `where` rules out gets any value, and reads nothing outside the tensor.
template <DType kType, int kRank, class Index, class T, class Where, class... Subscripts>
OF_INLINE Vec<Loaded<kType>, T> load(const View<kType, kRank>& view, Lanes<Index, T> lanes,
                                     Where where, Subscripts... subscripts) {
  constexpr bool kIsScattered = kScatters<Subscripts...>;
  const Place<T, kIsScattered> place(view.strides, subscripts...);
  if constexpr (kHasLead<Subscripts...>) prefetch<T>(view.data, place.offset + place.lead);
  const uint64_t starts = starts_of<T>(view);
  if constexpr (kIsScattered) {
    if constexpr (std::is_same_v<Where, bool>) {
      if (!where) return Loaded<kType>(0);
    }
    Vec<Loaded<kType>, T> result;
    const Vec<bool, T> mask = taking_part(lanes, where);
    if (!load_near<kType>(result, view.data, starts, place, mask)) [[unlikely]]
      result = gather(view, place, mask);
    return Vec<Loaded<kType>, T>(result);
  } else {
    // With one load at the end, the value never passes through the stack on the quick path.
    Stored<kType> staged[kLanes<T>];
    const Stored<kType>* source = view.data + place.offset;
    if (uint64_t(place.offset) >= (place.step == 1 ? starts : 0)) [[unlikely]] {
      using Elements = Vec<Stored<kType>, T>;
      if (kHasMaskedMoves && place.step == 1)
        load_some<T>(staged, source, bits_taking_part(lanes, where));
      else if (place.step == 0 && uint64_t(place.offset) < uint64_t(view.footprint.span))
        Elements(*source).store(staged);
      else if (place.step == -1 && uint64_t(place.offset - (kLanes<T> - 1)) < starts)
        swapped<kLanes<T> - 1>(Elements::load(source - (kLanes<T> - 1))).store(staged);
      else if ((std::is_same_v<Ramp<int32_t>, Subscripts> || ...) && place.step == 2 &&
               place.offset >= 0 && uint64_t(place.offset) + kLanes<T> < starts)
        fetch_evens<T>(staged, source);
      else
        fetch(staged, view, lanes, place, where);
      source = staged;
    }
    return load_dense<kType, T>(source);
  }
}

template <DType kType, int kRank, class Index, class T, class Where, class... Subscripts>
OF_INLINE void store(const View<kType, kRank>& view, Lanes<Index, T> lanes, Where where,
                     Vec<Loaded<kType>, T> value, Subscripts... subscripts) {
  constexpr bool kIsScattered = kScatters<Subscripts...>;
  const Place<T, kIsScattered> place(view.strides, subscripts...);
  const bool is_dense = !kIsScattered && place.step == 1;
  bool is_whole;
  if constexpr (std::is_same_v<Where, bool>)
    is_whole = lanes.left > (is_dense && where ? kLanes<T> - 1 : kHighest<Index>);
  else
    is_whole = is_dense && !any(~where);
  if (is_whole) [[likely]] {
    prefetch<T>(view.data, place.offset + (kHasLead<Subscripts...> ? place.lead : kAhead<kType>));
    return store_dense<kType>(value, view.data + place.offset);
  }
  Stored<kType> staged[kLanes<T>];
  store_dense<kType>(value, staged);
  if constexpr (kHasMaskedMoves) {
    if (is_dense)
      return store_some<T>(view.data + place.offset, staged, bits_taking_part(lanes, where));
  } else if constexpr (std::is_same_v<Where, bool>) {
    if (is_dense && where)
      return copy_few<kLanes<T>>(view.data + place.offset, staged, lanes.count());
  }
  one_by_one(lanes, place, where, [&](int lane, int64_t at) { view.data[at] = staged[lane]; });
}

}  // namespace of
