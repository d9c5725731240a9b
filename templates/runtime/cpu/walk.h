// Shares a stage's points among threads, in the order of memory.
#pragma once

#include "runtime/core/nest.h"

namespace of {

// One thread's place in a stage. Along the axis of the lanes, a step is a stretch of points.
struct Walk {
  struct Digit {
    int axis;
    int64_t step, extent, steps;
  };
  // Steps that need no further call: so many runs along the innermost digit, of one length.
  struct Leg {
    int64_t runs, length;
  };

  // Takes up to `limit` steps.
  Leg advance(int64_t limit);

  const char* op;
  // Along the axis of the lanes: how much a step takes, and where the axis ends.
  int64_t stretch, extent;
  // The axes that take more than one step, innermost first.
  Digit digits[kMaxLoops];
  int moving;
  int64_t at[kMaxLoops];
  // What a step adds to each axis, and what more it adds after a whole run.
  int64_t steps[kMaxLoops], carries[kMaxLoops];
};

// An axis of which a body takes several points at once.
struct Jam {
  int axis = -1;
  int points = 1;
};

using Visit = void (*)(const void* body, Walk& walk, int64_t steps);

void run_walks(const Nest& nest, int version, Jam jam, const void* body, Visit visit);

// How many threads should divide each point's elements, of the `most` that could. `work` counts
// the terms of all points. Results do not depend on the answer.
int64_t shares(int64_t points, int64_t most, int64_t work);

// Which of so many threads takes a key. Sixteen neighbours go together, since a core's prefetcher
// runs on into the next row. Multiplying by 2**64 over the golden ratio mixes the rest of the key
// into the high bits, so that keys in any pattern spread evenly.
OF_INLINE int64_t owner(int64_t key, int64_t threads) {
  return threads == 1 ? 0 : (uint64_t(key >> 4) * 0x9E3779B97F4A7C15 >> 32) * threads >> 32;
}

// Asking ahead for another thread's row would take it out of that thread's cache.
OF_INLINE int64_t if_own(int64_t later, int64_t now, int64_t threads) {
  return owner(later, threads) == owner(now, threads) ? later : now;
}

// The pieces to cut rows into, each of which sums so many columns for itself. At least one.
int64_t strips(int64_t rows, int64_t columns);

}  // namespace of
