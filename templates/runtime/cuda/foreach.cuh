// The kernel around a pointwise body on CUDA, over the members of lists.
//
// A table of members travels in the kernel's parameters, so nothing is copied to the device, and a
// captured graph holds all that it needs. Each member is cut into chunks, and a block takes one.
#pragma once

#include "runtime/cuda/mixed.cuh"

namespace of {
namespace cuda {

// Of the 4 KB that parameters may have. The rest is for the body's scalars.
constexpr int kTableBytes = 3072;
// The wide points that each thread takes from a chunk, over which it spreads the search for that.
constexpr int kPointsInChunk = 4;

// What the word that stands for an input holds.
enum class Source : uint8_t {
  // The address of a run of elements, which is aligned for wide points if it is packed.
  packed,
  dense,
  // The address of one element for all.
  repeated,
  // The two kinds of constant that an `Argument` has.
  constant,
  device_constant,
};

template <int kInputs, int kOutputs>
struct MemberTable {
  struct Entry {
    // The inputs, and then the outputs' addresses.
    uint64_t words[kInputs + kOutputs];
    uint64_t count;
    Source sources[kInputs + 1];
    // Whether every output is aligned for wide points.
    bool is_wide;
  };

  static constexpr int kCapacity = kTableBytes / (sizeof(Entry) + sizeof(uint32_t));

  // The entry that a chunk belongs to.
  __device__ __forceinline__ int find(uint32_t chunk) const {
    int low = 0, high = size;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (starts[middle] <= chunk)
        low = middle;
      else
        high = middle;
    }
    return low;
  }

  Entry entries[kCapacity];
  // The first chunk of each entry, and then the number of chunks.
  uint32_t starts[kCapacity + 1];
  int size;
  bool keeps[kOutputs];
};

// Within one member, all of whose tensors are one run or one element.
template <int kOperands, int kWidth>
struct MemberIndexer {
  using Index = uint64_t;

  __device__ __forceinline__ Index step(int operand) const { return moving >> operand & 1; }

  __device__ __forceinline__ Place<Index, kOperands> locate(Index point) const {
    Place<Index, kOperands> place;
    const Index first = point * kWidth;
#pragma unroll
    for (int i = 0; i < kOperands; ++i) place.offsets[i] = step(i) ? first : 0;
    place.count = count - first < kWidth ? int(count - first) : kWidth;
    return place;
  }

  Index count;
  // A bit for each operand that is a run.
  uint32_t moving;
};

template <class Loop, int kWidth, int kChunk, class Body>
__device__ __forceinline__ void run_chunk(const typename Loop::Operands& operands, uint64_t count,
                                          uint32_t moving, uint64_t chunk, Reporter& reporter,
                                          const char* const* names, const Body& body) {
  const MemberIndexer<Loop::kOperands, kWidth> indexer{count, moving};
  constexpr int kPoints = kChunk / kWidth;
#pragma unroll 1
  for (int own = threadIdx.x; own < kPoints; own += kThreads) {
    const uint64_t point = chunk * kPoints + own;
    if (point * kWidth >= count) return;
    Loop::template compute<kWidth>(operands, indexer, point, reporter, names, body,
                                   std::make_index_sequence<Loop::kInputs>(),
                                   std::make_index_sequence<Loop::kOutputs>());
  }
}

template <class Loop, int kWide, int kChunk, class Body>
__global__ void __launch_bounds__(kThreads)
    foreach_kernel(const MemberTable<Loop::kInputs, Loop::kOutputs> table,
                   const typename Loop::FaultContext faults, const Body body) {
  constexpr int kInputs = Loop::kInputs;
  Reporter reporter = faults.reporter;
  for (uint32_t chunk = blockIdx.x; chunk < table.starts[table.size]; chunk += gridDim.x) {
    const int at = table.find(chunk);
    const bool is_wide = kWide > 1 && table.entries[at].is_wide;
    typename Loop::Operands operands;
    operands.are_inputs_packed = true;
    uint32_t moving = ~0u << kInputs;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const uint64_t word = table.entries[at].words[i];
      const Source source = table.entries[at].sources[i];
      operands.data[i] = source <= Source::repeated ? reinterpret_cast<char*>(word) : nullptr;
      operands.constants[i] = word;
      operands.device_constants[i] =
          source == Source::device_constant ? reinterpret_cast<const float*>(word) : nullptr;
      operands.is_packed[i] = source <= (is_wide ? Source::packed : Source::repeated);
      operands.are_inputs_packed =
          operands.are_inputs_packed && (operands.is_packed[i] || i == Loop::kKey);
      moving |= uint32_t{source <= Source::dense} << i;
    }
#pragma unroll
    for (int i = 0; i < Loop::kOutputs; ++i) {
      operands.data[kInputs + i] = reinterpret_cast<char*>(table.entries[at].words[kInputs + i]);
      operands.keeps[i] = table.keeps[i];
    }
    const uint64_t count = table.entries[at].count, own = chunk - table.starts[at];
    if (is_wide)
      run_chunk<Loop, kWide, kChunk>(operands, count, moving, own, reporter, faults.names, body);
    else
      run_chunk<Loop, 1, kChunk>(operands, count, moving, own, reporter, faults.names, body);
  }
}

}  // namespace cuda

