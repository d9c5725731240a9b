// Loads of lanes whose subscripts are scattered.
#pragma once

#include "runtime/cpu/dense.h"
#include "runtime/cpu/place.h"

namespace of {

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

}  // namespace of
