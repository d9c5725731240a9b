// The rules of autograd that hold for every kind of op.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "runtime/torch/node.h"

namespace of {

inline bool needs_grad(const Tensor& tensor) {
  return tensor.requires_grad() && at::GradMode::is_enabled();
}

// Whether some input that can have a gradient satisfies a predicate.
bool any_differentiable(const Frame& frame, bool (*predicate)(const Tensor&));

// Raises, unless no result of the call would have a tangent.
void refuse_tangents(const Frame& frame);

// Raises if the new value of a written argument would need a history or a tangent.
void refuse_recorded_writes(const Frame& frame);

void run_out(const Frame& frame, c10::DispatchKeySet below);

// Gives a history and tangents to the results that `run` leaves in the frame. Returns any node.
template <class Node, class Run>
auto record_results(const Frame& frame, Run run) {
  const Op& op = frame.op;
  const bool carries_tangent = any_differentiable(frame, has_tangent);
  decltype(make_node<Node>(frame)) node;
  if (any_differentiable(frame, needs_grad)) node = make_node<Node>(frame);
  Stack arguments = carries_tangent ? frame.declared() : Stack();
  run();

  for (int i = 0; node && i < op.results; ++i) {
    each_tensor(frame.returned(i), [&](const Tensor& result, int) {
      const bool has_history = !is_constant_result(op, i) && can_have_gradient(result);
      torch::autograd::set_history(has_history ? result : Tensor(), node);
    });
  }
  if (carries_tangent && op.grad_order == 0) refuse_tangents(frame);
  if (carries_tangent && op.grad_order > 0) Node::set_tangents(frame, std::move(arguments));
  if (node) node->save_results(frame, /*is_inplace_on_view=*/false);
  return node;
}

template <class Node>
void run_functional(const Frame& frame, c10::DispatchKeySet below) {
  record_results<Node>(frame, [&] {
    if (frame.op.bases.empty() && frame.op.written.empty()) {
      const at::AutoDispatchBelowADInplaceOrView guard;
      frame.redispatch(below);
    } else {
      const at::AutoDispatchBelowAutograd guard;
      frame.redispatch(below);
    }
  });
}

template <class Node>
void run_mutating(const Frame& frame, c10::DispatchKeySet below) {
  refuse_recorded_writes(frame);
  const Stack arguments = frame.op.returns.empty() ? Stack() : frame.declared();
  run_functional<Node>(frame, below);
  for (const int position : frame.op.returns) {
    if (position < frame.op.arguments) frame.returned_from(position) = arguments[position];
  }
}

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

// The Autograd kernel: records a call for reverse mode, and carries tangents forward.
template <class Node>
void record(const Frame& frame, c10::DispatchKeySet keys) {
  const c10::DispatchKeySet below = keys & c10::after_autograd_keyset;
  switch (frame.overload.mode) {
    case Mode::functional:
      return run_functional<Node>(frame, below);
    case Mode::inplace:
      return run_inplace<Node>(frame, below);
    case Mode::out:
      return run_out(frame, below);
    case Mode::mutating:
      return run_mutating<Node>(frame, below);
  }
}

}  // namespace of
