#include "runtime/torch/derivatives.h"

#include "runtime/torch/arguments.h"
#include "runtime/torch/autograd.h"
#include "runtime/torch/layout.h"
#include "runtime/torch/tensor_call.h"
#include "runtime/torch/tensors/groups.h"

namespace of {
namespace {

IValue or_none(Tensor tensor) { return tensor.defined() ? IValue(std::move(tensor)) : IValue(); }

// Runs formulas as tensor ops. Each wanted value is returned with the sizes of `like`, and the
// dtype of the tensor at its entry of `positions`.
variable_list run_recorded(const Overload& functional, const TensorFunction& function, DType dtype,
                           const Stack& values, const std::vector<bool>& wanted, const Tensor& like,
                           const std::vector<int>& positions) {
  const Arguments arguments(functional, values);
  TensorCall call({functional.op.name, dtype, arguments.data()}, values.data(), like,
                  wanted.size());
  function(call);
  variable_list results(wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i]) continue;
    results[i] = call.stored(i).to(type_at(functional.op, positions[i], dtype));
    if (!std::ranges::equal(results[i].sym_sizes(), like.sym_sizes(), is_same)) {
      results[i] = results[i].expand_symint(like.sym_sizes());
    }
  }
  return results;
}

c10::List<bool> flags(const std::vector<bool>& wanted) {
  c10::List<bool> list;
  for (const bool flag : wanted) list.push_back(flag);
  return list;
}

struct RefusingHook : torch::autograd::FunctionPreHook {
  explicit RefusingHook(const Op& op) : op(op) {}
  variable_list operator()(const variable_list&) override { refuse_past_order(op); }
  const Op& op;
};

}  // namespace

void refuse_past_order(const Op& op) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.written.empty(), "'", op.name,
                              "' has no derivative, since it writes to its arguments");
  C10_THROW_ERROR(
      NotImplementedError,
      c10::str("'", op.name, "' has no ", op.grad_order ? "second " : "",
               "derivative, since its grad_order is ", op.grad_order, "; raise that in ops.yaml"));
}

Tensor limit_order(const Op& op, Tensor derivative) {
  if (op.grad_order > 1 || !is_followed(derivative)) return derivative;
  if (any_layer(derivative, has_tangent)) refuse_past_order(op);
  // The hooks need nodes of their own: a formula may hand back its seed.
  derivative = derivative.layout() == at::kStrided ? derivative.alias() : derivative.clone();
  for (const Tensor* layer = &derivative; layer; layer = wrapped_by_transform(*layer)) {
    if (layer->grad_fn()) layer->grad_fn()->add_pre_hook(std::make_unique<RefusingHook>(op));
  }
  return derivative;
}

bool is_watched(const IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  const Tensor& tensor = value.toTensor();
  const c10::DispatchKeySet keys = tensor.key_set();
  return keys.has(c10::DispatchKey::FuncTorchGradWrapper) ||
         keys.has(c10::DispatchKey::FuncTorchBatched) || keys.has(c10::DispatchKey::Batched) ||
         has_tangent(tensor) || (tensor.requires_grad() && at::GradMode::is_enabled());
}

variable_list input_gradients(const Overload& functional, DType dtype, Stack values,
                              variable_list grads, const std::vector<bool>& wanted) {
  const Derivative& derivative = *functional.op.derivative;
  variable_list gradients(wanted.size());
  Tensor like;
  for (Tensor& grad : grads) {
    if (grad.defined() && grad.layout() != at::kStrided) grad = grad.to_dense();
    if (grad.defined()) like = grad;
  }
  std::vector<bool> computed = wanted;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (const auto passes = derivative.gradients[i].passes; passes && wanted[i]) {
      gradients[i] = grads[*passes];
      computed[i] = false;
    }
  }
  if (!like.defined() || std::ranges::count(computed, true) == 0) return gradients;

  for (Tensor& grad : grads) values.push_back(or_none(std::move(grad)));
  values.emplace_back(flags(computed));
  variable_list results;
  if (std::ranges::any_of(values, is_watched)) {
    std::vector<int> inputs;
    for (const auto& gradient : derivative.gradients) inputs.push_back(gradient.position);
    results = run_recorded(functional, derivative.recorded, dtype, values, computed, like, inputs);
    std::erase_if(results, [](const Tensor& result) { return !result.defined(); });
  } else {
    values.emplace_back(scalar_type(dtype));
    functional.backward->handle.callBoxed(values);
    results = values.back().toTensorVector();
  }
  for (size_t i = 0, next = 0; i < computed.size(); ++i) {
    if (computed[i]) gradients[i] = std::move(results[next++]);
  }
  return gradients;
}

Tensors result_tangents(const Overload& functional, DType dtype, Stack values) {
  const Op& op = functional.op;
  const Derivative& derivative = *op.derivative;
  std::vector<Tensor> given(op.arguments);
  for (const int position : op.operands) {
    if (!values[position].isTensor() || !values[position].toTensor().defined()) continue;
    given[position] = values[position].toTensor()._fw_grad(/*level=*/0);
    if (given[position].defined())
      values[position] = values[position].toTensor()._fw_primal(/*level=*/0);
  }
  const Tensor like = values[op.arguments].toTensor();

  Tensors tangents(op.results);
  if (derivative.tangents) {
    Stack seeded = values;
    for (const int position : op.operands) seeded.push_back(or_none(given[position]));
    const std::vector<bool> wanted(derivative.tangent_results.size(), true);
    seeded.emplace_back(flags(wanted));
    std::vector<int> positions = derivative.tangent_results;
    for (int& position : positions) position += op.arguments;
    const variable_list results =
        run_recorded(functional, derivative.tangents, dtype, seeded, wanted, like, positions);
    for (size_t i = 0; i < results.size(); ++i)
      tangents[derivative.tangent_results[i]] = results[i];
  }

  // A pointwise Jacobian is diagonal, so an input's gradient formula, seeded with that
  // input's tangent, is its share of the result's tangent.
  for (int result = 0; result < op.results; ++result) {
    if (tangents[result].defined() || is_constant_result(op, result)) continue;
    const at::ScalarType type = type_at(op, op.arguments + result, dtype);
    for (size_t i = 0; i < derivative.gradients.size(); ++i) {
      const Tensor& tangent = given[derivative.gradients[i].position];
      if (!tangent.defined()) continue;
      variable_list seeds(op.results);
      seeds[result] = tangent.to(like.device(), type).expand_symint(like.sym_sizes());
      std::vector<bool> wanted(derivative.gradients.size());
      wanted[i] = true;
      const Tensor share = input_gradients(functional, dtype, values, std::move(seeds), wanted)[i];
      if (share.defined())
        tangents[result] = tangents[result].defined() ? tangents[result].add(share) : share;
    }
    if (tangents[result].defined() && !op.declared.empty())
      tangents[result] = tangents[result].to(type);
  }

  // A formula may hand back a seed itself, and a later in-place op must not write to that.
  for (Tensor& tangent : tangents) {
    if (tangent.defined() && (tangent.is_view() || tangent.use_count() > 1))
      tangent = tangent.clone();
  }
  return tangents;
}

}  // namespace of
