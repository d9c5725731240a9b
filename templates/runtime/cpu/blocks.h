// Cuts a pointwise call into blocks that a kernel can run over with whole vectors.
//
// A block's operands are contiguous, in the compute type and a whole number of vectors
// long. Operands that are not so in memory pass through small buffers, where the tail is
// padded with copies of its last element. So each op compiles one loop, and every element
// runs the same instructions whatever its position, the strides and the thread count.
#pragma once

#include "runtime/core/call.h"

namespace of {

// Thrown by a kernel for the first element of a block that fails a check.
struct ElementFault {
  const char* message;
  int64_t index;
};

struct BlockKernel {
  // Takes a pointer for each input, then one for each result, which is null if unwanted.
  using Function = void (*)(const void* body, void* const* data, int64_t count);

  Function run;
  // Runs only the checks, if there are any.
  Function validate;
  const void* body;
  const int* input_positions;
  int inputs;
  int results;
  bool returns_bool;
  int lanes;
  int64_t grain;
  // Of each input and result, unless they all have the call's.
  const DType* dtypes = nullptr;
  // See Iteration.
  int numbering = -1;
};

void run_blocks(const Call& call, const BlockKernel& kernel);

}  // namespace of
