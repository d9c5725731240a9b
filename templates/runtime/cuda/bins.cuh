// Sums many terms into few elements, in an order that only the sizes and the elements' numbers
// decide.
#pragma once

#include <algorithm>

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

// The chunks to sum each row's terms in. Zero if two copies of its elements do not fit, or if it
// has too few terms to repay clearing them.
inline int64_t row_bin_chunks(int64_t rows, int64_t terms, int64_t elements, int64_t element_size) {
  const int64_t room = cuda::kBinBytes * (cuda::kBinThreads / cuda::kSquad) / 2;
  if (rows <= 0 || elements <= 0 || elements > room / element_size) return 0;
  if (terms < std::max<int64_t>(elements / 4, 64)) return 0;
  const int64_t most = std::max<int64_t>(2048 / rows, 1);
  return std::clamp<int64_t>(terms / std::max<int64_t>(8 * elements, 1024), 1, most);
}

// Each addition waits for memory, but so few take no longer than the launches of a sort.
inline int64_t terms_in_turn(int64_t terms) { return terms <= 32; }

namespace cuda {

// A table has a row for each row of the points, or one for them all. In that it has, for each
// element, a column for each chunk of those points.
struct BinLayout {
  template <DType kType>
  BinLayout(const View<kType, 3>& table, int64_t points) {
    // An axis of length 1 has no stride.
    const int64_t row = table.strides[0] ? table.strides[0] : table.footprint.span;
    chunks = int(table.strides[1] ? table.strides[1] : row);
    elements = int(row / chunks);
    rows = table.footprint.span / row;
    terms = points / rows;
    constexpr int kMost = kBinThreads / kSquad;
    squads = std::min<int>(kMost * kBinBytes / (elements * sizeof(Loaded<kType>)), kMost);
    if (rows > 1 && terms <= 2 * kBinThreads) squads = 1;
  }

  // The terms are those of one row.
  int64_t rows, terms;
  int elements, chunks, squads;
};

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
    bin_kernel(const typename Point::Mapping mapping, Reporter reporter, View<kType, 3> table,
               const BinLayout layout, Combine combine, const Body of_batch) {
  const Body body = of_batch;
  table.go_to(running_member());
  using U = Loaded<kType>;
  // A thread loads this many terms before it needs the first.
  constexpr int kAhead = 4;
  const int elements = layout.elements, threads = blockDim.x;
  const int64_t batch = kAhead * threads;
  extern __shared__ __align__(8) char memory[];
  U* const bins = reinterpret_cast<U*>(memory);

  await_turn();
  for (int64_t item = blockIdx.x; item < layout.rows * layout.chunks; item += gridDim.x) {
    const int64_t row = item / layout.chunks, chunk = item - row * layout.chunks;
    for (int at = threadIdx.x; at < layout.squads * elements; at += threads)
      bins[at] = Combine::template kIdentity<U>;
    __syncthreads();
    // The chunks take batches in turn.
    const uint64_t start = row * layout.terms, end = start + layout.terms;
    for (uint64_t first = start + chunk * batch; first < end; first += layout.chunks * batch) {
      Term<U> terms[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const uint64_t number = first + i * threads + threadIdx.x;
        if (number < end) body(Point{mapping, number, 0, reporter}, terms[i]);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
        add_by_squad(bins + threadIdx.x / kSquad * elements, elements, terms[i], combine);
    }
    __syncthreads();
    for (int element = threadIdx.x; element < elements; element += threads) {
      U total = bins[element];
      for (int squad = 1; squad < layout.squads; ++squad)
        total = combine(total, bins[squad * elements + element]);
      table.set(total, row, int64_t{element}, chunk);
    }
    __syncthreads();
  }
}

}  // namespace cuda
}  // namespace of
