// Applies stores that may collide in the order of their points. See opforge's reduce/in_turn.py.
//
// A block computes a term in each thread. The threads then bid for their addresses in a hashed
// table, and the earliest for each slot applies its term, round after round. A barrier orders two
// updates of one element without waiting for memory.
#pragma once

#include <algorithm>

#include "runtime/cuda/atomics.cuh"
#include "runtime/cuda/launch.cuh"

namespace of {

// What one point stores. It has no address if the point stores nothing.
template <DType kType>
struct Deferred {
  Stored<kType>* address = nullptr;
  Loaded<kType> value = {};
};

// Whether blocks should take rows of so many terms. `sharing` rows have the same keys, or lie side
// by side in memory. A sum has so many `elements`, which halves must copy. Plain stores count none.
inline bool takes_turns(int64_t rows, int64_t terms, int64_t sharing, int64_t elements) {
  const int64_t all = multiply(rows, terms);
  const bool is_sparse = elements / 128 > std::max<int64_t>(all, 512);
  if (elements && (is_sparse || all / 8 > elements)) return false;
  // Such rows are quicker sorted, but for a sort's launches, of which long rows take more.
  if (sharing >= 4 && all > (terms <= 1 << 12 ? 1 << 17 : 1 << 19)) return false;
  // The other methods get through terms as fast as 64 blocks do, after a slow start.
  return rows >= 64 || terms <= (1 << 18) / (64 - rows);
}

namespace cuda {

constexpr int kMostTurnThreads = 1024;
// So few threads then share a slot by chance that three or four rounds serve them all.
constexpr int kSlotsOfThread = 8;

// Few rows get large blocks. So do long ones, since the cache must hold all that are under way.
// Short ones share a block.
struct Turns {
  Turns(int64_t points, int64_t terms) : threads(kThreads / 2) {
    constexpr int64_t kManyThreads = 1 << 18;
    while (threads < std::min<int64_t>(terms, kMostTurnThreads) &&
           (points / terms * threads < kManyThreads || 16 * threads < terms))
      threads *= 2;
    const int64_t batches = std::clamp<int64_t>(points / kManyThreads / 4, 1, 8);
    run = std::max<int64_t>(batches * threads / terms, 1) * terms;
  }

  int threads;
  // The consecutive points that a block takes, which make whole rows.
  uint64_t run;
};

template <bool kIsSum, DType kType>
__device__ __forceinline__ void apply(Deferred<kType> term) {
  if constexpr (!kIsSum) {
    *term.address = packed<kType>(term.value);
  } else if (kType == f64 || !(of::abs(term.value) < 0x1p-100f)) {
    atomicAdd(term.address, term.value);
  } else {
    // The atomic flushes subnormal floats, which shows only beside so small a term.
    swap_in(term.address, term.value, Sum());
  }
}

template <class Point, DType kType, bool kIsSum, class Body>
__global__ void __launch_bounds__(kMostTurnThreads, 1)
    turn_kernel(const typename Point::Mapping mapping, Reporter reporter, const uint64_t run,
                const Body of_batch) {
  const Body body = of_batch;
  constexpr unsigned kFree = ~0u;
  const unsigned thread = threadIdx.x, slots = kSlotsOfThread * blockDim.x;
  extern __shared__ unsigned bids[];
  for (unsigned slot = thread; slot < slots; slot += blockDim.x) bids[slot] = kFree;
  __syncthreads();

  await_turn();
  for (uint64_t start = blockIdx.x * run; start < mapping.points; start += gridDim.x * run) {
    const uint64_t end = start + run < mapping.points ? start + run : mapping.points;
    for (uint64_t first = start; first < end; first += blockDim.x) {
      Deferred<kType> term;
      if (first + thread < end) body(Point{mapping, first + thread, 0, reporter}, term);
      const unsigned hash = unsigned(reinterpret_cast<uintptr_t>(term.address)) * 0x9e3779b1u;
      unsigned* const bid = bids + __umulhi(hash, slots);
      bool waits = term.address && !(kIsSum && term.value == 0);
      do {
        if (waits) atomicMin(bid, thread);
        __syncthreads();
        const bool wins = waits && atomicCAS(bid, thread, kFree) == thread;
        if (wins) apply<kIsSum>(term);
        waits &= !wins;
      } while (__syncthreads_or(waits));
    }
  }
}

}  // namespace cuda
}  // namespace of
