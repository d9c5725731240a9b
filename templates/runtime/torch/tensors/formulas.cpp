#include "runtime/torch/tensors/formulas.h"

#include <ATen/DTensorState.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include "runtime/torch/autograd.h"
#include "runtime/torch/layout.h"
#include "runtime/torch/shaped/batched.h"

namespace of {
namespace {

// Runs one formula, and puts what it gives at its targets' positions.
void run_formula(const Op& op, const Derivative::Formula& formula, const FormulaValues& values,
                 Groups& given) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  // What a formula makes from sizes alone is the same on every machine.
  const at::DTensorAllowImplicitReplication replicating;
  Groups groups =
      op.is_batched
          ? run_over_batch(op, formula, values)
          : formula.code(Values(op.name, values.plain.data(), values.described.data())).groups;
  for (size_t i = 0; i < groups.size(); ++i) {
    const size_t expected = values.described[formula.targets[i]].size();
    if (groups[i].empty() || expected == 0) groups[i].resize(expected);
    TORCH_CHECK(groups[i].size() == expected, op.name, ": a derivative formula returned ",
                groups[i].size(), " tensors for a list of ", expected);
    given[formula.targets[i]] = std::move(groups[i]);
  }
}

Tensor conform_tangent(const Op& op, Tensor tangent, const Tensor& result) {
  if (!tangent.defined() || !can_have_gradient(result)) return Tensor();
  tangent = tangent.to(result.device(), result.scalar_type());
  if (std::ranges::equal(tangent.sym_sizes(), result.sym_sizes(), is_same)) return tangent;
  TORCH_CHECK(at::is_expandable_to(tangent.sym_sizes(), result.sym_sizes()), op.name,
              ": the forward-mode formula gave the shape ", tangent.sym_sizes(),
              " for a result of shape ", result.sym_sizes());
  return tangent.expand_symint(result.sym_sizes()).clone();
}

// A gradient is linear in its seed, so its own gradient by that seed is the transposed map:
// the one that takes the arguments' tangents to the results'.
Groups transposed_gradients(const Op& op, const FormulaValues& values, const Groups& given) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      op.derivative->is_transposable, op.name,
      ": forward mode needs a formula under the result's key in derivatives.yaml, because "
      "the gradient formulas cannot be differentiated");
  bool records = false;
  for (size_t position = 0; position < values.described.size(); ++position) {
    for (const Described& item : values.described[position])
      records |= any_layer(item.data, needs_grad);
  }
  Wanted wanted(op.arguments);
  for (int position = 0; position < op.arguments; ++position) {
    for (const Tensor& tangent : given[position]) {
      wanted[position] = wanted[position] || tangent.defined();
      records |= any_layer(tangent, needs_grad);
    }
  }

  const at::AutoGradMode grad_mode(true);
  Group seeds, tracked;
  for (int i = 0; i < op.results; ++i) {
    for (const Described& result : values.described[op.arguments + i]) {
      seeds.emplace_back();
      if (is_constant_result(op, i) || !can_have_gradient(result.data)) continue;
      seeds.back() = Described(result.data).tensor().set_requires_grad(true);
      tracked.push_back(seeds.back());
    }
  }
  const Groups gradients = formula_gradients(op, values, seeds, wanted);
  Group outputs, weights;
  for (int position = 0; position < op.arguments; ++position) {
    for (size_t i = 0; wanted[position] && i < gradients[position].size(); ++i) {
      const Tensor &gradient = gradients[position][i], &tangent = given[position][i];
      if (!gradient.defined() || !gradient.requires_grad() || !tangent.defined()) continue;
      outputs.push_back(gradient.layout() == at::kStrided ? gradient : gradient.to_dense());
      weights.push_back(tangent.to(gradient.device(), gradient.scalar_type())
                            .expand_symint(gradient.sym_sizes()));
    }
  }
  const Group found = outputs.empty() || tracked.empty()
                          ? Group(tracked.size())
                          : torch::autograd::grad(outputs, tracked, weights, /*retain_graph=*/true,
                                                  /*create_graph=*/records, /*allow_unused=*/true);

  Groups tangents(op.results);
  for (size_t i = 0, seed = 0, next = 0; i < tangents.size(); ++i) {
    tangents[i].resize(values.described[op.arguments + i].size());
    for (Tensor& tangent : tangents[i]) {
      if (seeds[seed++].defined()) tangent = found[next++];
    }
  }
  return tangents;
}

Groups op_of_tangents(const Overload& functional, Stack arguments, const Groups& given) {
  for (const Derivative::Gradient& gradient : functional.op.derivative->gradients) {
    size_t item = 0;
    replace_tensors(arguments[gradient.position], [&](const Tensor& primal) {
      const Tensor& tangent = given[gradient.position][item++];
      return tangent.defined() ? tangent : at::zeros_like(primal);
    });
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  functional.handle.callBoxed(arguments);
  Groups tangents;
  for (const IValue& result : arguments) tangents.push_back(tensors_in(result));
  return tangents;
}

void add_with_data(FormulaValues& values, const IValue& value, const Group& data) {
  values.describe(value);
  for (size_t i = 0; i < data.size(); ++i) values.described.back()[i].data = data[i];
}

}  // namespace

