// The kernel around a pointwise body on CUDA.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/cuda/elements.cuh"
#include "runtime/cuda/faults.cuh"
#include "runtime/cuda/indexers.h"

namespace of {

// What a body returns: nothing, or the message of the check that failed.
struct Status {
  const char* message = nullptr;
  bool failed = false;
};

// A check's message. It is made on the host, so that it points to the host's text.
class Fault {
 public:
  explicit Fault(const char* message) : message_(message) {}
  __device__ operator Status() const { return {message_, true}; }

 private:
  const char* message_;
};

// The type that a stored element has once loaded.
template <class Storage>
using Compute = std::conditional_t<std::is_arithmetic_v<Storage>, Storage, float>;

namespace cuda {

template <class Storage, int kInputs, int kResults>
struct Operands {
  // Null for an input that is a constant, and for a result that is not wanted.
  char* data[kInputs + kResults];
  bool is_packed[kInputs + kResults];
  Compute<Storage> constants[kInputs + 1];
  const float* device_constants[kInputs + 1];

  // A half cannot hold a constant. Its elements load as zero instead, and `widened` adds its bits.
  static constexpr bool kIsHalf = !std::is_same_v<Storage, Compute<Storage>>;

  __device__ __forceinline__ Storage stored_constant(int i) const {
    if constexpr (kIsHalf)
      return {};
    else
      return constants[i];
  }

  // Zero for a tensor.
  __device__ __forceinline__ uint32_t constant_bits(int i) const {
    if constexpr (kIsHalf)
      return __float_as_uint(device_constants[i] ? *device_constants[i] : constants[i]);
    else
      return 0;
  }
};

// Given a choice between element and constant, nvcc would compile the body once for each. This has
// none, and for bf16 it takes no more instructions than widening alone.
template <class Storage, int kWidth>
__device__ __forceinline__ Compute<Storage> widened(const Pack<Storage, kWidth>& pack, int lane,
                                                    uint32_t constant_bits) {
  if constexpr (std::is_same_v<Storage, Half<bf16>> && kWidth > 1) {
    const uint32_t pair = same_bits<Pack<uint32_t, kWidth / 2>>(pack).lanes[lane / 2];
    return __uint_as_float(lane % 2 ? (pair & 0xffff0000) | constant_bits
                                    : (pair << 16) + constant_bits);
  } else if constexpr (!std::is_same_v<Storage, Compute<Storage>>) {
    return __uint_as_float(__float_as_uint(float(pack.lanes[lane])) | constant_bits);
  } else {
    return pack.lanes[lane];
  }
}

template <int kInputs>
struct FaultContext {
  Reporter reporter;
  const char* names[kInputs + 1];
  // Whether a faulty element of a result keeps its old value. Otherwise it is NaN, or an integer 0.
  bool keeps;
};

template <class T, int kInputs>
__device__ void report(const FaultContext<kInputs>& context, const char* message, const T* inputs) {
  Shown values[kInputs + 1];
#pragma unroll
  for (int i = 0; i < kInputs; ++i) values[i] = Shown(inputs[i]);
  Reporter(context.reporter).report<kInputs>(message, values, context.names);
}

template <class Body, class T, class Result, size_t... kIn, size_t... kOut>
__device__ __forceinline__ Status apply(const Body& body, const T* inputs, Result* results,
                                        std::index_sequence<kIn...>, std::index_sequence<kOut...>) {
  return body(inputs[kIn]..., results[kOut]...);
}

// A pack as it travels, in whole registers. Taking it apart any sooner would make each load
// wait for the one before.
template <class Element, int kWidth>
using RawLoad = std::conditional_t<(kWidth > 1), uint4, Element>;

// Loads a point of an input. Lanes past the end of a row repeat its last element.
template <int kWidth, class Storage, class Index>
__device__ __forceinline__ RawLoad<Storage, kWidth> load(const char* data, Storage constant,
                                                         Index offset, Index step, int count,
                                                         bool is_packed) {
  const Storage* at = reinterpret_cast<const Storage*>(data) + offset;
  if (is_packed && count == kWidth) return *reinterpret_cast<const RawLoad<Storage, kWidth>*>(at);
  Pack<Storage, kWidth> pack;
  if (!data || step == 0) {
    const Storage element = data ? *at : constant;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) pack.lanes[lane] = element;
  } else {
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      pack.lanes[lane] = *at;
      if (lane + 1 < count) at += step;
    }
  }
  return same_bits<RawLoad<Storage, kWidth>>(pack);
}

