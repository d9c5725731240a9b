// A CUDA thread's lanes, and their loads and stores.
#pragma once

#include "runtime/cuda/elements.cuh"
#include "runtime/cuda/nest.h"

// A vector, from an expression for its element number `lane`.
#define OF_LANES(Type, ...) \
  of::each_lane<Type, Tile>([&]([[maybe_unused]] int lane) -> Type { return __VA_ARGS__; })

namespace of {

template <int kCount>
struct Width {
  static constexpr int kLanes = kCount;
};

// The lanes of a stage, given its main tensor's dtype: what one access can move.
template <DType kType>
using Tile = Width<(size_of(kType) == 1 ? 8 : cuda::kVectorBytes / size_of(kType))>;

template <DType kHalf>
OF_INLINE float from_half(uint16_t bits) {
  return kHalf == f16 ? __half2float(__half_raw{bits}) : __bfloat162float(__nv_bfloat16_raw{bits});
}

template <DType kHalf>
OF_INLINE uint16_t to_half(float value) {
  return kHalf == f16 ? __half_raw(__float2half(value)).x
                      : __nv_bfloat16_raw(__float2bfloat16(value)).x;
}

template <class U, class T>
struct Vec {
  U lanes[T::kLanes];

  __device__ __forceinline__ U operator[](int lane) const { return lanes[lane]; }
};

template <class U, class T, class Function>
__device__ __forceinline__ Vec<U, T> each_lane(Function function) {
  Vec<U, T> v;
#pragma unroll
  for (int lane = 0; lane < T::kLanes; ++lane) v.lanes[lane] = function(lane);
  return v;
}

template <class V>
constexpr bool kHasLanes = std::is_class_v<V>;

template <class V>
__device__ __forceinline__ auto lane_of(const V& value, int lane) {
  if constexpr (kHasLanes<V>)
    return value[lane];
  else
    return value;
}

// The elements of a load, in whole registers. Taking them apart any sooner would make each load
// wait for the one before.
template <DType kType, class U, int kWidth>
struct Fetched {
  static constexpr int kBytes = kWidth * sizeof(Stored<kType>);
  using Word =
      std::conditional_t<(kBytes >= 16), uint4,
                         std::conditional_t<(kBytes == 8), uint2,
                                            std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;
  struct Words {
    Word words[kBytes / sizeof(Word)];
  };
  struct Elements {
    Stored<kType> lanes[kWidth];
  };

  Words raw;

  __device__ __forceinline__ U operator[](int lane) const {
    return U(unpacked<kType>(cuda::same_bits<Elements>(raw).lanes[lane]));
  }

  __device__ __forceinline__ operator Vec<U, Width<kWidth>>() const {
    return each_lane<U, Width<kWidth>>([&](int lane) { return (*this)[lane]; });
  }
};

template <class U, class T>
__device__ __forceinline__ bool any(const Vec<U, T>& mask) {
  bool found = false;
#pragma unroll
  for (int lane = 0; lane < T::kLanes; ++lane) found |= mask[lane];
  return found;
}

template <int kWidth>
__device__ __forceinline__ bool any(const Fetched<boolean, bool, kWidth>& mask) {
  return any<bool, Width<kWidth>>(mask);
}

namespace cuda {

// Where each lane of an access lies, and which lanes take part.
template <DType kType, int kWidth>
struct Access {
  using Packet = Fetched<kType, Loaded<kType>, kWidth>;

  template <int kRank, class Index, class Where, class... Subscripts>
  __device__ __forceinline__ Access(const View<kType, kRank>& view, Lanes<Index, kWidth> lanes,
                                    const Where& where, const Subscripts&... subscripts)
      : first(view.data), is_whole(lanes.count == kWidth) {
    [[maybe_unused]] int axis = 0;
    (add(subscripts, view.strides[axis++]), ...);
    step *= lanes.spacing;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      takes_part[lane] = lanes.has(lane) && lane_of(where, lane);
      is_whole = is_whole && lane_of(where, lane);
    }
  }

  __device__ __forceinline__ Stored<kType>* at(int lane) const {
    return first + lane * step + offsets[lane];
  }

  // The lanes as one aligned piece of memory, if they are that.
  __device__ __forceinline__ bool is_packed() const {
    const bool is_aligned = reinterpret_cast<uintptr_t>(first) % sizeof(typename Packet::Word) == 0;
    return !is_scattered && is_whole && step == 1 && is_aligned;
  }

  Stored<kType>* first;
  int64_t step = 0;
  int64_t offsets[kWidth] = {};
  bool takes_part[kWidth];
  bool is_whole;
  bool is_scattered = false;

 private:
  template <class Index>
  __device__ __forceinline__ void add(const Ramp<Index>& subscript, int64_t stride) {
    first += scaled(subscript.first, stride);
    step += scaled(subscript.step, stride);
  }

  template <class Subscript>
  __device__ __forceinline__ void add(const Subscript& subscript, int64_t stride) {
    if constexpr (kHasLanes<Subscript>) {
      is_scattered = true;
#pragma unroll
      for (int lane = 0; lane < kWidth; ++lane)
        offsets[lane] += scaled(int32_t(subscript[lane]), stride);
    } else {
      first += scaled(subscript, stride);
    }
  }
};

}  // namespace cuda

// A lane that `where` rules out gets zero. `Narrow` is a type that a table's entries fit.
template <class Narrow = void, DType kType, int kRank, class Index, int kWidth, class... Rest>
__device__ __forceinline__ auto load(const View<kType, kRank>& view, Lanes<Index, kWidth> lanes,
                                     const Rest&... rest) {
  using Result =
      Fetched<kType, std::conditional_t<std::is_void_v<Narrow>, Loaded<kType>, Narrow>, kWidth>;
  using Words = typename Result::Words;
  const cuda::Access<kType, kWidth> access(view, lanes, rest...);
  if (access.is_packed()) return Result{*reinterpret_cast<const Words*>(access.first)};
  typename Result::Elements elements;
  if (access.is_whole) {
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) elements.lanes[lane] = *access.at(lane);
  } else {
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane)
      elements.lanes[lane] = access.takes_part[lane] ? *access.at(lane) : 0;
  }
  return Result{cuda::same_bits<Words>(elements)};
}

template <DType kType, int kRank, class Index, int kWidth, class Where, class Value,
          class... Subscripts>
__device__ __forceinline__ void store(const View<kType, kRank>& view, Lanes<Index, kWidth> lanes,
                                      const Where& where, const Value& value,
                                      const Subscripts&... subscripts) {
  using Packet = typename cuda::Access<kType, kWidth>::Packet;
  using Words = typename Packet::Words;
  const cuda::Access<kType, kWidth> access(view, lanes, where, subscripts...);
  typename Packet::Elements elements;
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane) elements.lanes[lane] = packed<kType>(value[lane]);
  if (access.is_packed()) {
    *reinterpret_cast<Words*>(access.first) = cuda::same_bits<Words>(elements);
  } else {
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      if (access.takes_part[lane]) *access.at(lane) = elements.lanes[lane];
    }
  }
}

}  // namespace of
