#if defined(__HIPCC__)
#include <cstring>
#include <rocprim/rocprim.hpp>
#else
#include <cub/device/device_radix_sort.cuh>
#endif

#include "runtime/core/inverse.h"
#include "runtime/cuda/each.cuh"

namespace of {
namespace {

// Until there is storage, `sort_pairs` only says how much it needs.
#if defined(__HIPCC__)
template <class Word>
using Buffers = rocprim::double_buffer<Word>;
#define Current current

template <class... Arguments>
cudaError_t sort_pairs(Arguments&&... arguments) {
  return rocprim::radix_sort_pairs(arguments...);
}
#else
template <class Word>
using Buffers = cub::DoubleBuffer<Word>;

template <class... Arguments>
cudaError_t sort_pairs(Arguments&&... arguments) {
  return cub::DeviceRadixSort::SortPairs(arguments...);
}
#endif

// The first rank from `low` to `high` whose key is at least this one.
__device__ int64_t search(const Table& keys, int64_t low, int64_t high, int64_t key) {
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    keys.get(middle) < key ? low = middle + 1 : high = middle;
  }
  return low;
}

// With no more elements than keys, each element has a run. Otherwise each rank has, unless it
// continues the one before.
struct FindRun {
  Table keys, firsts, lasts;
  int64_t count, elements;

  __device__ void operator()(int64_t run) const {
    const bool is_by_element = elements <= count;
    const int64_t key = is_by_element ? run : keys.get(run);
    const int64_t first = is_by_element ? search(keys, 0, count, key) : run;
    int64_t last = first;
    if (is_by_element || (key < elements && (run == 0 || keys.get(run - 1) != key))) {
      // Most runs are short, so the search widens from the start.
      int64_t reach = 1;
      while (first + reach < count && keys.get(first + reach) <= key) reach *= 2;
      last =
          search(keys, first + reach / 2, first + reach < count ? first + reach : count, key + 1);
    }
    firsts.set(first, run);
    lasts.set(last, run);
  }
};

// Few keys are ranked by counting, which takes one launch for what sorting does in several.
constexpr int64_t kFewKeys = 4096;

// The keys that are below one, that equal it, and that equal it and come before a place.
struct Counts {
  int below = 0, equal = 0, earlier = 0;

  // A squad counts together. The time goes in waiting for loads, so many are under way at once.
  __device__ Counts(const int32_t* keys, int count, int key, int place) {
    constexpr int kAhead = 16;
    for (int first = threadIdx.x % cuda::kSquad; first < count; first += kAhead * cuda::kSquad) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int at = first + i * cuda::kSquad, other = at < count ? keys[at] : INT32_MAX;
        below += other < key, equal += other == key, earlier += other == key && at < place;
      }
    }
    for (int distance = 1; distance < cuda::kSquad; distance *= 2) {
      below += cuda::partners_value(~0u, below, distance);
      equal += cuda::partners_value(~0u, equal, distance);
      earlier += cuda::partners_value(~0u, earlier, distance);
    }
  }
};

// A squad for each key, and then one for each element if the runs go by element. See FindRun.
struct Rank {
  const int32_t *keys, *order;
  int32_t *sorted_keys, *sorted_order, *firsts, *lasts;
  int count, elements;

  __device__ void operator()(int64_t thread) const {
    const int place = thread / cuda::kSquad;
    const bool is_key = place < count;
    const int key = is_key ? keys[place] : place - count;
    const int position = is_key ? order[place] : 0;
    const Counts counts(keys, count, key, place);
    if (thread % cuda::kSquad) return;
    const int rank = counts.below + counts.earlier, end = counts.below + counts.equal;
    if (is_key) sorted_keys[rank] = key, sorted_order[rank] = position;
    if (!is_key)
      firsts[key] = counts.below, lasts[key] = end;
    else if (elements > count)
      firsts[rank] = rank, lasts[rank] = counts.earlier == 0 && key < elements ? end : rank;
  }
};