void FormulaValues::describe(const IValue& value) {
  std::vector<Described>& items = described.emplace_back();
  if (value.isTensorList()) items.reserve(value.toListRef().size());
  each_tensor(value, [&](const Tensor& tensor, int) { items.emplace_back(tensor); });
  plain.push_back(without_tensors(value));
}

Groups formula_gradients(const Op& op, FormulaValues values, const Group& grads,
                         const Wanted& wanted) {
  Groups gradients(op.arguments);
  if (std::ranges::none_of(grads, &Tensor::defined)) return gradients;
  size_t next = 0;
  for (int i = 0; i < op.results; ++i) {
    std::vector<Described> seeds = values.described[op.arguments + i];
    for (Described& seed : seeds) {
      const Tensor& grad = grads[next++];
      seed.data = grad.defined() && grad.layout() != at::kStrided ? grad.to_dense() : grad;
    }
    values.described.push_back(std::move(seeds));
  }
  values.plain.resize(values.described.size() + 1);
  values.described.resize(values.plain.size() + op.residuals.results.size());
  // A trace from above autograd has not seen where the residuals come from.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch))
    values.residuals.clear();
  next = values.plain.size();
  for (const Tensor& residual : values.residuals)
    values.described[next++].emplace_back(residual).data = residual;

  for (const Derivative::Formula& formula : op.derivative->backward) {
    if (std::ranges::none_of(formula.targets, [&](int target) { return wanted[target]; })) continue;
    c10::List<bool> mask;
    for (const int target : formula.targets) mask.push_back(wanted[target]);
    values.plain.back() = std::move(mask);
    run_formula(op, formula, values, gradients);
  }

  // The engine undoes promotion, but does not spread a single number.
  for (int position = 0; position < op.arguments; ++position) {
    for (size_t i = 0; i < gradients[position].size(); ++i) {
      Tensor& gradient = gradients[position][i];
      const Described& input = values.described[position][i];
      if (gradient.defined() && (gradient.dim() == 0 || !can_have_gradient(gradient))) {
        gradient = gradient.to(input.device(), input.scalar_type());
        if (gradient.dim() < input.dim()) gradient = gradient.expand_symint(input.sym_sizes());
      }
      gradient = unbroadcast(std::move(gradient), unit_axes(input.sym_sizes()));
    }
  }
  return gradients;
}

Groups formula_tangents(const Overload& functional, Stack arguments, const Stack& results) {
  const Op& op = functional.op;
  const Derivative& derivative = *op.derivative;
  Groups given(op.arguments);
  for (const int position : op.operands) {
    const bool counts =
        std::ranges::count(derivative.gradients, position, &Derivative::Gradient::position);
    replace_tensors(arguments[position], [&](const Tensor& dual) {
      given[position].push_back(counts ? dual._fw_grad(/*level=*/0) : Tensor());
      return has_tangent(dual) ? dual._fw_primal(/*level=*/0) : dual;
    });
  }
  FormulaValues values;
  for (const IValue& value : arguments) add_with_data(values, value, tensors_in(value));
  for (const IValue& value : results) add_with_data(values, value, tensors_in(value));

  Groups stated(op.arguments + op.results);
  if (!derivative.forward.empty()) {
    FormulaValues seeded = values;
    for (const int position : op.operands)
      add_with_data(seeded, arguments[position], given[position]);
    for (const Derivative::Formula& formula : derivative.forward)
      run_formula(op, formula, seeded, stated);
  }

  Groups tangents(op.results), linear, transposed;
  for (int i = 0; i < op.results; ++i) {
    const Group primals = tensors_in(results[i]);
    if (is_constant_result(op, i) || std::ranges::none_of(primals, can_have_gradient)) continue;
    if (!stated[op.arguments + i].empty()) {
      tangents[i] = std::move(stated[op.arguments + i]);
    } else if (std::ranges::count(derivative.linear_results, i)) {
      if (linear.empty()) linear = op_of_tangents(functional, arguments, given);
      tangents[i] = std::move(linear[i]);
    } else {
      if (transposed.empty()) transposed = transposed_gradients(op, values, given);
      tangents[i] = std::move(transposed[i]);
    }
    for (size_t item = 0; item < tangents[i].size(); ++item)
      tangents[i][item] = conform_tangent(op, std::move(tangents[i][item]), primals.at(item));
  }

  // A formula may hand back one of its values, and a later in-place op must not write to that.
  Memories taken;
  for (const Group& group : given) {
    for (const Tensor& tangent : group) {
      if (tangent.defined()) taken.push_back(memory_of(tangent));
    }
  }
  for (const IValue& value : arguments) add_memories(taken, value);
  for (const IValue& value : results) add_memories(taken, value);
  unshare(op, taken, tangents);
  return tangents;
}

}  // namespace of
