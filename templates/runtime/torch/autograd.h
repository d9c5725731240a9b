// The rules of autograd that hold for every kind of op.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "runtime/torch/compat.h"
#include "runtime/torch/derivatives.h"

namespace of {

inline bool needs_grad(const Tensor& tensor) {
  return tensor.requires_grad() && at::GradMode::is_enabled();
}

// Whether some input that can have a gradient satisfies a predicate.
bool any_differentiable(const Frame& frame, bool (*predicate)(const Tensor&));

void run_out(const Frame& frame, c10::DispatchKeySet below);

template <class Node>
void run_inplace(const Frame& frame, c10::DispatchKeySet below) {
  const Op& op = frame.op;
  const Tensor target = frame[op.target].toTensor();
  const bool records = needs_grad(target) || any_differentiable(frame, needs_grad);
  torch::autograd::check_inplace(target, records);

  // A tangent, or a history that ends here, is left to `copy_`, which knows how to
  // overwrite both in a view and its base.
  const bool has_formula =
      op.derivative && !is_constant_result(op, 0) &&
      std::ranges::count(op.derivative->gradients, op.target, &Derivative::Gradient::position);
  if ((records && !has_formula) || frame.any_tensor(has_tangent)) {
    Stack arguments = frame.declared();
    for (const int position : op.operands) {
      replace_tensors(arguments[position], [&](const Tensor& input) {
        return input.is_same(target) ? input.clone() : input;
      });
    }
    return write_through_functional(frame, std::move(arguments));
  }

  decltype(make_node<Node>(frame)) node;
  if (records) node = make_node<Node>(frame);
  {
    const at::AutoDispatchBelowAutograd guard;
    frame.redispatch(below);
  }
  frame.result(0) = target;
  if (node) {
    torch::autograd::rebase_history(target, node);
    node->save_results(frame, target.is_view());
  }
}

}  // namespace of
