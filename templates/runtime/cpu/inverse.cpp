#include "runtime/core/inverse.h"

#include <algorithm>

namespace of {

void invert(const Call&, std::initializer_list<Inverse> inverses) {
  for (const Inverse& inverse : inverses) {
    const int64_t *keys = inverse.keys.data, count = inverse.count(), cells = inverse.cells();
    const Table& starts = inverse.starts;
    const bool is_shuffled = !std::is_sorted(keys, keys + count);
    // A counting sort. Each entry first holds where its cell ends, and is then counted down.
    for (int64_t cell = 0; cell <= cells; ++cell) starts.set(0, cell);
    for (int64_t at = 0; at < count; ++at) {
      const int64_t cell = std::max<int64_t>(keys[at], 0);
      if (cell < cells) starts.set(starts.get(cell) + 1, cell);
    }
    for (int64_t cell = 1; cell <= cells; ++cell)
      starts.set(starts.get(cell - 1) + starts.get(cell), cell);
    for (int64_t at = count - 1; at >= 0; --at) {
      if (keys[at] < 0 || keys[at] >= cells) continue;
      const int64_t place = starts.get(keys[at]) - 1;
      starts.set(place, keys[at]);
      if (is_shuffled) inverse.order.set(at, place);
    }
    starts.set(is_shuffled, cells + 1);
  }
}

}  // namespace of