// Each thread loads kPoints points before it computes any, to keep memory busy. Without
// kTakesConstants, every half input must be a tensor.
template <class Loop, int kWidth, int kPoints, bool kTakesConstants, class Indexer, class Body>
__global__ void __launch_bounds__(kThreads)
    pointwise_kernel(const typename Loop::Operands operands, const Indexer indexer,
                     const typename Loop::FaultContext faults, const Body body) {
  using Index = typename Indexer::Index;
  using Storage = typename Loop::Storage;
  using Result = typename Loop::Result;
  constexpr int kInputs = Loop::kInputs, kResults = Loop::kResults;

  const Index stride = Index{gridDim.x} * kThreads * kPoints;
  Index first = Index{blockIdx.x} * kThreads * kPoints + threadIdx.x;
  for (bool has_reported = false; first < indexer.points; first += stride) {
    Place<Index, kInputs + kResults> places[kPoints];
    RawLoad<Storage, kWidth> loaded[kPoints][kInputs + 1];
    uint32_t constant_bits[kInputs + 1] = {};
#pragma unroll
    for (int p = 0; p < kPoints; ++p) {
      const Index point = first + p * kThreads;
      places[p] = indexer.locate(point);
      if (p > 0 && point >= indexer.points) places[p].count = 0;
      if (places[p].count == 0) continue;
#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        loaded[p][i] =
            load<kWidth>(operands.data[i], operands.stored_constant(i), places[p].offsets[i],
                         indexer.step(i), places[p].count, operands.is_packed[i]);
        if (kTakesConstants && !operands.is_packed[i]) constant_bits[i] = operands.constant_bits(i);
      }
    }

#pragma unroll
    for (int p = 0; p < kPoints; ++p) {
      if (places[p].count == 0) continue;
      Pack<Storage, kWidth> inputs[kInputs + 1];
#pragma unroll
      for (int i = 0; i < kInputs; ++i) inputs[i] = same_bits<Pack<Storage, kWidth>>(loaded[p][i]);
      Pack<Result, kWidth> results[kResults];
      unsigned skipped = ~0u << places[p].count;
#pragma unroll(Loop::kIsHeavy ? 1 : kWidth)
      for (int lane = 0; lane < kWidth; ++lane) {
        Compute<Storage> in[kInputs + 1];
        Compute<Result> out[kResults];
#pragma unroll
        for (int i = 0; i < kInputs; ++i) in[i] = widened(inputs[i], lane, constant_bits[i]);
        const Status status = apply(body, in, out, std::make_index_sequence<kInputs>(),
                                    std::make_index_sequence<kResults>());
        const bool failed = Loop::kCanFail && status.failed;
        if (failed) {
          if (!has_reported) report(faults, status.message, in);
          has_reported = true;
          skipped |= unsigned{faults.keeps} << lane;
        }
#pragma unroll
        for (int r = 0; r < kResults; ++r)
          results[r].lanes[lane] = Result(failed ? kNan<Compute<Result>> : out[r]);
      }

#pragma unroll
      for (int r = 0; r < kResults; ++r) {
        auto* data = reinterpret_cast<Result*>(operands.data[kInputs + r]);
        if (kResults > 1 && !data) continue;
        data += places[p].offsets[kInputs + r];
        if (skipped == ~0u << kWidth) {
          *reinterpret_cast<Pack<Result, kWidth>*>(data) = results[r];
        } else {
#pragma unroll
          for (int lane = 0; lane < kWidth; ++lane) {
            if (!(skipped >> lane & 1)) data[lane] = results[r].lanes[lane];
          }
        }
      }
    }
  }
}

}  // namespace cuda

