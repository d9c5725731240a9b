// The loads and stores of a register tile, whose launcher has found their strides to be one.
#pragma once

#include "runtime/cpu/whole.h"

namespace of {

template <class Index>
struct Unit : Dense<Index> {};

template <class Index>
OF_INLINE Unit<Index> unit(Index first) {
  return {dense(first)};
}

template <class... Subscripts>
constexpr bool kIsUnit = (std::is_same_v<Unit<int32_t>, Subscripts> || ...);

template <class T, DType kType, int kRank, class... Subscripts>
OF_INLINE Stored<kType>* first_lane(const View<kType, kRank>& view, Subscripts... subscripts) {
  return view.data + Place<T, false, true>(view.strides, subscripts...).offset;
}

template <DType kType, int kRank, class Index, class T, class... Subscripts>
  requires kIsUnit<Subscripts...>
OF_INLINE Vec<Loaded<kType>, T> load(const View<kType, kRank>& view, WholeLanes<Index, T>,
                                     bool where, Subscripts... subscripts) {
  if (!where) return Loaded<kType>(0);
  return load_dense<kType, T>(first_lane<T>(view, subscripts...));
}

template <DType kType, int kRank, class Index, class T, class... Subscripts>
  requires kIsUnit<Subscripts...>
OF_INLINE void store(const View<kType, kRank>& view, WholeLanes<Index, T>, bool where,
                     Vec<Loaded<kType>, T> value, Subscripts... subscripts) {
  if (where) store_dense<kType>(value, first_lane<T>(view, subscripts...));
}

// These processors have moves that touch no memory for the lanes that a mask rules out. Elsewhere,
// and for elements that are not as wide as a mask's, those of lanes.h serve.
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)

// A wider lane counts as two of these, each with half of its mask.
using Words = Register<int32_t, kRegisterBytes / 4>;

OF_INLINE Words load_words(const void* source, Words mask) {
#if defined(CPU_CAPABILITY_AVX512)
  return Words(_mm512_maskz_loadu_epi32(_mm512_movepi32_mask(__m512i(mask)), source));
#else
  return Words(_mm256_maskload_epi32(static_cast<const int*>(source), __m256i(mask)));
#endif
}

OF_INLINE void store_words(void* target, Words mask, Words words) {
#if defined(CPU_CAPABILITY_AVX512)
  _mm512_mask_storeu_epi32(target, _mm512_movepi32_mask(__m512i(mask)), __m512i(words));
#else
  _mm256_maskstore_epi32(static_cast<int*>(target), __m256i(mask), __m256i(words));
#endif
}

template <DType kType, int kRank, class Index, class T, class Where, class... Subscripts>
  requires(kIsUnit<Subscripts...> && size_of(kType) == sizeof(T))
OF_INLINE Vec<Loaded<kType>, T> load(const View<kType, kRank>& view, Lanes<Index, T> lanes,
                                     Where where, Subscripts... subscripts) {
  using V = Vec<Loaded<kType>, T>;
  if constexpr (std::is_same_v<Where, bool>) {
    if (!where) return Loaded<kType>(0);
    return load(view, lanes, lanes.mask(), subscripts...);
  } else {
    const auto* source = first_lane<T>(view, subscripts...);
    V loaded;
    OF_REPEAT(i, V::kParts,
              loaded.parts[i] =
                  typename V::Part(load_words(source + i * V::kWidth, Words(where.parts[i]))));
    return loaded;
  }
}

template <DType kType, int kRank, class Index, class T, class Where, class... Subscripts>
  requires(kIsUnit<Subscripts...> && size_of(kType) == sizeof(T))
OF_INLINE void store(const View<kType, kRank>& view, Lanes<Index, T> lanes, Where where,
                     Vec<Loaded<kType>, T> value, Subscripts... subscripts) {
  using V = Vec<Loaded<kType>, T>;
  const Vec<bool, T> mask = taking_part(lanes, where);
  auto* target = first_lane<T>(view, subscripts...);
  OF_REPEAT(i, V::kParts,
            store_words(target + i * V::kWidth, Words(mask.parts[i]), Words(value.parts[i])));
}

#endif

}  // namespace of
