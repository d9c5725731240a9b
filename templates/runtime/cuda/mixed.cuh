// The kernel around a pointwise body on CUDA, where tensors have dtypes of their own or are
// written.
#pragma once

#include "runtime/cuda/philox.cuh"
#include "runtime/cuda/pointwise.cuh"

namespace of {

template <class... Each>
struct Types {};

namespace cuda {

template <class Wanted, class... Each>
constexpr int index_of() {
  const bool matches[] = {std::is_same_v<Wanted, Each>..., true};
  int index = 0;
  while (!matches[index]) ++index;
  return index < int(sizeof...(Each)) ? index : -1;
}

// A tuple for device code, of one pack for each operand.
template <size_t kNumber, class Value>
struct Member {
  Value value;
};

template <class... Members>
struct Bundle : Members... {};

template <size_t kNumber, class Value>
__device__ __forceinline__ Value& member(Member<kNumber, Value>& found) {
  return found.value;
}

template <int kInputs, int kOutputs>
struct MixedOperands {
  // Null for an input that is a constant, and for an output that is not wanted.
  char* data[kInputs + kOutputs];
  bool is_packed[kInputs + kOutputs];
  bool are_inputs_packed;
  // Whether a faulty element of an output keeps its old value. Otherwise it is NaN, or an integer
  // 0.
  bool keeps[kOutputs];
  uint64_t constants[kInputs + 1];
  const float* device_constants[kInputs + 1];
};

template <class Storage, int kWidth>
__device__ __forceinline__ Pack<Compute<Storage>, kWidth> widen_pack(
    const Pack<Storage, kWidth> stored) {
  Pack<Compute<Storage>, kWidth> pack;
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane) pack.lanes[lane] = Compute<Storage>(stored.lanes[lane]);
  return pack;
}

template <class Storage, int kWidth, class Index>
__device__ __forceinline__ Pack<Storage, kWidth> load_whole(const char* data, Index offset) {
  return *reinterpret_cast<const Pack<Storage, kWidth>*>(reinterpret_cast<const Storage*>(data) +
                                                         offset);
}

// Loads any point of input `i`. Lanes past the end of a row repeat its last element.
template <class Storage, int kWidth, class Operands, class Index>
__device__ __forceinline__ Pack<Compute<Storage>, kWidth> load_any(const Operands& operands, int i,
                                                                   Index offset, Index step,
                                                                   int count) {
  if (operands.is_packed[i] && count == kWidth)
    return widen_pack(load_whole<Storage, kWidth>(operands.data[i], offset));
  Pack<Compute<Storage>, kWidth> pack;
  if (operands.data[i]) {
    const Storage* at = reinterpret_cast<const Storage*>(operands.data[i]) + offset;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      pack.lanes[lane] = Compute<Storage>(*at);
      if (lane + 1 < count) at += step;
    }
    return pack;
  }
  const uint64_t bits = operands.constants[i];
  Compute<Storage> constant;
  ::memcpy(&constant, &bits, sizeof constant);
  if constexpr (std::is_same_v<Compute<Storage>, float>) {
    if (operands.device_constants[i]) constant = *operands.device_constants[i];
  }
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane) pack.lanes[lane] = constant;
  return pack;
}

// What a thread holds of input `i`. If `kIsWhole`, every tensor is packed and no lane is missing.
template <class Storage, int kWidth, bool kIsWhole, class Operands, class Index>
__device__ __forceinline__ auto load_input(const Operands& operands, int i, Index offset,
                                           Index step, int count) {
  if constexpr (kIsForDraws<Storage>) {
    return load_for_draws<Storage>(operands.data[i], operands.constants[i], offset, step, count);
  } else if constexpr (kIsWhole) {
    return widen_pack(load_whole<Storage, kWidth>(operands.data[i], offset));
  } else {
    return load_any<Storage, kWidth>(operands, i, offset, step, count);
  }
}

template <class Storage, int kWidth>
using Input =
    std::conditional_t<kIsForDraws<Storage>, DrawInput<Storage>, Pack<Compute<Storage>, kWidth>>;

template <int kWidth, bool kShares, class Value>
__device__ __forceinline__ Value element(const Pack<Value, kWidth>& pack, int lane) {
  return pack.lanes[lane];
}

