// Sums a gradient over the axes along which its input was broadcast.
//
// Autograd's engine would do that, but torch's sum on the CPU rounds differently for each number
// of threads. This one cuts the gradient into pieces that depend on its shape alone.
#pragma once

#include <ATen/core/Tensor.h>

namespace of {

// For each axis of an input, whether it has length 1.
using UnitAxes = c10::SmallVector<bool, 8>;
UnitAxes unit_axes(c10::SymIntArrayRef sizes);

// Whether torch might give a sum of these elements to several threads.
bool is_summed_in_parallel(const at::Tensor& tensor);

// Leaves to the engine what it does reproducibly: small sums, CUDA's, and dropping axes.
at::Tensor unbroadcast(at::Tensor gradient, const UnitAxes& input);

// Defines `_opforge_sum`, the private op as which a compiled graph keeps that sum.
void define_sum();

}  // namespace of
