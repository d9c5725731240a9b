// The loads of a register tile.
#pragma once

#include "runtime/cuda/lanes.cuh"

namespace of {

// The index of the stage's own axis, as a subscript. The launcher has found its packets whole and
// aligned.
struct Unit : Ramp<int32_t> {};

__device__ __forceinline__ Unit unit(int32_t first) { return {{first, 1}}; }

namespace cuda {

__device__ __forceinline__ int32_t row_start(Unit) { return 0; }
__device__ __forceinline__ int32_t row_start(int64_t subscript) { return int32_t(subscript); }

}  // namespace cuda

template <DType kType, int kRank, class T, class... Subscripts,
          class = std::enable_if_t<(std::is_same_v<Subscripts, Unit> || ...)>>
__device__ __forceinline__ auto load(const View<kType, kRank>& view, Lanes<int32_t, T> lanes,
                                     bool where, const Subscripts&... subscripts) {
  using Packet = cuda::Packet<kType, T>;
  const Stored<kType>* row = view.at(cuda::row_start(subscripts)...);
  Fetched<kType, T> result = {};
#pragma unroll
  for (int packet = 0; packet < Packet::kCount; ++packet) {
    const int begin = packet * Packet::kLanes;
    const Stored<kType>* address = row + (lanes.first + lanes.offset(begin));
    if (where && lanes.has(begin))
      result.words[packet] = *reinterpret_cast<const typename Packet::Word*>(address);
  }
  return result;
}

// One element, of a tensor whose offsets the launcher has found to fit 32 bits. A wider address
// takes three instructions for each axis, which nvcc repeats in every iteration.
template <DType kType, int kRank, class... Subscripts>
__device__ __forceinline__ Loaded<kType> get_near(const View<kType, kRank>& view, bool where,
                                                  Subscripts... subscripts) {
  [[maybe_unused]] int axis = 0;
  uint32_t offset = 0;
  ((offset += uint32_t(subscripts) * uint32_t(view.strides[axis++])), ...);
  return unpacked<kType>(where ? view.data[offset] : Stored<kType>{});
}

}  // namespace of
