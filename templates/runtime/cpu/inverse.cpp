#include "runtime/core/inverse.h"

#include <algorithm>
#include <numeric>

namespace of {

void invert(const Call&, std::initializer_list<Inverse> inverses) {
  for (const auto& [keys, starts, order, count, cells] : inverses) {
    const bool is_shuffled = !std::is_sorted(keys, keys + count);
    std::fill_n(starts, cells + 2, 0);
    // A counting sort. Each entry first holds where its cell ends, and is then counted down.
    for (int64_t at = 0; at < count; ++at) {
      if (keys[at] < cells) ++starts[std::max<int64_t>(keys[at], 0)];
    }
    std::partial_sum(starts, starts + cells + 1, starts);
    for (int64_t at = count - 1; at >= 0; --at) {
      if (keys[at] < 0 || keys[at] >= cells) continue;
      const int64_t place = --starts[keys[at]];
      if (is_shuffled) order[place] = at;
    }
    starts[cells + 1] = is_shuffled;
  }
}

}  // namespace of
