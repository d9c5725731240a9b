// Loads and stores of a vector of elements, each at its own subscripts.
#pragma once

#include "runtime/cpu/gather.h"

namespace of {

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

// The offsets at which a whole vector lies within the tensor are those below this.
template <class T, DType kType, int kRank>
OF_INLINE uint64_t starts_of(const View<kType, kRank>& view) {
  return std::max<int64_t>(view.footprint.span - kLanes<T> + 1, 0);
}

template <class U, class T>
OF_INLINE Vec<int64_t, T> widened(Vec<U, T> integers) {
  return integers.template convert<int64_t>();
}

// Rows that are shorter than a vector take so many instructions that few loads are in flight.
template <class... Subscripts, DType kType, int kRank>
OF_INLINE void prefetch_short_rows(const View<kType, kRank>& view, int64_t offset) {
  if constexpr (kIsDense<Subscripts...> && !kHasLead<Subscripts...>)
    prefetch_line(view.data, offset + kAhead<kType>);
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
    prefetch_short_rows<Subscripts...>(view, place.offset);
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
  prefetch_short_rows<Subscripts...>(view, place.offset);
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