// `failed` has a bit for each faulty lane. A wide point of an output is always aligned.
template <class Storage, int kWidth, class Index>
__device__ __forceinline__ void store_point(const Pack<Compute<Storage>, kWidth>& values,
                                            char* data, Index offset, int count, unsigned failed,
                                            bool keeps) {
  if (!data) return;
  Storage* at = reinterpret_cast<Storage*>(data) + offset;
  Pack<Storage, kWidth> pack;
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane)
    pack.lanes[lane] = Storage(failed >> lane & 1 ? kNan<Compute<Storage>> : values.lanes[lane]);
  const unsigned skipped = ~0u << count | (keeps ? failed : 0);
  if (skipped == ~0u << kWidth) {
    // Given `at`, nvcc loses the alignment in some kernels, and stores each lane apart.
    reinterpret_cast<Pack<Storage, kWidth>*>(data)[offset / kWidth] = pack;
    return;
  }
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane) {
    if (!(skipped >> lane & 1)) at[lane] = pack.lanes[lane];
  }
}

template <class Loop, int kWidth, class Indexer, class Body>
__global__ void __launch_bounds__(kThreads)
    mixed_kernel(const typename Loop::Operands operands, const Indexer indexer,
                 const typename Loop::FaultContext faults, const Body body) {
  using Index = typename Indexer::Index;
  const Index stride = Index{gridDim.x} * kThreads;
  Reporter reporter = faults.reporter;
  for (Index point = Index{blockIdx.x} * kThreads + threadIdx.x; point < indexer.points;
       point += stride) {
    Loop::template compute<kWidth>(operands, indexer, point, reporter, faults.names, body,
                                   std::make_index_sequence<Loop::kInputs>(),
                                   std::make_index_sequence<Loop::kOutputs>());
  }
}

}  // namespace cuda

// The last `kWritten` outputs are written arguments.
template <class Inputs, class Outputs, int kWritten, bool kCanFail, bool kIsHeavy>
struct MixedPointwise;

template <class... In, class... Out, int kWritten, bool kCanFail, bool kIsHeavy>
struct MixedPointwise<Types<In...>, Types<Out...>, kWritten, kCanFail, kIsHeavy> {
  static constexpr int kInputs = sizeof...(In), kOutputs = sizeof...(Out),
                       kOperands = kInputs + kOutputs;
  // The inputs for random numbers, or -1.
  static constexpr int kKey = cuda::index_of<RandomKey, In...>(),
                       kPosition = cuda::index_of<Position, In...>();
  // A point of the widest tensor is one vector.
  static constexpr int kLargest =
      std::max({(cuda::kIsForDraws<In> ? 1 : int(sizeof(In)))..., int(sizeof(Out))...});
  static constexpr int kWide = cuda::kVectorBytes / kLargest;
  using Operands = cuda::MixedOperands<kInputs, kOutputs>;
  using FaultContext = cuda::FaultContext<kInputs>;

  template <class Body>
  static void run(const Call& call, std::array<int, kInputs> inputs, const Body& body) {
    if (call.count == 0) return;
    const Iteration iteration(call, inputs.data(), kInputs, kOutputs, kPosition);
    cuda::Limits limits = cuda::Limits::current();
    limits.allows_32bit = limits.allows_32bit && !kIsHeavy;
    Operands operands{};
    FaultContext faults{{kCanFail ? cuda::fault_record(call) : nullptr, call.op}, {}, false};
    for (int i = 0; i < kInputs; ++i) {
      ::memcpy(&operands.constants[i], iteration.arguments[i]->constant, sizeof(uint64_t));
      operands.device_constants[i] = iteration.arguments[i]->device_constant;
      faults.names[i] = iteration.arguments[i]->name;
    }
    const bool is_integer[] = {std::is_integral_v<Out>...};
    for (int i = 0; i < kOutputs; ++i) {
      operands.keeps[i] = kWritten > 0 ? i >= kOutputs - kWritten
                                       : call.is_in_place || (!call.is_fresh && is_integer[i]);
    }

    const int sizes[] = {int(sizeof(In))..., int(sizeof(Out))...};
    cuda::for_each_geometry(
        iteration, sizes, kLargest, limits, [&](const cuda::Geometry& geometry) {
          std::copy_n(geometry.data, kOperands, operands.data);
          std::copy_n(geometry.is_packed, kOperands, operands.is_packed);
          operands.are_inputs_packed = true;
          for (int i = 0; i < kInputs; ++i)
            operands.are_inputs_packed &= geometry.is_packed[i] || i == kKey || i == kPosition;
          const auto launch = [&](auto indexer, auto width) {
            const unsigned blocks = cuda::grid_size(geometry.points, cuda::kThreads, limits);
            cuda::mixed_kernel<MixedPointwise, decltype(width)::value>
                <<<blocks, cuda::kThreads, 0, static_cast<cudaStream_t>(call.stream)>>>(
                    operands, indexer, faults, body);
          };
          if (geometry.is_flat) {
            launch(cuda::FlatIndexer<kOperands, kWide>(geometry), Int<kWide>());
          } else if (geometry.width == 1) {
            launch(cuda::NestedIndexer<uint64_t, kOperands, 1>(geometry), Int<1>());
          } else if constexpr (!kIsHeavy) {
            launch(cuda::NestedIndexer<uint32_t, kOperands, kWide>(geometry), Int<kWide>());
          }
          cuda::check_launch(call.op);
        });
  }

