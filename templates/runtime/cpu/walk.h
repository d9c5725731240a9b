// Shares a stage's points among threads, in the order of memory.
#pragma once

#include "runtime/core/nest.h"

namespace of {

// One thread's place in a stage. Along the axis of the lanes, a step is a stretch of points.
struct Walk {
  struct Digit {
    int axis;
    int64_t step, extent;
  };

  // Takes up to `limit` steps along the innermost moving axis, and says how many.
  int64_t advance(int64_t limit);

  const char* op;
  int axes;
  // Innermost first. Those before `first_moving` take a single step.
  Digit digits[kMaxLoops];
  int first_moving;
  int64_t at[kMaxLoops];
  // What each of those steps adds to each axis.
  int64_t steps[kMaxLoops];
};

// An axis of which a body takes several points at once.
struct Jam {
  int axis = -1;
  int points = 1;
};

using Visit = void (*)(const void* body, Walk& walk, int64_t steps);

void run_walks(const Nest& nest, int form, Jam jam, const void* body, Visit visit);

// The pieces to cut reductions into. `stride` is that of their loops.
int64_t chunks(int64_t points, int64_t length, int64_t stride);

}  // namespace of