// `Body` takes an element of each input, then a reference to an element of each result.
// A heavy body dwarfs the cost of indexing, so it is compiled into two kernels, not four, and
// is not unrolled.
template <class StorageType, class ResultType, int kInputCount, int kResultCount, bool kFallible,
          bool kHeavy>
struct Pointwise {
  using Storage = StorageType;
  using Result = ResultType;
  static constexpr int kInputs = kInputCount, kResults = kResultCount,
                       kOperands = kInputs + kResults;
  static constexpr bool kCanFail = kFallible, kIsHeavy = kHeavy;
  using Operands = cuda::Operands<Storage, kInputs, kResults>;
  using FaultContext = cuda::FaultContext<kInputs>;

  template <class Body>
  static void run(const Call& call, std::array<int, kInputs> inputs, const Body& body) {
    if (call.count == 0) return;
    const Iteration iteration(call, inputs.data(), kInputs, kResults);
    cuda::Limits limits = cuda::Limits::current();
    limits.allows_32bit = limits.allows_32bit && !kIsHeavy;
    Operands operands{};
    const bool keeps = call.is_in_place || (!call.is_fresh && std::is_integral_v<Result>);
    FaultContext faults{{kCanFail ? cuda::fault_record(call) : nullptr, call.op}, {}, keeps};
    for (int i = 0; i < kInputs; ++i) {
      ::memcpy(&operands.constants[i], iteration.arguments[i]->constant, sizeof(Compute<Storage>));
      operands.device_constants[i] = iteration.arguments[i]->device_constant;
      faults.names[i] = iteration.arguments[i]->name;
    }

    cuda::for_each_geometry(
        iteration, sizeof(Storage), sizeof(Result), limits, [&](const cuda::Geometry& geometry) {
          for (int i = 0; i < kOperands; ++i) {
            operands.data[i] = geometry.data[i];
            operands.is_packed[i] = geometry.is_packed[i];
          }
          const auto launch = [&](auto indexer, auto width, auto points, auto takes_constants) {
            const unsigned blocks =
                cuda::grid_size(geometry.points, cuda::kThreads * points, limits);
            cuda::pointwise_kernel<Pointwise, decltype(width)::value, decltype(points)::value,
                                   decltype(takes_constants)::value>
                <<<blocks, cuda::kThreads, 0, static_cast<cudaStream_t>(call.stream)>>>(
                    operands, indexer, faults, body);
          };
          constexpr int kWide = cuda::kVectorBytes / sizeof(Storage);
          if (geometry.is_flat) {
            const cuda::FlatIndexer<kOperands, kWide> indexer(geometry);
            const Int<(kWide == 2 && !kIsHeavy ? 2 : 1)> points;
            if (std::count(geometry.data, geometry.data + kInputs, nullptr))
              launch(indexer, Int<kWide>(), points, Int<kHasWideConstants>());
            else
              launch(indexer, Int<kWide>(), points, Int<(kHasWideConstants && kIsHeavy)>());
          } else if (!geometry.fits_32bit) {
            launch(cuda::NestedIndexer<uint64_t, kOperands, 1>(geometry), Int<1>(), Int<1>(),
                   Int<true>());
          } else if constexpr (!kIsHeavy) {
            if (geometry.width > 1) {
              launch(cuda::NestedIndexer<uint32_t, kOperands, kWide>(geometry), Int<kWide>(),
                     Int<1>(), Int<kHasWideConstants>());
            } else {
              launch(cuda::NestedIndexer<uint32_t, kOperands, 1>(geometry), Int<1>(), Int<4>(),
                     Int<true>());
            }
          }
          cuda::check_launch(call.op);
        });
  }

 private:
  // Whether points of several halves may have a constant. A lone input never does, since
  // geometry.cpp makes its points narrow. Looking for one costs up to a twentieth, so dense
  // tensors, where speed matters most, have a kernel that does not.
  static constexpr bool kHasWideConstants = Operands::kIsHalf && kInputs > 1;

  template <int kValue>
  using Int = std::integral_constant<int, kValue>;
};

}  // namespace of
