// The Autograd kernel of the ops that are not pointwise.
#include "runtime/torch/autograd.h"

#include <ATen/ops/_new_zeros_with_same_feature_meta.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "runtime/torch/tensors/node.h"

namespace of {
namespace {

void set_tangent(const Tensor& result, Tensor tangent) {
  // torch lays a tangent out as its primal is, but for a view it asserts that this is done.
  if (result.is_view() && !torch::autograd::utils::has_same_meta(tangent, result))
    tangent = at::_new_zeros_with_same_feature_meta(tangent, result).copy_(tangent);
  result._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
}

void record_functional(const Frame& frame, c10::DispatchKeySet below) {
  const Op& op = frame.op;
  const bool carries_tangent = any_differentiable(frame, has_tangent);
  decltype(make_node<FormulaNode>(frame)) node;
  if (any_differentiable(frame, needs_grad)) node = make_node<FormulaNode>(frame);
  Stack arguments = carries_tangent ? frame.declared() : Stack();
  if (op.bases.empty()) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    frame.redispatch(below);
  } else {
    const at::AutoDispatchBelowAutograd guard;
    frame.redispatch(below);
  }
  if (!node && !carries_tangent) return;

  const Groups results = returned_groups(frame);
  for (int i = 0; node && i < op.results; ++i) {
    for (const Tensor& result : results[i]) {
      const bool has_history = !is_constant_result(op, i) && can_have_gradient(result);
      torch::autograd::set_history(has_history ? result : Tensor(), node);
    }
  }
  if (carries_tangent) {
    const Groups tangents = formula_tangents(frame.overload, std::move(arguments),
                                             boxed_results(frame.overload, results));
    for (int i = 0; i < op.results; ++i) {
      for (size_t item = 0; item < tangents[i].size(); ++item) {
        if (tangents[i][item].defined()) set_tangent(results[i][item], tangents[i][item]);
      }
    }
  }
  if (node) node->save_results(frame, /*is_inplace_on_view=*/false);
}

void refuse_unstated(const Frame& frame) {
  for (const int position : frame.op.derivative->unstated) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !frame.any_at(position, needs_grad) && !frame.any_at(position, has_tangent), frame.op.name,
        ": there is no derivative for ", frame.overload.names[position],
        "; give a formula or non_differentiable in derivatives.yaml");
  }
}

}  // namespace

void run_tensor_autograd(const Frame& frame, c10::DispatchKeySet keys) {
  const c10::DispatchKeySet below = keys & c10::after_autograd_keyset;
  if (frame.op.derivative) refuse_unstated(frame);
  switch (frame.overload.mode) {
    case Mode::functional:
      return record_functional(frame, below);
    case Mode::inplace:
      return run_inplace<FormulaNode>(frame, below);
    case Mode::out:
      return run_out(frame, below);
  }
}

}  // namespace of
