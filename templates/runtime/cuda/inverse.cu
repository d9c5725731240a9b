// Inverts tables on the device, so that the host neither waits nor uploads.
#include <algorithm>

#include "runtime/core/inverse.h"
#include "runtime/core/nest.h"
#include "runtime/cuda/launch.cuh"

namespace of {
namespace {

constexpr int kWideBlock = 1024;
// One block does all the work for a table with no more entries than this.
constexpr int64_t kSmall = 1 << 13;

struct Batch {
  static constexpr int kCapacity = 4;
  Inverse inverses[kCapacity];
  int size;
};

__device__ bool is_shuffled(const Inverse& table, int64_t first, int64_t step) {
  bool found = false;
  for (int64_t at = first + 1; at < table.count(); at += step)
    found |= table.keys.data[at] < table.keys.data[at - 1];
  return found;
}

__device__ void find_starts(const Inverse& table, bool is_ordered, int64_t first, int64_t step) {
  for (int64_t element = first; element <= table.elements(); element += step) {
    int64_t low = 0, high = table.count();
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (table.keys.data[is_ordered ? table.order.get(middle) : middle] < element)
        low = middle + 1;
      else
        high = middle;
    }
    table.starts.set(low, element);
  }
}

// A bitonic network, by one block. Every comparison points the same way, so the entries that a
// power of two would add stay at the end, and can be left out.
__device__ void sort(const Inverse& table) {
  for (int64_t at = threadIdx.x; at < table.count(); at += blockDim.x) table.order.set(at, at);
  for (int64_t run = 1; run < table.count(); run *= 2) {
    for (int64_t distance = run; distance > 0; distance /= 2) {
      __syncthreads();
      for (int64_t at = threadIdx.x; at < table.count(); at += blockDim.x) {
        const int64_t partner = at ^ (distance == run ? 2 * run - 1 : distance);
        if (partner < at || partner >= table.count()) continue;
        const int64_t a = table.order.get(at), b = table.order.get(partner);
        if (table.keys.data[b] < table.keys.data[a] ||
            (table.keys.data[b] == table.keys.data[a] && b < a))
          table.order.set(b, at), table.order.set(a, partner);
      }
    }
  }
  __syncthreads();
}

// The whole inversion of a large table whose keys are sorted, as those of a resampling are.
__global__ void invert_sorted(const Inverse of_batch) {
  cuda::await_turn();
  const Inverse table = of_batch;
  const int64_t first = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  if (is_shuffled(table, first, step)) table.starts.set(1, table.elements() + 1);
  find_starts(table, /*is_ordered=*/false, first, step);
}

OF_INLINE bool is_small(const Inverse& table) { return table.count() + table.elements() <= kSmall; }

// A block for each table does what is left.
__global__ void __launch_bounds__(kWideBlock) invert_rest(const Batch batch) {
  cuda::await_turn();
  for (int number = blockIdx.x; number < batch.size; number += gridDim.x) {
    const Inverse table = batch.inverses[number];
    const int64_t flag = table.elements() + 1;
    const bool sorts = __syncthreads_or(
        is_small(table) ? is_shuffled(table, threadIdx.x, blockDim.x) : table.starts.data[flag]);
    if (threadIdx.x == 0) table.starts.set(sorts, flag);
    if (!sorts && !is_small(table)) continue;
    if (sorts) sort(table);
    find_starts(table, sorts, threadIdx.x, blockDim.x);
  }
}

}  // namespace

void invert(const Call& call, std::initializer_list<Inverse> inverses) {
  const auto stream = static_cast<cudaStream_t>(call.stream);
  const cuda::Limits limits = cuda::Limits::current();
  Batch batch{};
  for (const Inverse& table : inverses) {
    if (!is_small(table)) {
      // From the first member's flag to the last's.
      const size_t bytes = (call.batch - 1) * table.starts.batch_bytes + sizeof(int32_t);
      cudaMemsetAsync(table.starts.data + table.elements() + 1, 0, bytes, stream);
      const unsigned blocks =
          cuda::grid_size(table.elements() + table.count(), cuda::kThreads, limits);
      cuda::launch(call, invert_sorted, {blocks, cuda::kThreads}, table);
    }
    batch.inverses[batch.size++] = table;
    if (batch.size == Batch::kCapacity || &table + 1 == inverses.end()) {
      cuda::launch(call, invert_rest, {cuda::grid_size(batch.size, 1, limits), kWideBlock}, batch);
      batch.size = 0;
    }
  }
}

}  // namespace of
