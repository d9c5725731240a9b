// Sums many terms into few elements, in an order that only the sizes and the elements' numbers
// decide.
#pragma once

#include "runtime/cuda/faults.cuh"
#include "runtime/cuda/launch.cuh"
#include "runtime/cuda/nest.h"

namespace of {

// What one point adds. It has no element if the point adds nothing.
template <class U>
struct Term {
  int element = -1;
  U value = {};
};

namespace cuda {

// Every lane of the squad must call this. Of the lanes that share an element, the first gathers the
// others' values in order, and alone updates it.
template <class U, class Combine>
__device__ __forceinline__ void add_by_squad(U* bins, int elements, Term<U> term, Combine combine) {
  const int lane = threadIdx.x % kSquad;
  unsigned peers = vote(term.element >= 0);
  for (int bit = 1; bit < elements; bit *= 2) {
    const unsigned set = vote(term.element & bit);
    peers &= term.element & bit ? set : ~set;
  }
  const bool leads = term.element >= 0 && __ffs(peers) - 1 == lane;
  U total = term.value;
  for (unsigned rest = leads ? peers & (peers - 1) : 0; vote(rest); rest &= rest - 1) {
    const U other = U(value_of(~0u, +term.value, rest ? __ffs(rest) - 1 : lane));
    if (rest) total = combine(total, other);
  }
  if (leads) bins[term.element] = combine(bins[term.element], total);
  sync_squad();
}

template <class Point, DType kType, class Combine, class Body>
__global__ void __launch_bounds__(kBinThreads)
    bin_kernel(const typename Point::Mapping mapping, Reporter reporter, const View<kType, 2> table,
               int elements, int chunks, Combine combine, const Body body) {
  using U = Loaded<kType>;
  // A thread loads this many terms before it needs the first.
  constexpr int kAhead = 4, kSquads = kBinThreads / kSquad;
  constexpr int64_t kBatch = kAhead * kBinThreads;
  extern __shared__ __align__(8) char memory[];
  U* const bins = reinterpret_cast<U*>(memory);

  await_turn();
  for (int chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) {
    for (int at = threadIdx.x; at < kSquads * elements; at += kBinThreads)
      bins[at] = Combine::template kIdentity<U>;
    __syncthreads();
    // The chunks take batches in turn.
    for (uint64_t first = chunk * kBatch; first < mapping.points; first += chunks * kBatch) {
      Term<U> terms[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const uint64_t number = first + i * kBinThreads + threadIdx.x;
        if (number < mapping.points) body(Point{mapping, number, 0, reporter}, terms[i]);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
        add_by_squad(bins + threadIdx.x / kSquad * elements, elements, terms[i], combine);
    }
    __syncthreads();
    for (int element = threadIdx.x; element < elements; element += kBinThreads) {
      U total = bins[element];
      for (int squad = 1; squad < kSquads; ++squad)
        total = combine(total, bins[squad * elements + element]);
      table.set(total, element, chunk);
    }
    __syncthreads();
  }
}

}  // namespace cuda
}  // namespace of
