// A CUDA thread's lanes, and their loads and stores.
#pragma once

#include "runtime/cuda/elements.cuh"
#include "runtime/cuda/nest.h"
#include "runtime/cuda/philox.cuh"

// A vector, from an expression for its element number `lane`.
#define OF_LANES(Type, ...) \
  of::each_lane<Type, Tile>([&]([[maybe_unused]] int lane) -> Type { return __VA_ARGS__; })

// Statements that run for one `lane` after another.
#define OF_EACH_LANE _Pragma("unroll") for (int lane = 0; lane < Tile::kLanes; ++lane)

namespace of {

// The lanes of a stage, given its main tensor's dtype, the cost of its body and the values it
// holds. A light body waits for memory, so it needs many bytes under way: it takes two packets at
// once, and is held to few registers, which lets more threads run. Plain maths takes two as well,
// since it is bound by instructions, and finding a thread's place takes a tenth of them.
// The generator may ask for a number of lanes instead, and gets two packets at most.
template <DType kType, int kCost, int kValues, bool kHasLoops = false, int kAsked = 0>
struct Tile {
  static constexpr bool kHasLoop = kHasLoops;
  static constexpr int kVector = size_of(kType) == 1 ? 8 : cuda::kVectorBytes / size_of(kType);
  static constexpr int kPacket = kAsked ? std::min(kAsked, kVector) : kVector;
  static constexpr bool kIsLight = kValues <= 2 && kCost < (kPacket == 8 ? 20 : 60);
  static constexpr bool kIsMaths =
      !kHasLoop && 0 < kValues && kValues <= 3 && 100 <= kCost && kCost < 200;
  static constexpr int kLanes = kAsked                 ? std::min(kAsked, 2 * kPacket)
                                : kIsLight || kIsMaths ? 2 * kPacket
                                                       : kPacket;
  // The blocks that should fit on a multiprocessor. Left alone, nvcc takes registers for two.
  static constexpr int kBlocks = kValues <= 1 && kCost < 60 && !kAsked ? 6 : kCost < 300 ? 4 : 2;
};

template <DType kHalf>
OF_INLINE float from_half(uint16_t bits) {
  return float(cuda::same_bits<cuda::Half<kHalf>>(bits));
}

template <DType kHalf>
OF_INLINE uint16_t to_half(float value) {
  return cuda::same_bits<uint16_t>(cuda::Half<kHalf>(value));
}

template <class U, class T>
struct Vec {
  static constexpr int kLanes = T::kLanes;

  U lanes[kLanes];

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

namespace cuda {

// The same value. nvcc would otherwise pack a small element right after its load, and so wait.
template <class U>
__device__ __forceinline__ U opaque(U value) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<U, int>) asm("" : "+r"(value));
#endif
  return value;
}

// As many of a thread's lanes as one instruction can move.
template <DType kType, class T>
struct Packet {
  static constexpr int kLanes =
      T::kPacket * size_of(kType) < kVectorBytes ? T::kPacket : kVectorBytes / size_of(kType);
  static constexpr int kBytes = kLanes * size_of(kType);
  static constexpr int kCount = T::kLanes / kLanes;
  using Elements = Pack<Stored<kType>, kLanes>;
  using Pairs = Pack<uint32_t, (kLanes + 1) / 2>;
  using Short = std::conditional_t<kBytes == 2, uint16_t, uint8_t>;
  using Word = std::conditional_t<
      (kBytes == 16), uint4,
      std::conditional_t<(kBytes == 8), uint2, std::conditional_t<kBytes == 4, uint32_t, Short>>>;
};

}  // namespace cuda

// The elements of a load, in whole registers. Taking them apart any sooner would make each load
// wait for the one before.
template <DType kType, class T>
struct Fetched {
  using Packet = cuda::Packet<kType, T>;
  using U = Loaded<kType>;
  static constexpr int kLanes = T::kLanes;

  typename Packet::Word words[Packet::kCount];

  __device__ __forceinline__ Stored<kType> element(int lane) const {
    const auto elements = cuda::same_bits<typename Packet::Elements>(words[lane / Packet::kLanes]);
    return elements.lanes[lane % Packet::kLanes];
  }

