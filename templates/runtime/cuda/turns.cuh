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
// by side in memory. A sum has so many `elements`, of which so many need a float32 copy.
inline bool takes_turns(int64_t rows, int64_t terms, int64_t sharing, int64_t elements,
                        int64_t copied) {
  const int64_t all = multiply(rows, terms);
  // Long runs are quicker, and more accurate, in chunks.
  if (elements && all / 8 > elements) return false;
  if (copied / 4 > std::max<int64_t>(all, 1 << 16)) return false;
  // Such rows are quicker sorted, but for a sort's launches, of which long rows take more.
  if (sharing >= 4 && all > (terms <= 1 << 12 ? 1 << 17 : 1 << 19)) return false;
  // The other methods get through terms as fast as 64 blocks do, after a slow start.
  return rows >= 64 || terms <= (1 << 18) / (64 - rows);
}

namespace cuda {

constexpr int kMostTurnThreads = 1024;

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

// A block's shared memory.
template <DType kType>
class Queue {
 public:
  // So few threads then share a slot by chance that three or four rounds serve them all.
  static constexpr int kSlotsOfThread = 8;
  static constexpr size_t kBytesOfThread =
      sizeof(Deferred<kType>) + kSlotsOfThread * sizeof(unsigned);

  __device__ __forceinline__ explicit Queue(char* memory)
      : waiting_(reinterpret_cast<Deferred<kType>*>(memory)),
        bids_(reinterpret_cast<unsigned*>(waiting_ + blockDim.x)) {
    for (int i = 0; i < kSlotsOfThread; ++i) bids_[i * blockDim.x + threadIdx.x] = kFree;
    __syncthreads();
  }

  // Every thread of the block must call this.
  template <bool kIsSum>
  __device__ __forceinline__ void apply_in_order(Deferred<kType> term) const {
    const unsigned thread = threadIdx.x, slot = slot_of(term);
    // Adding a zero could change only the sign of another, as in the bins.
    bool waits = term.address && !(kIsSum && term.value == 0);
    int round = 0;
    do {
      const bool is_last = ++round == kRounds;
      if (waits) atomicMin(bids_ + slot, thread);
      if (is_last) waiting_[thread] = waits ? term : Deferred<kType>();
      __syncthreads();
      const bool wins = waits && atomicCAS(bids_ + slot, thread, kFree) == thread;
      if (wins) apply<kIsSum>(term);
      if (wins && is_last) {
        for (unsigned later = thread + 1; later < blockDim.x; ++later) {
          const Deferred<kType> other = waiting_[later];
          if (other.address && slot_of(other) == slot) apply<kIsSum>(other);
        }
      }
      waits &= !wins && !is_last;
    } while (__syncthreads_or(waits));
  }

 private:
  static constexpr unsigned kFree = ~0u;
  // A crowd would take a round for each term. So the last round's winner serves all of its slot.
  static constexpr int kRounds = 8;

  __device__ __forceinline__ static unsigned slot_of(Deferred<kType> term) {
    const unsigned hash = unsigned(reinterpret_cast<uintptr_t>(term.address)) * 0x9e3779b1u;
    return __umulhi(hash, kSlotsOfThread * blockDim.x);
  }

  Deferred<kType>* const waiting_;
  unsigned* const bids_;
};

template <class Point, DType kType, bool kIsSum, class Body>
__global__ void __launch_bounds__(kMostTurnThreads, 1)
    turn_kernel(const typename Point::Mapping mapping, Reporter reporter, const uint64_t run,
                const Body of_batch) {
  const Body body = of_batch;
  extern __shared__ __align__(8) char memory[];
  const Queue<kType> queue(memory);
  await_turn();
  for (uint64_t start = blockIdx.x * run; start < mapping.points; start += gridDim.x * run) {
    const uint64_t end = start + run < mapping.points ? start + run : mapping.points;
    for (uint64_t first = start; first < end; first += blockDim.x) {
      Deferred<kType> term;
      if (first + threadIdx.x < end) body(Point{mapping, first + threadIdx.x, 0, reporter}, term);
      queue.template apply_in_order<kIsSum>(term);
    }
  }
}

}  // namespace cuda
}  // namespace of
