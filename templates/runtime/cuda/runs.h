// Sorts the terms of an indexed sum, so that those of each element lie together.
#pragma once

#include "runtime/core/table.h"

namespace of {

// Sorts `keys` stably, and `order` with them. Either table may end up in other memory, which
// lasts until the next sort. No key is above `elements`, and one that equals it belongs to no
// element.
//
// The ranks from firsts[r] up to lasts[r] then have one key, and each element's are exactly one
// such run. There are as many runs as elements or keys, whichever are fewer, so some may be empty.
void sort_runs(const Call& call, Table& keys, Table& order, const Table& firsts, const Table& lasts,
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