// `Single` is the op's loop for a call on its own. It also runs each member that the table cannot
// describe: one whose tensors differ in layout, have gaps, or are broadcast along some axes.
template <class Single, class Inputs, class Outputs, int kWritten, bool kCanFail, bool kIsHeavy>
struct ForeachPointwise;

template <class Single, class... In, class... Out, int kWritten, bool kCanFail, bool kIsHeavy>
struct ForeachPointwise<Single, Types<In...>, Types<Out...>, kWritten, kCanFail, kIsHeavy> {
  using Loop = MixedPointwise<Types<In...>, Types<Out...>, kWritten, kCanFail, kIsHeavy>;
  static constexpr int kInputs = Loop::kInputs, kOutputs = Loop::kOutputs;

  template <class Body>
  static void run(const Call& call, std::array<int, kInputs> inputs, const Body& body) {
    if (call.only_checks) return;
    if (!call.next) return Single::run(call, inputs, body);
    const cuda::Limits limits = cuda::Limits::current();
    typename Loop::FaultContext faults{
        {kCanFail ? cuda::fault_record(call) : nullptr, call.op}, {}, false};
    for (int i = 0; i < kInputs; ++i) faults.names[i] = call[inputs[i]].name;
    Table table{};
    for (int i = 0; i < kOutputs; ++i)
      table.keeps[i] = kWritten > 0 ? i >= kOutputs - kWritten : call.is_in_place;

    const auto launch = [&] {
      if (table.size == 0) return;
      const unsigned blocks = cuda::grid_size(table.starts[table.size], 1, limits);
      cuda::foreach_kernel<Loop, kWide, kChunk>
          <<<blocks, cuda::kThreads, 0, static_cast<cudaStream_t>(call.stream)>>>(table, faults,
                                                                                  body);
      cuda::check_launch(call.op);
      table.size = 0;
    };
    for (const Call* member = &call; member; member = member->next) {
      if (member->count == 0) continue;
      const int64_t chunks = divide_up(member->count, kChunk);
      if (table.size == Table::kCapacity || table.starts[table.size] + chunks > INT32_MAX) launch();
      const Iteration iteration(*member, inputs.data(), kInputs, kOutputs, Loop::kPosition);
      if (describe(iteration, table.entries[table.size])) {
        table.starts[table.size + 1] = table.starts[table.size] + chunks;
        ++table.size;
      } else {
        Call alone = *member;
        alone.stream = call.stream;
        Single::run(alone, inputs, body);
      }
    }
    launch();
  }

 private:
  using Table = cuda::MemberTable<kInputs, kOutputs>;

  // A heavy body is compiled once, for narrow points.
  static constexpr int kWide = kIsHeavy ? 1 : Loop::kWide;
  static constexpr int kChunk = cuda::kThreads * cuda::kPointsInChunk * kWide;

  // Fills in an entry, if one can stand for the member.
  static bool describe(const Iteration& iteration, typename Table::Entry& entry) {
    using cuda::Source;
    if (iteration.axes > 1) return false;
    const int sizes[] = {int(sizeof(In))..., int(sizeof(Out))...};
    entry.count = iteration.sizes[0];
    entry.is_wide = true;
    for (int i = 0; i < kInputs + kOutputs; ++i) {
      const Argument& operand = *iteration.arguments[i];
      const int64_t step = iteration.strides[0][i];
      if (step > 1) return false;
      entry.words[i] = reinterpret_cast<uintptr_t>(operand.data);
      const bool is_aligned = entry.words[i] % (kWide * sizes[i]) == 0;
      if (i >= kInputs) {
        entry.is_wide = entry.is_wide && is_aligned;
      } else if (operand.data) {
        entry.sources[i] = !step ? Source::repeated : is_aligned ? Source::packed : Source::dense;
      } else if (operand.device_constant) {
        entry.sources[i] = Source::device_constant;
        entry.words[i] = reinterpret_cast<uintptr_t>(operand.device_constant);
      } else {
        entry.sources[i] = Source::constant;
        ::memcpy(&entry.words[i], operand.constant, sizeof(uint64_t));
      }
    }
    return true;
  }
};

}  // namespace of
