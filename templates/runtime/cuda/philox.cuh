// Random numbers for a CUDA thread's lanes, of which each four neighbours share a block of Philox.
//
// Sharing is left to the compiler, which merges the calls of `philox` once it can see that they
// have one key, one stream, and positions that differ only in their last two bits.
#pragma once

#include "runtime/core/iteration.h"
#include "runtime/cuda/elements.cuh"

namespace of {

// Among a pointwise kernel's operands, these stand for the key and for each element's position.
// Their sizes are those by which their addresses step. See Note [Positions].
struct RandomKey {
  int64_t bits;
};
struct Position {
  char step;
};

namespace cuda {

template <class Storage>
constexpr bool kIsForDraws =
    std::is_same_v<Storage, RandomKey> || std::is_same_v<Storage, Position>;

// One of those, in the lanes of a point. Lanes past the end of a row repeat its last element.
template <class Storage>
struct DrawInput {
  // The first lane's value, and for a key its address.
  int64_t first;
  const int64_t* address;
  int64_t step;
  int count;
};

// A key with no data is `constant`.
template <class Storage>
__device__ __forceinline__ DrawInput<Storage> load_for_draws(const char* data, uint64_t constant,
                                                             int64_t offset, int64_t step,
                                                             int count) {
  if constexpr (std::is_same_v<Storage, RandomKey>) {
    if (!data) return {int64_t(constant), nullptr, 0, count};
    const int64_t* address = reinterpret_cast<const int64_t*>(data) + offset;
    return {*address, address, step, count};
  } else {
    return {int64_t(reinterpret_cast<uintptr_t>(data) - kOrigin) + offset, nullptr, step, count};
  }
}

// If `kShares`, the point is whole, and has one key and aligned, consecutive positions.
template <int kWidth, bool kShares, class Storage>
__device__ __forceinline__ int64_t element(const DrawInput<Storage>& input, int lane) {
  const int64_t offset = (lane < input.count ? lane : input.count - 1) * input.step;
  if constexpr (std::is_same_v<Storage, RandomKey>)
    return kShares || input.step == 0 ? input.first : input.address[offset];
  else
    return kShares ? (input.first & -kWidth) | lane : input.first + offset;
}

// Out of line, since lanes seldom need it, and it would be most of a kernel's code.
#if defined(__CUDACC__) || defined(__HIPCC__)
__device__ __noinline__
#endif
    inline int32_t lone_philox(int64_t key, int64_t stream, int64_t position) {
  return philox(key, stream, position);
}

}  // namespace cuda

// For a stage. Each operand has a value for each lane of `Words`.
template <class Words, class Keys, class Streams, class Positions>
__device__ __forceinline__ Words philox_lanes(const Keys& key, const Streams& stream,
                                              const Positions& position) {
  constexpr int kGroup = Words::kLanes < 4 ? Words::kLanes : 4;
  Words words;
#pragma unroll
  for (int first = 0; first < Words::kLanes; first += kGroup) {
    const int64_t aligned = position[first] & -kGroup;
    bool shares = true;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      shares &= (key[first + i] == key[first]) & (stream[first + i] == stream[first]) &
                (position[first + i] == (aligned | i));
    }
    if (shares) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i)
        words.lanes[first + i] = philox(key[first], stream[first], aligned | i);
    } else {
#pragma unroll
      for (int i = first; i < first + kGroup; ++i)
        words.lanes[i] = cuda::lone_philox(key[i], stream[i], position[i]);
    }
  }
  return words;
}

}  // namespace of
