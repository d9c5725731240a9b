// The order in which a pointwise kernel visits its elements.
#pragma once

#include "runtime/core/call.h"

namespace of {

// Axes of length 1 are dropped, so no tensor that fits in an int64 has more.
constexpr int kMaxAxes = 64;

// Note [Positions]
// A body that draws random numbers takes each element's position as an input. Its argument is a
// number: how many of the last axes count, in row-major order. Those of vmap do not. The input is
// walked like a contiguous tensor at this address, but its offsets are its values, and it is never
// dereferenced.
constexpr uintptr_t kOrigin = 4096;

// The inputs and results of a kernel, broadcast to one shape. Axis 0 is the one along
// which the results are densest, and axes that every operand walks as one are merged.
struct Iteration {
  Iteration(const Call& call, const int* input_positions, int inputs, int results,
            int numbering = -1);

  int inputs;
  // The input that gives positions, or -1.
  int numbering;
  int operands;
  // The inputs, then the results.
  const Argument* arguments[kMaxOperands];
  int axes;
  int64_t sizes[kMaxAxes];
  int64_t strides[kMaxAxes][kMaxOperands];

 private:
  void number(const Argument& lead);

  Argument positions_;
  std::vector<int64_t> position_strides_;
};

}  // namespace of