void rank_few(const Call& call, Table& keys, Table& order, const Table& firsts, const Table& lasts,
              int elements) {
  const int count = keys.footprint.span;
  auto* sorted = static_cast<int32_t*>(call.tensors->scratch(0, 2 * count * sizeof(int32_t)));
  cuda::each(call, (count + (elements <= count ? elements : 0)) * cuda::kSquad,
             Rank{keys.data, order.data, sorted, sorted + count, firsts.data, lasts.data, count,
                  elements});
  keys.data = sorted, order.data = sorted + count;
}

// Each member of a batch has its keys above those of the one before, so that one sort serves all.
template <bool kIsBack>
struct Repack {
  Table keys, order;
  uint64_t *wide_keys, *wide_order;
  int64_t elements;

  __device__ void operator()(int64_t at) const {
    const int64_t own = running_member() * keys.footprint.span + at;
    const int64_t least = running_member() * (elements + 1);
    if (kIsBack)
      keys.set(wide_keys[own] - least, at), order.set(wide_order[own], at);
    else
      wide_keys[own] = least + keys.get(at), wide_order[own] = order.get(at);
  }
};

// A radix sort of only the bits that keys can have, in one allocation.
template <class Word>
class Sorter {
 public:
  // Without arrays to start from, it makes its own.
  Sorter(const Call& call, int64_t count, int64_t elements, Word* given_keys, Word* given_order)
      : call_(call), count_(count), bits_(64 - __builtin_clzll(elements)) {
    run();
    constexpr int64_t kAlignment = 256;
    const int64_t array = divide_up(count * sizeof(Word), kAlignment) * kAlignment;
    const int arrays = given_keys ? 2 : 4;
    char* memory = static_cast<char*>(call.tensors->scratch(0, arrays * array + bytes_));
    const auto nth = [&](int n) { return reinterpret_cast<Word*>(memory + n * array); };
    keys = {given_keys ? given_keys : nth(2), nth(0)};
    order = {given_order ? given_order : nth(3), nth(1)};
    storage_ = nth(arrays);
  }

  void run() {
    const cudaError_t error = sort_pairs(storage_, bytes_, keys, order, Word(count_), 0, bits_,
                                         static_cast<cudaStream_t>(call_.stream));
    cuda::check_launch(call_.op);
    if (error != cudaSuccess)
      fail(call_.op, std::string("CUDA error: ") + cudaGetErrorString(error));
  }

  Buffers<Word> keys, order;

 private:
  const Call& call_;
  const int64_t count_;
  const int bits_;
  void* storage_ = nullptr;
  size_t bytes_ = 0;
};

void sort_narrow(const Call& call, Table& keys, Table& order, int64_t elements) {
  Sorter<uint32_t> sorter(call, keys.footprint.span, elements,
                          reinterpret_cast<uint32_t*>(keys.data),
                          reinterpret_cast<uint32_t*>(order.data));
  sorter.run();
  keys.data = reinterpret_cast<int32_t*>(sorter.keys.Current());
  order.data = reinterpret_cast<int32_t*>(sorter.order.Current());
}

// A table keeps the halves of its entries apart, and CUB needs them whole.
void sort_wide(const Call& call, const Table& keys, const Table& order, int64_t elements) {
  const int64_t count = keys.footprint.span;
  Sorter<uint64_t> sorter(call, call.batch * count, call.batch * (elements + 1) - 1, nullptr,
                          nullptr);
  cuda::each(call, count,
             Repack<false>{keys, order, sorter.keys.Current(), sorter.order.Current(), elements});
  sorter.run();
  cuda::each(call, count,
             Repack<true>{keys, order, sorter.keys.Current(), sorter.order.Current(), elements});
}

}  // namespace

void sort_runs(const Call& call, Table& keys, Table& order, const Table& firsts, const Table& lasts,
               int64_t elements) {
  const int64_t count = keys.footprint.span;
  if (count == 0 || elements == 0) return;
  if (keys.is_wide || order.is_wide || call.batch > 1 || !cuda::Limits::current().allows_32bit)
    sort_wide(call, keys, order, elements);
  else if (count <= kFewKeys)
    return rank_few(call, keys, order, firsts, lasts, elements);
  else
    sort_narrow(call, keys, order, elements);
  cuda::each(call, firsts.footprint.span, FindRun{keys, firsts, lasts, count, elements});
}

}  // namespace of
