#include "runtime/torch/tensors/node.h"

#include <torch/csrc/dynamo/compiled_autograd.h>

#include "runtime/torch/node.h"

namespace of {
namespace {

variable_list by_edge(const std::vector<FormulaNode::Place>& inputs, Groups gradients) {
  variable_list found;
  found.reserve(inputs.size());
  for (const auto [position, item] : inputs)
    found.push_back(gradients[position].empty() ? Tensor() : std::move(gradients[position][item]));
  return found;
}

}  // namespace

FormulaNode::FormulaNode(const Frame& frame) : functional_(*frame.overload.functional) {
  const Op& op = frame.op;
  const Tensor* target = frame.overload.mode == Mode::inplace ? frame.tensor(op.target) : nullptr;
  const auto connect = [&](int position) {
    size_t item = 0;
    for (const Tensor& input : tensors_in(frame[position])) {
      inputs_.push_back({position, item++});
      add_next_edge(torch::autograd::impl::gradient_edge(input));
    }
  };
  // Autograd requires the tensor that an in-place op overwrites to come first.
  if (target) connect(op.target);
  for (const Derivative::Gradient& gradient : op.derivative->gradients) {
    if (!target || gradient.position != op.target) connect(gradient.position);
  }

  const std::vector<bool> connected = wanted(/*by_this_task=*/false);
  for (int position = 0; position < op.arguments; ++position) {
    values_.describe(frame[position]);
    if (!needs(position, connected)) continue;
    size_t item = 0;
    for (const Tensor& input : tensors_in(frame[position])) {
      const bool is_overwritten = target && input.is_same(*target);
      saved_.push_back(
          {{position, item++}, {is_overwritten ? input.clone() : input, /*is_output=*/false}});
    }
  }
}

void FormulaNode::save_results(const Frame& frame, bool is_inplace_on_view) {
  const std::vector<bool> connected = wanted(/*by_this_task=*/false);
  for (int i = 0; i < frame.op.results; ++i) {
    const int position = frame.op.arguments + i;
    values_.describe(frame.returned(i));
    if (!needs(position, connected)) continue;
    size_t item = 0;
    for (const Tensor& result : tensors_in(frame.returned(i)))
      saved_.push_back({{position, item++}, {result, /*is_output=*/true, is_inplace_on_view}});
  }
}

std::vector<bool> FormulaNode::wanted(bool by_this_task) const {
  std::vector<bool> found(functional_.op.arguments);
  for (size_t edge = 0; edge < inputs_.size(); ++edge) {
    if (by_this_task ? task_should_compute_output(edge) : should_compute_output(edge))
      found[inputs_[edge].position] = true;
  }
  return found;
}

bool FormulaNode::needs(int position, const std::vector<bool>& wanted) const {
  return std::ranges::any_of(functional_.op.derivative->gradients, [&](const auto& gradient) {
    return wanted[gradient.position] && std::ranges::count(gradient.saves, position);
  });
}

variable_list FormulaNode::apply(variable_list&& grads) {
  const std::lock_guard lock(mutex_);
  const std::vector<bool> now = wanted(/*by_this_task=*/true);
  FormulaValues values = values_;
  for (const auto& [place, variable] : saved_) {
    if (needs(place.position, now))
      values.described[place.position][place.item].data = variable.unpack(getptr());
  }
  return by_edge(inputs_, formula_gradients(functional_.op, std::move(values), grads, now));
}

void FormulaNode::release_variables() {
  const std::lock_guard lock(mutex_);
  for (Saved& saved : saved_) saved.variable.reset_data();
}

void FormulaNode::compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const {
  // All ops share this class, so its type does not tell compiled autograd which one this is.
  args.collect(c10::toString(functional_.handle.operator_name()));
  for (const Place& input : inputs_) args.collect(static_cast<int64_t>(input.position));
  for (const bool is_wanted : wanted(/*by_this_task=*/true)) args.collect(is_wanted);
  for (const IValue& value : values_.plain) args.collect(value, /*nested=*/true);
  for (const std::vector<Described>& items : values_.described) {
    args.collect(static_cast<uint64_t>(items.size()));
    for (const Described& item : items) {
      args.collect(item.scalar_type());
      args.collect(item.device());
      args.collect(item.dim());
      for (const c10::SymInt& size : item.sym_sizes())
        args.collect(size.guard_int(__FILE__, __LINE__));
    }
  }
  for (const auto& [place, variable] : saved_)
    args.collect(variable, place.position >= functional_.op.arguments);
}

variable_list FormulaNode::apply_with_saved(const variable_list& grads,
                                            torch::dynamo::autograd::SwapSavedVariables& swap) {
  for (Saved& saved : saved_) swap.before(saved.variable);
  const std::vector<bool> now = wanted(/*by_this_task=*/true);

  // Tensors are inputs of the compiled graph. Everything else is in the cache key above.
  Stack tensors;
  std::vector<Place> places;
  for (const auto& [place, variable] : saved_) {
    if (!needs(place.position, now)) continue;
    tensors.emplace_back(variable.unpack(getptr()));
    places.push_back(place);
  }
  const auto function = [&op = functional_.op, inputs = inputs_, described = values_, places, now](
                            const variable_list& seeds, const Stack& data) {
    FormulaValues values = described;
    for (size_t i = 0; i < places.size(); ++i)
      values.described[places[i].position][places[i].item].data = data[i].toTensor();
    return by_edge(inputs, formula_gradients(op, std::move(values), seeds, now));
  };
  variable_list gradients = add_to_compiled_graph(*this, swap, function, grads, tensors);
  for (Saved& saved : saved_) swap.after(saved.variable);
  return gradients;
}

}  // namespace of
