// Runs an op's derivative formulas, fused or as ops that autograd records.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include "runtime/torch/overload.h"

namespace of {

using torch::autograd::variable_list;

inline bool has_tangent(const Tensor& tensor) { return tensor._fw_grad(/*level=*/0).defined(); }

inline bool can_have_gradient(const Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

// Whether anything might differentiate or batch what is computed from this value.
bool is_watched(const IValue& value);

// The gradient of each input that is wanted, in the order of Derivative::gradients. It has
// the results' shape and dtype; the node and the engine sum and cast it. `values` are
// the op's arguments and results, with None for a tensor that no wanted formula names.
variable_list input_gradients(const Overload& functional, DType dtype, Stack values,
                              variable_list grads, const std::vector<bool>& wanted);

// The tangent of each result, given the op's arguments, which carry theirs, and results.
Tensors result_tangents(const Overload& functional, DType dtype, Stack values);

[[noreturn]] void refuse_past_order(const Op& op);

// A gradient or a tangent of the op. At a grad_order of 1, differentiating it in turn raises.
Tensor limit_order(const Op& op, Tensor derivative);

inline bool is_constant_result(const Op& op, int result) {
  return std::ranges::count(op.derivative->constant_results, result);
}

}  // namespace of
