// The Autograd kernel of the ops that are not pointwise.
#include "runtime/torch/autograd.h"

#include "runtime/torch/tensors/node.h"

namespace of {
namespace {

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
  if (frame.op.derivative) refuse_unstated(frame);
  record<FormulaNode>(frame, keys);
}

}  // namespace of
