#include "runtime/torch/autograd.h"

namespace of {

bool any_differentiable(const Frame& frame, bool (*predicate)(const Tensor&)) {
  const Op& op = frame.op;
  const auto holds = [&](int position) { return frame.any_at(position, predicate); };
  if (!op.derivative) return op.body == Body::composite && std::ranges::any_of(op.operands, holds);
  return std::ranges::any_of(op.derivative->gradients, holds, &Derivative::Gradient::position);
}

void refuse_tangents(const Frame& frame) {
  for (int i = 0; i < frame.op.results; ++i) {
    each_tensor(frame.returned(i), [&](const Tensor& result, int) {
      if (!is_constant_result(frame.op, i) && can_have_gradient(result))
        refuse_past_order(frame.op);
    });
  }
}

void refuse_recorded_writes(const Frame& frame) {
  const auto& names = frame.overload.names;
  for (const int target : frame.targets()) {
    if (!frame.any_at(target, can_have_gradient)) continue;
    for (const int position : frame.op.operands) {
      TORCH_CHECK(!frame.any_at(position, needs_grad), frame.op.name,
                  ": autograd cannot record the write to ", names[target], ", but ",
                  names[position], " requires grad; call it under torch.no_grad(), or detach ",
                  names[position]);
      TORCH_CHECK_NOT_IMPLEMENTED(!frame.any_at(position, has_tangent), frame.op.name,
                                  ": autograd cannot record the write to ", names[target], ", but ",
                                  names[position], " has a tangent; detach it");
    }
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

void run_autograd(const Frame& frame, c10::DispatchKeySet keys) {
  record<PointwiseNode>(frame, keys);
}

}  // namespace of
