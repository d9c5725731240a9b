// The inverse of a function that has been tabulated, such as the element of each term of a sum.
#pragma once

#include <initializer_list>

#include "runtime/core/table.h"

namespace of {

// The positions p with keys[p] == k are order[starts[k]] up to order[starts[k + 1] - 1], and
// rise. `starts` has one more entry, after the one for the last key's end. If that is zero,
// the keys were sorted already: `order` is then the identity, and is left unwritten.
struct Inverse {
  OF_INLINE int64_t count() const { return keys.footprint.span; }
  OF_INLINE int64_t elements() const { return starts.footprint.span - 2; }

  // Those outside [0, elements) belong to no element.
  Captured<i64, 1> keys;
  Table starts;
  Table order;
};

// Fills `starts` and `order`. Each back end defines this.
void invert(const Call& call, std::initializer_list<Inverse> inverses);

// Sorts `keys` stably, and `order` with them. Either table may end up in other memory, which
// lasts until the next sort. No key is above `elements`, and one that equals it belongs to no
// element.
//
// The ranks from firsts[r] up to lasts[r] then have one key, and each element's are exactly one
// such run. There are as many runs as elements or keys, whichever are fewer, so some may be empty.
// Each back end defines this.
void sort_runs(const Call& call, Table& keys, Table& order, const Table& firsts, const Table& lasts,
               int64_t elements);

// Says of each position whether no later one has its key. Keys are as for `sort_runs`, whose memory
// this takes over. Only CUDA defines it.
void flag_last(const Call& call, const Table& keys, const Captured<boolean, 1>& wins,
               int64_t elements);

// A position over a size. Most nests have one loop that is longer than 1, and need no division.
template <class Index>
OF_INLINE Index times(Index position, Index size) {
  return size == 1 ? position : position < size ? 0 : Wrapping<Index>(position) / size;
}

template <class Index>
OF_INLINE Index rest(Index position, Index size) {
  return position - times(position, size) * size;
}

}  // namespace of
