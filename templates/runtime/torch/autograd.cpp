// The Autograd kernel: records a call for reverse mode, and carries tangents forward.
#include "runtime/torch/autograd.h"

#include <torch/csrc/autograd/functions/utils.h>

#include "runtime/torch/arguments.h"
#include "runtime/torch/node.h"

namespace of {
namespace {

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

}  // namespace

bool any_differentiable(const Frame& frame, bool (*predicate)(const Tensor&)) {
  const Op& op = frame.op;
  const auto holds = [&](int position) { return frame.any_at(position, predicate); };
  if (!op.derivative) return op.body == Body::composite && std::ranges::any_of(op.operands, holds);
  return std::ranges::any_of(op.derivative->gradients, holds, &Derivative::Gradient::position);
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

void run_autograd(const Frame& frame, c10::DispatchKeySet keys) {
  const c10::DispatchKeySet below = keys & c10::after_autograd_keyset;
  switch (frame.overload.mode) {
    case Mode::functional:
      return run_functional(frame, below);
    case Mode::inplace:
      return run_inplace<BackwardNode>(frame, below);
    case Mode::out:
      return run_out(frame, below);
  }
}

}  // namespace of
