// The order in which a pointwise kernel visits its elements.
#pragma once

#include "runtime/core/call.h"

namespace of {

// Axes of length 1 are dropped, so no tensor that fits in an int64 has more.
constexpr int kMaxAxes = 64;

// The inputs and results of a kernel, broadcast to one shape. Axis 0 is the one along
// which the results are densest, and axes that every operand walks as one are merged.
struct Iteration {
  Iteration(const Call& call, const int* input_positions, int inputs, int results);

  int inputs;
  int operands;
  // The inputs, then the results.
  const Argument* arguments[kMaxOperands];
  int axes;
  int64_t sizes[kMaxAxes];
  int64_t strides[kMaxAxes][kMaxOperands];
};

}  // namespace of
