// The tensors of a shaped kernel, as its stages see them: a pointer and strides.
#pragma once

#include <array>
#include <tuple>
#include <utility>

#include "runtime/core/batch.h"
#include "runtime/core/formulas.h"
#include "runtime/core/workspace.h"

namespace of {

// What an element loads as, and what it is in memory. Narrow floats travel as their bits.
template <DType kType>
using Loaded =
    std::tuple_element_t<kType, std::tuple<bool, uint8_t, int8_t, int16_t, int32_t, int64_t, float,
                                           float, float, double, uint32_t, float, float>>;
template <DType kType>
using Stored =
    std::conditional_t<kType == boolean || kIsFloat8<kType>, uint8_t,
                       std::conditional_t<compute_dtype(kType) != kType, uint16_t, Loaded<kType>>>;

template <DType kType>
constexpr bool kIsHalf = kType == f16 || kType == bf16;

// Each back end defines these.
template <DType kHalf>
OF_INLINE float from_half(uint16_t bits);
template <DType kHalf>
OF_INLINE uint16_t to_half(float value);

template <DType kType>
OF_INLINE Loaded<kType> unpacked(Stored<kType> element) {
  if constexpr (kIsHalf<kType>)
    return from_half<kType>(element);
  else if constexpr (kIsFloat8<kType>)
    return from_float8<kType>(element);
  else
    return element;
}

template <DType kType>
OF_INLINE Stored<kType> packed(Loaded<kType> value) {
  if constexpr (kIsHalf<kType>)
    return to_half<kType>(value);
  else if constexpr (kIsFloat8<kType>)
    return to_float8<kType>(value);
  else
    return value;
}

// A subscript that is `first` in lane 0, and rises by `step` with the loop's index.
template <class Index>
struct Ramp {
  Index first, step;
};

template <class Index>
OF_INLINE Ramp<Index> ramp(Index first, Index step) {
  return {first, step};
}

// `address + count * bytes`, which is one instruction on a GPU. nvcc alone makes four of it.
template <class Element>
OF_INLINE Element* advanced(Element* address, int32_t count, int32_t bytes) {
#if defined(__CUDA_ARCH__)
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(bytes));
  __builtin_assume(__isGlobal(address));
  return address;
#else
  return reinterpret_cast<Element*>(reinterpret_cast<char*>(address) + int64_t{count} * bytes);
#endif
}

// Half of what fits 32 bits, which leaves room for the lanes past the end of a loop.
constexpr int64_t kNarrowLimit = 1 << 30;

// What a launcher needs to know about a tensor.
struct Footprint {
  // One more than the largest offset.
  int64_t span;
  // Whether subscripts, and strides in bytes, fit 32 bits.
  bool is_narrow;

  Footprint() = default;
  Footprint(const Strided& tensor, int rank, int element_size);
};

// One that is not global may lie in a GPU's shared memory.
template <DType kType, int kRank, bool kIsGlobal = true>
struct View {
  Stored<kType>* data;
  // Zero along an axis of length 1.
  int64_t strides[kRank + !kRank];
  // The same in bytes, if the footprint is narrow.
  int32_t narrow_strides[kRank + !kRank];
  Footprint footprint;
  int64_t batch_bytes = 0;

  View() = default;
  explicit View(const Strided& tensor)
      : data(static_cast<Stored<kType>*>(tensor.data)),
        footprint(tensor, kRank, size_of(kType)),
        batch_bytes(tensor.batch_bytes) {
    for (int axis = 0; axis < kRank; ++axis) {
      strides[axis] = tensor.sizes[axis] == 1 ? 0 : tensor.strides[axis];
      narrow_strides[axis] = int32_t(strides[axis] * size_of(kType));
    }
  }

  // Goes to a member of a batch. Only member 0 can go on to another.
  OF_INLINE void go_to(uint32_t member) {
    data = reinterpret_cast<Stored<kType>*>(reinterpret_cast<char*>(data) + member * batch_bytes);
    batch_bytes = member ? 0 : batch_bytes;
  }

