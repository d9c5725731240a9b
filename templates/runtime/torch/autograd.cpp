// The Autograd kernel: records a call for reverse mode, and carries tangents forward.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "runtime/torch/arguments.h"
#include "runtime/torch/node.h"

namespace of {
namespace {

bool needs_grad(const Tensor& tensor) {
  return tensor.requires_grad() && at::GradMode::is_enabled();
}

// Whether some input that has a gradient formula satisfies a predicate.
bool any_differentiable(const Frame& frame, bool (*predicate)(const Tensor&)) {
  return frame.op.derivative && std::ranges::any_of(frame.op.derivative->gradients,
                                                    [&](const Derivative::Gradient& gradient) {
                                                      const Tensor* input =
                                                          frame.tensor(gradient.position);
                                                      return input && predicate(*input);
                                                    });
}

void run_functional(const Frame& frame, c10::DispatchKeySet below) {
  const Op& op = frame.op;
  const bool carries_tangent = any_differentiable(frame, has_tangent);
  decltype(make_node<BackwardNode>(frame)) node;
  if (any_differentiable(frame, needs_grad)) node = make_node<BackwardNode>(frame);
  Stack values = carries_tangent ? frame.declared() : Stack();
  const DType dtype = carries_tangent ? promoted_dtype(frame) : DType();
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    frame.redispatch(below);
  }

  for (int i = 0; node && i < op.results; ++i) {
    torch::autograd::set_history(is_constant_result(op, i) ? Tensor() : frame.result(i), node);
  }
  if (carries_tangent) {
    for (int i = 0; i < op.results; ++i) values.emplace_back(frame.result(i));
    const Tensors tangents = result_tangents(frame.overload, dtype, std::move(values));
    for (int i = 0; i < op.results; ++i) {
      if (tangents[i].defined())
        frame.result(i)._set_fw_grad(tangents[i], /*level=*/0, /*is_inplace_op=*/false);
    }
  }
  if (node) node->save_results(frame, /*is_inplace_on_view=*/false);
}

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
      const Tensor* input = frame.tensor(position);
      if (input && input->is_same(target)) arguments[position] = input->clone();
    }
    return write_through_functional(frame, std::move(arguments));
  }

  decltype(make_node<BackwardNode>(frame)) node;
  if (records) node = make_node<BackwardNode>(frame);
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

void run_out(const Frame& frame, c10::DispatchKeySet below) {
  const Tensors targets = frame.target_tensors();
  if (any_differentiable(frame, needs_grad) || std::ranges::any_of(targets, needs_grad)) {
    torch::autograd::throw_error_out_requires_grad(frame.op.name);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      !any_differentiable(frame, has_tangent) && std::ranges::none_of(targets, has_tangent),
      frame.op.name, ": forward-mode differentiation does not support out= arguments");
  {
    const at::AutoDispatchBelowAutograd guard;
    frame.redispatch(below);
  }
  for (size_t i = 0; i < targets.size(); ++i) frame.result(i) = targets[i];
}

}  // namespace

void run_autograd(const Frame& frame, c10::DispatchKeySet keys) {
  const c10::DispatchKeySet below = keys & c10::after_autograd_keyset;
  switch (frame.overload.mode) {
    case Mode::functional:
      return run_functional(frame, below);
    case Mode::inplace:
      return run_inplace(frame, below);
    case Mode::out:
      return run_out(frame, below);
  }
}

}  // namespace of
