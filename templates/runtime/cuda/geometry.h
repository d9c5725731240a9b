// How a pointwise call is laid over CUDA threads. This is plain host arithmetic.
//
// A thread takes one *point* at a time: a run of `width` elements along axis 0. Points
// are numbered, and a kernel strides over the numbers, so any grid covers them all.
#pragma once

#include <functional>

#include "runtime/core/iteration.h"

namespace of::cuda {

constexpr int kThreads = 256;
// Threads that exchange values through registers. A warp holds a whole number of squads, so
// nothing depends on its size, not even the order of a sum.
constexpr int kSquad = 32;
constexpr int kVectorBytes = 16;
// The axes that a kernel's parameters have room for. The host loops over any others.
constexpr int kKernelAxes = 10;

// Settings with which small tests reach the code that huge tensors need.
struct Limits {
  int64_t max_blocks = 0x7fffffff;
  bool allows_32bit = true;

  // From OPFORGE_CUDA_MAX_BLOCKS and OPFORGE_CUDA_FORCE_64BIT.
  static Limits current();
};

// The one place that sizes a grid.
unsigned grid_size(int64_t items, int64_t items_per_block, const Limits& limits);

struct Geometry {
  struct Axis {
    int64_t size;
    // For each operand, then for the two coordinates that `extents` bound.
    int64_t strides[kMaxOperands + 2];
  };

  int width;
  bool fits_32bit;
  // Whether the points are wide, and every tensor is one dense run. Offsets are then 64-bit.
  bool is_flat;
  int64_t points;
  int axes;
  // A point's number, written in the mixed radix of these sizes, gives its place.
  Axis axis[kKernelAxes];
  // Sizes are rounded up to whole points and tiles. These are the true lengths of axis 0
  // and of the axis that is tiled with it.
  int64_t extents[2];
  char* data[kMaxOperands];
  // The stride between the elements of a point.
  int64_t steps[kMaxOperands];
  // Whether a whole point is one aligned access.
  bool is_packed[kMaxOperands];
};

// Calls `launch` with geometries that together cover the iteration exactly once.
void for_each_geometry(const Iteration& iteration, int input_size, int result_size,
                       const Limits& limits, const std::function<void(const Geometry&)>& launch);
// The same where each operand has its own element size. A wide point has a vector of the largest.
void for_each_geometry(const Iteration& iteration, const int* sizes, int largest,
                       const Limits& limits, const std::function<void(const Geometry&)>& launch);

}  // namespace of::cuda
