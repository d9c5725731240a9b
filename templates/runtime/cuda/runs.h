// Sorts the terms of an indexed sum, so that those of each element lie together.
#pragma once

#include "runtime/core/inverse.h"

namespace of {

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