  // The bits that are set in where any member starts.
  uintptr_t address_bits() const { return reinterpret_cast<uintptr_t>(data) | batch_bytes; }

  // An address, moved along an axis. Only the narrow versions of a stage have 32-bit subscripts.
  OF_INLINE Stored<kType>* moved(Stored<kType>* address, int axis, int32_t count) const {
    if constexpr (kIsGlobal)
      return advanced(address, count, narrow_strides[axis]);
    else
      return address + count * int32_t(strides[axis]);
  }
  OF_INLINE Stored<kType>* moved(Stored<kType>* address, int axis, int64_t count) const {
    return address + multiply(count, strides[axis]);
  }

  template <class... Indices>
  OF_INLINE Loaded<kType> get(Indices... subscripts) const {
    return unpacked<kType>(*at(subscripts...));
  }

  template <class... Indices>
  OF_INLINE void set(Loaded<kType> value, Indices... subscripts) const {
    *at(subscripts...) = packed<kType>(value);
  }

  template <class... Indices>
  OF_INLINE Stored<kType>* at(Indices... subscripts) const {
    [[maybe_unused]] int axis = 0;
    Stored<kType>* address = data;
    ((address = moved(address, axis++, subscripts)), ...);
    return address;
  }
};

// A view whose copy is that of the running member. See Note [A batch of calls].
template <DType kType, int kRank>
struct Captured : View<kType, kRank> {
  Captured() = default;
  explicit Captured(const Strided& tensor) : View<kType, kRank>(tensor) {}
  OF_INLINE Captured(const Captured& other) : Captured(other, std::make_index_sequence<kRank>{}) {}
  Captured& operator=(const Captured&) = default;

 private:
  // Each of View's fields in turn, since g++ would keep a copy of the whole in memory.
  template <size_t... kAxis>
  OF_INLINE Captured(const Captured& other, std::index_sequence<kAxis...>) {
    this->data = other.data;
    ((this->strides[kAxis] = other.strides[kAxis]), ...);
    ((this->narrow_strides[kAxis] = other.narrow_strides[kAxis]), ...);
    this->footprint.span = other.footprint.span;
    this->footprint.is_narrow = other.footprint.is_narrow;
    this->batch_bytes = other.batch_bytes;
    this->go_to(running_member());
  }
};

template <DType kType, int kRank>
Captured<kType, kRank> open(const Call& call, int slot) {
  return Captured<kType, kRank>(call.tensors->open(slot, kType));
}

Strided allocate(const Call& call, int number, DType dtype, int rank, const int64_t* sizes);

template <DType kType, int kRank>
Captured<kType, kRank> scratch(const Call& call, int number, std::array<int64_t, kRank> sizes) {
  return Captured<kType, kRank>(allocate(call, number, kType, kRank, sizes.data()));
}

// The ways in which a reduction combines two values.

struct Sum {
  template <class T>
  static constexpr T kIdentity = 0;

  template <class T>
  OF_INLINE T operator()(T a, T b) const {
    if constexpr (kIsFloat<T>)
      return a + b;
    else
      return add(a, b);
  }
};

struct Product {
  template <class T>
  static constexpr T kIdentity = 1;

  template <class T>
  OF_INLINE T operator()(T a, T b) const {
    if constexpr (kIsFloat<T>)
      return a * b;
    else
      return multiply(a, b);
  }
};

// Of two zeros, these may give either.
struct Largest {
  template <class T>
  static constexpr T kIdentity = kIsFloat<T> ? T(-kInfinity<T>) : kLowest<T>;

  template <class T>
  OF_INLINE T operator()(T a, T b) const {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<T, float>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return of::max(a, b);
  }
};

struct Smallest {
  template <class T>
  static constexpr T kIdentity = kIsFloat<T> ? kInfinity<T> : kHighest<T>;

  template <class T>
  OF_INLINE T operator()(T a, T b) const {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<T, float>) {
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return of::min(a, b);
  }
};

}  // namespace of
