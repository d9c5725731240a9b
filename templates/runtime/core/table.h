// A table of positions, which a stage fills for a later one.
#pragma once

#include "runtime/core/views.h"

namespace of {

// The narrow versions of a stage see only the low halves of the entries, as a tensor of int32. The
// high halves follow those in memory, if any entry can need them.
struct Table : Captured<i32, 1> {
  Table() = default;
  Table(const Strided& lows, bool is_wide) : Captured(lows), is_wide(is_wide) {}

  using View::get;
  OF_INLINE int64_t get(int64_t at) const {
    return uint32_t(data[at]) | (is_wide ? int64_t{data[footprint.span + at]} << 32 : 0);
  }

  OF_INLINE void set(int64_t value, int64_t at) const {
    data[at] = int32_t(value);
    if (is_wide) data[footprint.span + at] = int32_t(value >> 32);
  }

  bool is_wide;
};

// Its entries are between 0 and `limit`.
inline Table table(const Call& call, int number, int64_t size, int64_t limit) {
  const bool is_wide = limit >= kNarrowLimit;
  return Table(allocate(call, number, is_wide ? i64 : i32, 1, &size), is_wide);
}

}  // namespace of