  __device__ __forceinline__ U operator[](int lane) const {
    if constexpr (kType == bf16 && Packet::kLanes > 1) {
      const auto pairs = cuda::same_bits<typename Packet::Pairs>(words[lane / Packet::kLanes]);
      const uint32_t pair = pairs.lanes[lane % Packet::kLanes / 2];
      return __uint_as_float(lane % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      return unpacked<kType>(element(lane));
    }
  }

  __device__ __forceinline__ operator Vec<U, T>() const {
    return each_lane<U, T>([&](int lane) { return (*this)[lane]; });
  }
};

template <DType kType, class T>
__device__ __forceinline__ auto widened(const Fetched<kType, T>& integers) {
  if constexpr (kType == i64)
    return integers;
  else
    return each_lane<int64_t, T>([&](int lane) { return int64_t{integers[lane]}; });
}

template <class Mask>
__device__ __forceinline__ auto any(const Mask& mask) -> decltype(bool(mask[0])) {
  bool found = false;
#pragma unroll
  for (int lane = 0; lane < Mask::kLanes; ++lane) found |= mask[lane];
  return found;
}

// The loop's index as a subscript. In a whole iteration, the launcher has found its packets
// aligned.
template <class Index>
struct Dense : Ramp<Index> {};

template <class Index>
__device__ __forceinline__ Dense<Index> dense(Index first) {
  return {{first, 1}};
}

namespace cuda {

template <class Subscript>
constexpr bool kIsRamp =
    std::is_base_of_v<Ramp<int32_t>, Subscript> || std::is_base_of_v<Ramp<int64_t>, Subscript>;

// Calls `function(axis, subscript)` for each subscript.
template <class Function, class... Subscripts>
__device__ __forceinline__ void each_axis(Function function, const Subscripts&... subscripts) {
  [[maybe_unused]] int axis = 0;
  (function(axis++, subscripts), ...);
}

// Runs an access. If each packet is one aligned piece of memory or lies past the loop's end, it
// calls `whole(packet, address)` for the former. Otherwise it calls `single(lane, address)` for the
// lanes that take part, and then `finish()`.
template <DType kType, int kRank, bool kIsGlobal, class Index, class T, bool kIsWhole, class Where,
          class Whole, class Single, class Finish, class... Subscripts>
__device__ __forceinline__ void access(const View<kType, kRank, kIsGlobal>& view,
                                       Lanes<Index, T, kIsWhole> lanes, const Where& where,
                                       Whole whole, Single single, Finish finish,
                                       const Subscripts&... subscripts) {
  using Packet = Packet<kType, T>;
  using Address = Stored<kType>*;
  // What does not change between iterations comes first, so that it is computed once.
  Address first = view.data;
  each_axis(
      [&](int axis, auto at) {
        if constexpr (!kHasLanes<decltype(at)>) first = view.moved(first, axis, int32_t(at));
      },
      subscripts...);
  int64_t stride = 0;
  each_axis(
      [&](int axis, auto at) {
        if constexpr (kIsRamp<decltype(at)>) {
          first = view.moved(first, axis, at.first);
          stride = add(stride, multiply(int64_t{at.step}, view.strides[axis]));
        }
      },
      subscripts...);
  const auto stepped = [&](Address address, int count) {
    each_axis(
        [&](int axis, auto at) {
          if constexpr (kIsRamp<decltype(at)>)
            address = view.moved(address, axis, multiply(at.step, decltype(at.step){count}));
        },
        subscripts...);
    return address;
  };
  const auto scattered = [&](Address address, int lane) {
    each_axis(
        [&](int axis, auto at) {
          if constexpr (kHasLanes<decltype(at)> && !kIsRamp<decltype(at)>)
            address = view.moved(address, axis, int32_t(at[lane]));
        },
        subscripts...);
    return address;
  };
  constexpr bool kScatters = ((kHasLanes<Subscripts> && !kIsRamp<Subscripts>) || ...);
  constexpr bool kIsKnown = kIsWhole && (std::is_same_v<Subscripts, Dense<Index>> || ...);
  bool is_packed = kIsKnown || (!kScatters && T::kLanes > 1 && lanes.spacing == 1 && stride == 1 &&
                                reinterpret_cast<uintptr_t>(first) % Packet::kBytes == 0);
#pragma unroll
  for (int begin = 0; begin < T::kLanes; begin += Packet::kLanes) {
    bool is_whole = lanes.has(begin + Packet::kLanes - 1);
#pragma unroll
    for (int lane = begin; lane < begin + Packet::kLanes; ++lane) is_whole &= lane_of(where, lane);
    is_packed &= is_whole || !lanes.has(begin);
  }

  if (is_packed) {
#pragma unroll
    for (int packet = 0; packet < Packet::kCount; ++packet) {
      const int begin = packet * Packet::kLanes;
      if (lanes.has(begin)) whole(packet, first + lanes.offset(begin));
    }
    return;
  }
  // With nothing between them that waits, all the loads are under way before the first is needed.
  Address address = first;
#pragma unroll
  for (int lane = 0; lane < T::kLanes; ++lane) {
    if (lane == T::kPacket) address = stepped(first, lanes.gap);
    if (lanes.has(lane) && lane_of(where, lane)) single(lane, scattered(address, lane));
    address = stepped(address, lanes.spacing);
  }
  finish();
}

}  // namespace cuda

// A lane that `where` rules out gets zero.
template <DType kType, int kRank, bool kIsGlobal, class Index, class T, bool kIsWhole, class Where,
          class... Subscripts>
__device__ __forceinline__ auto load(const View<kType, kRank, kIsGlobal>& view,
                                     Lanes<Index, T, kIsWhole> lanes, const Where& where,
                                     const Subscripts&... subscripts) {
  using Packet = cuda::Packet<kType, T>;
  using Word = typename Packet::Word;
  Fetched<kType, T> result = {};
  const auto whole = [&](int packet, auto* address) {
    result.words[packet] = *reinterpret_cast<const Word*>(address);
  };
  decltype(+Stored<kType>()) registers[T::kLanes] = {};
  const auto single = [&](int lane, auto* address) { registers[lane] = *address; };
  const auto finish = [&] {
    Stored<kType> elements[T::kLanes];
#pragma unroll
    for (int lane = 0; lane < T::kLanes; ++lane) elements[lane] = cuda::opaque(registers[lane]);
    result = cuda::same_bits<Fetched<kType, T>>(elements);
  };
  cuda::access(view, lanes, where, whole, single, finish, subscripts...);
  return result;
}

// Asks for what a later load will read, so that it finds it in the cache.
template <DType kType, int kRank, class Index, class T, bool kIsWhole, class... Subscripts>
__device__ __forceinline__ void prefetch(const View<kType, kRank>& view,
                                         Lanes<Index, T, kIsWhole> lanes,
                                         const Subscripts&... subscripts) {
  const auto whole = [](int, const void* address) { cuda::prefetch(address); };
  cuda::access(view, lanes, true, whole, [](int, const void*) {}, [] {}, subscripts...);
}

template <DType kType, int kRank, bool kIsGlobal, class Index, class T, bool kIsWhole, class Where,
          class Value, class... Subscripts>
__device__ __forceinline__ void store(const View<kType, kRank, kIsGlobal>& view,
                                      Lanes<Index, T, kIsWhole> lanes, const Where& where,
                                      const Value& value, const Subscripts&... subscripts) {
  using Packet = cuda::Packet<kType, T>;
  using Word = typename Packet::Word;
  constexpr bool kIsCopy = std::is_same_v<Value, Fetched<kType, T>>;
  const auto whole = [&](int packet, auto* address) {
    if constexpr (kIsCopy) {
      *reinterpret_cast<Word*>(address) = value.words[packet];
    } else {
      const int begin = packet * Packet::kLanes;
      constexpr bool kInPairs = kIsHalf<kType> && Packet::kLanes > 1;
      std::conditional_t<kInPairs, typename Packet::Pairs, typename Packet::Elements> made;
#pragma unroll
      for (int i = 0; i < (kInPairs ? Packet::kLanes / 2 : Packet::kLanes); ++i) {
        if constexpr (kInPairs)
          made.lanes[i] = cuda::to_halves<kType>(value[begin + 2 * i], value[begin + 2 * i + 1]);
        else
          made.lanes[i] = packed<kType>(value[begin + i]);
      }
      *reinterpret_cast<Word*>(address) = cuda::same_bits<Word>(made);
    }
  };
  const auto single = [&](int lane, auto* address) {
    if constexpr (kIsCopy)
      *address = value.element(lane);
    else
      *address = packed<kType>(value[lane]);
  };
  cuda::access(view, lanes, where, whole, single, [] {}, subscripts...);
}

}  // namespace of