  template <int kWidth, class Indexer, class Body, size_t... kIn, size_t... kOut>
  __device__ __forceinline__ static void compute(const Operands& operands, const Indexer& indexer,
                                                 typename Indexer::Index point,
                                                 cuda::Reporter& reporter, const char* const* names,
                                                 const Body& body, std::index_sequence<kIn...>,
                                                 std::index_sequence<kOut...>) {
    using namespace cuda;
    const auto place = indexer.locate(point);
    if (place.count == 0) return;
    Bundle<Member<kIn, Input<In, kWidth>>...> inputs;
    // With no branch between them, the loads are in flight together.
    if (operands.are_inputs_packed && place.count == kWidth) {
      ((member<kIn>(inputs) = load_input<In, kWidth, true>(operands, kIn, place.offsets[kIn],
                                                           indexer.step(kIn), kWidth)),
       ...);
    } else {
      ((member<kIn>(inputs) = load_input<In, kWidth, false>(operands, kIn, place.offsets[kIn],
                                                            indexer.step(kIn), place.count)),
       ...);
    }

    Bundle<Member<kOut, Pack<Compute<Out>, kWidth>>...> outputs;
    constexpr bool kMayShare = kPosition >= 0 && kWidth > 1 && !kIsHeavy;
    bool shares = false;
    if constexpr (kMayShare)
      shares = operands.is_packed[kPosition] && indexer.step(kKey) == 0 && place.count == kWidth;
    const std::index_sequence<kIn...> in;
    const std::index_sequence<kOut...> out;
    const unsigned failed =
        shares ? apply<kWidth, kMayShare>(inputs, outputs, reporter, names, body, in, out)
               : apply<kWidth, false>(inputs, outputs, reporter, names, body, in, out);
    (store_point<Out, kWidth>(member<kOut>(outputs), operands.data[kInputs + kOut],
                              place.offsets[kInputs + kOut], place.count, failed,
                              operands.keeps[kOut]),
     ...);
  }

 private:
  // Runs the body for each lane, and returns a bit for each that failed.
  template <int kWidth, bool kShares, class Inputs, class Outputs, class Body, size_t... kIn,
            size_t... kOut>
  __device__ __forceinline__ static unsigned apply(Inputs& inputs, Outputs& outputs,
                                                   cuda::Reporter& reporter,
                                                   const char* const* names, const Body& body,
                                                   std::index_sequence<kIn...>,
                                                   std::index_sequence<kOut...>) {
    using namespace cuda;
    unsigned failed = 0;
#pragma unroll(kIsHeavy ? 1 : kWidth)
    for (int lane = 0; lane < kWidth; ++lane) {
      const Status status = body(element<kWidth, kShares>(member<kIn>(inputs), lane)...,
                                 member<kOut>(outputs).lanes[lane]...);
      if (kCanFail && status.failed) {
        const Shown values[kInputs + 1] = {
            Shown(element<kWidth, kShares>(member<kIn>(inputs), lane))...};
        reporter.template report<kInputs>(status.message, values, names);
        failed |= 1u << lane;
      }
    }
    return failed;
  }

  template <int kValue>
  using Int = std::integral_constant<int, kValue>;
};

}  // namespace of
