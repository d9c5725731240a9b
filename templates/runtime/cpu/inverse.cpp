#include "runtime/core/inverse.h"

#include <algorithm>

namespace of {

void invert(const Call&, std::initializer_list<Inverse> inverses) {
  for (const Inverse& inverse : inverses) {
    const int64_t *keys = inverse.keys.data, count = inverse.count(), elements = inverse.elements();
    const Table& starts = inverse.starts;
    const bool is_shuffled = !std::is_sorted(keys, keys + count);
    // A counting sort. Each entry first holds where its element ends, and is then counted down.
    for (int64_t element = 0; element <= elements; ++element) starts.set(0, element);
    for (int64_t at = 0; at < count; ++at) {
      const int64_t element = std::max<int64_t>(keys[at], 0);
      if (element < elements) starts.set(starts.get(element) + 1, element);
    }
    for (int64_t element = 1; element <= elements; ++element)
      starts.set(starts.get(element - 1) + starts.get(element), element);
    for (int64_t at = count - 1; at >= 0; --at) {
      if (keys[at] < 0 || keys[at] >= elements) continue;
      const int64_t place = starts.get(keys[at]) - 1;
      starts.set(place, keys[at]);
      if (is_shuffled) inverse.order.set(at, place);
    }
    starts.set(is_shuffled, elements + 1);
  }
}

}  // namespace of
