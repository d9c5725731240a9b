// Finds the last position of each key, in a table of slots that atomics fill in any order.
#include "runtime/core/inverse.h"
#include "runtime/cuda/each.cuh"

namespace of {
namespace {

// With more elements than this for each key, the keys are hashed.
constexpr int64_t kSparse = 8;

// A slot is zero, or one more than the latest position so far of the key that has taken it. Of two
// positions that meet there the earlier loses, so all but the last do in the end.
template <class Word>
struct Compete {
  Table keys;
  Captured<boolean, 1> wins;
  Word* slots;
  int64_t elements, slot_count;

  __device__ void operator()(int64_t turn) const {
    // From the end, so that most of a crowded key's positions lose without an atomic.
    const int64_t position = keys.footprint.span - 1 - turn, key = keys.get(position);
    if (key == elements) return wins.set(false, position);
    const bool is_hashed = slot_count < elements;
    const Word mark = position + 1;
    for (uint64_t at = is_hashed ? key * 0x9e3779b97f4a7c15u >> 24 : key;; ++at) {
      Word* slot = slots + running_member() * slot_count + (is_hashed ? at & (slot_count - 1) : at);
      Word rival = *static_cast<volatile Word*>(slot);
      if (rival == 0) rival = atomicCAS(slot, Word{0}, mark);
      if (rival == 0) return;
      if (is_hashed && keys.get(int64_t(rival - 1)) != key) continue;
      if (rival < mark) rival = atomicMax(slot, mark);
      return wins.set(false, int64_t((rival < mark ? rival : mark) - 1));
    }
  }
};

template <class Word>
void compete(const Call& call, const Table& keys, const Captured<boolean, 1>& wins,
             int64_t elements) {
  const int64_t count = keys.footprint.span;
  const int64_t slot_count =
      elements <= kSparse * count ? elements : int64_t{4} << (63 - __builtin_clzll(count));
  const int64_t bytes = call.batch * slot_count * sizeof(Word);
  auto* slots = static_cast<Word*>(call.tensors->scratch(0, bytes));
  const auto stream = static_cast<cudaStream_t>(call.stream);
  if (slots) cudaMemsetAsync(slots, 0, bytes, stream);
  cudaMemsetAsync(wins.data, true, (call.batch - 1) * wins.batch_bytes + count, stream);
  cuda::each(call, count, Compete<Word>{keys, wins, slots, elements, slot_count});
}

}  // namespace

void flag_last(const Call& call, const Table& keys, const Captured<boolean, 1>& wins,
               int64_t elements) {
  if (keys.footprint.span == 0) return;
  if (keys.footprint.span < UINT32_MAX && cuda::Limits::current().allows_32bit)
    compete<unsigned>(call, keys, wins, elements);
  else
    compete<unsigned long long>(call, keys, wins, elements);
}

}  // namespace of
