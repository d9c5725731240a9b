#pragma once

#include <cuda_runtime.h>

#include <numeric>
#include <vector>

namespace cub {

template <class Word>
struct DoubleBuffer {
  Word *current, *other;
  Word* Current() const { return current; }
};

struct DeviceRadixSort {
  template <class Word>
  static cudaError_t SortPairs(void* storage, size_t& bytes, DoubleBuffer<Word>& keys,
                               DoubleBuffer<Word>& values, Word count, int low, int high,
                               cudaStream_t) {
    if (!storage) return bytes = 1, cudaSuccess;
    std::vector<Word> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](Word at) {
      return uint64_t{keys.current[at]} << (64 - high) >> (64 - high + low);
    });
    for (DoubleBuffer<Word>* each : {&keys, &values}) {
      for (Word at = 0; at < count; ++at) each->other[at] = each->current[order[at]];
      std::swap(each->current, each->other);
    }
    return cudaSuccess;
  }
};

}  // namespace cub
