// Accumulates into an element that other threads may be updating.
#pragma once

#include "runtime/cuda/lanes.cuh"

namespace of {

// The larger of floats that have no sign bit, whose bits are in the same order.
struct Peak {};

namespace cuda {

template <class U>
using Word = std::conditional_t<sizeof(U) == 8, unsigned long long, unsigned>;

// Any update, by swapping the aligned word that holds the element. torch's allocator rounds
// sizes up, so the whole word is there.
template <class U, class Combine>
__device__ void swap_in(U* address, U value, Combine combine) {
  const int offset = reinterpret_cast<uintptr_t>(address) % sizeof(Word<U>);
  auto* word = reinterpret_cast<Word<U>*>(reinterpret_cast<char*>(address) - offset);
  constexpr Word<U> kMask = ~Word<U>{0} >> 8 * (sizeof(Word<U>) - sizeof(U));
  for (Word<U> seen = *static_cast<volatile Word<U>*>(word), expected;;) {
    Word<U> bits = seen >> 8 * offset;
    U element;
    ::memcpy(&element, &bits, sizeof element);
    element = combine(element, value);
    ::memcpy(&bits, &element, sizeof element);
    const Word<U> wanted = (seen & ~(kMask << 8 * offset)) | (bits & kMask) << 8 * offset;
    if (wanted == seen) return;
    expected = seen;
    if ((seen = atomicCAS(word, expected, wanted)) == expected) return;
  }
}

template <bool kIsMax, class Integer>
__device__ __forceinline__ void keep_integer(Integer* address, Integer value) {
  if constexpr (std::is_same_v<Integer, long long> && !kHasSignedWideAtomics)
    swap_in(address, value, std::conditional_t<kIsMax, Largest, Smallest>());
  else
    kIsMax ? atomicMax(address, value) : atomicMin(address, value);
}

// Floats of one sign are ordered as their bits are. This puts -0.0 below +0.0, and a NaN
// beyond every number, so that the winner does not depend on who comes first.
template <bool kIsMax, class U>
__device__ __forceinline__ void keep_extreme(U* address, U value) {
  using Signed = std::make_signed_t<Word<U>>;
  const U seen = *static_cast<volatile U*>(address);
  if (seen != seen || (kIsMax ? seen > value : seen < value)) return;
  const Signed bits = value == value ? same_bits<Signed>(value) : kIsMax ? kHighest<Signed> : -1;
  if (bits >= 0)
    keep_integer<kIsMax>(reinterpret_cast<Signed*>(address), bits);
  else
    keep_integer<!kIsMax>(reinterpret_cast<Word<U>*>(address), Word<U>(bits));
}

template <class U, class Combine>
__device__ __forceinline__ void update(U* address, U value, Combine combine) {
  constexpr bool kIsSum = std::is_same_v<Combine, Sum>, kIsMax = std::is_same_v<Combine, Largest>;
  if constexpr (std::is_same_v<Combine, Peak>) {
    atomicMax(reinterpret_cast<Word<U>*>(address), same_bits<Word<U>>(value));
  } else if constexpr (sizeof(U) < 4 || std::is_same_v<Combine, Product>) {
    swap_in(address, value, combine);
  } else if constexpr (kIsFloat<U> && kIsSum) {
    atomicAdd(address, value);
  } else if constexpr (kIsFloat<U>) {
    keep_extreme<kIsMax>(address, value);
  } else if constexpr (kIsSum) {
    if (value != 0) atomicAdd(reinterpret_cast<Word<U>*>(address), Word<U>(value));
  } else {
    using Same = std::conditional_t<std::is_signed_v<U>, std::make_signed_t<Word<U>>, Word<U>>;
    keep_integer<kIsMax>(reinterpret_cast<Same*>(address), Same(value));
  }
}

}  // namespace cuda

// A tensor whose stores accumulate. Halves never get here: they accumulate in a copy.
template <DType kType, int kRank, class Combine>
struct Atomic {
  static_assert(!kIsHalf<kType> && !kIsFloat8<kType>);

  template <class... Indices>
  __device__ __forceinline__ void set(Stored<kType> value, Indices... subscripts) const {
    cuda::update(view.at(subscripts...), value, Combine());
  }

  const View<kType, kRank>& view;
};

template <DType kType, int kRank, class Combine>
__device__ __forceinline__ auto atomic(const View<kType, kRank>& view, Combine) {
  return Atomic<kType, kRank, Combine>{view};
}

template <DType kType, int kRank, class Combine, class Index, class T, bool kIsWhole, class Where,
          class Value, class... Subscripts>
__device__ __forceinline__ void store(Atomic<kType, kRank, Combine> target,
                                      Lanes<Index, T, kIsWhole> lanes, const Where& where,
                                      const Value& value, const Subscripts&... subscripts) {
  const auto single = [&](int lane, auto* address) {
    cuda::update(address, Stored<kType>(value[lane]), Combine());
  };
  const auto whole = [&](int packet, auto* address) {
    constexpr int kLanes = cuda::Packet<kType, T>::kLanes;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) single(packet * kLanes + i, address + i);
  };
  cuda::access(target.view, lanes, where, whole, single, [] {}, subscripts...);
}

// The largest power of two up to a number that is not negative, and at least the smallest
// normal one. inf and NaN remain.
template <class U>
__device__ __forceinline__ U binade(U x) {
  constexpr int kFraction = std::numeric_limits<U>::digits - 1;
  const auto exponent = cuda::same_bits<cuda::Word<U>>(x) >> kFraction;
  return x != x ? x : cuda::same_bits<U>((exponent ? exponent : 1) << kFraction);
}

}  // namespace of
