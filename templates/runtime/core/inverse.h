// The inverse of a function that has been tabulated.
#pragma once

#include <initializer_list>

#include "runtime/core/views.h"

namespace of {

// The positions p with keys[p] == k are order[starts[k]] up to order[starts[k + 1] - 1], and
// rise. `starts` has one more entry, after the one for the last key's end. If that is zero,
// the keys were sorted already: `order` is then the identity, and is left unwritten.
struct Inverse {
  using Table = View<i64, 1>;

  Inverse(const Table& keys, const Table& starts, const Table& order)
      : keys(keys.data),
        starts(starts.data),
        order(order.data),
        count(keys.footprint.span),
        cells(starts.footprint.span - 2) {}
  Inverse() = default;

  // Those outside [0, cells) belong to no cell.
  const int64_t* keys;
  int64_t* starts;
  int64_t* order;
  int64_t count;
  int64_t cells;
};

// Fills `starts` and `order`. Each back end defines this.
void invert(const Call& call, std::initializer_list<Inverse> inverses);

}  // namespace of
