#include "runtime/torch/node.h"

#include <torch/csrc/dynamo/compiled_autograd.h>

#include "runtime/torch/arguments.h"

namespace of {
namespace {

// Converts between an edge's index and its gradient's, in either direction.
size_t swap_first(size_t index, size_t first) {
  return index == 0 ? first : index == first ? 0 : index;
}

variable_list edge_gradients(const Overload& functional, DType dtype, size_t first, Stack values,
                             variable_list grads, const std::vector<bool>& wanted) {
  variable_list gradients =
      input_gradients(functional, dtype, std::move(values), std::move(grads), wanted);
  std::swap(gradients[0], gradients[first]);
  return gradients;
}

}  // namespace

variable_list add_to_compiled_graph(const torch::autograd::Node& node,
                                    torch::dynamo::autograd::SwapSavedVariables& swap,
                                    GradientFunction function, const variable_list& grads,
                                    const Stack& tensors) {
  namespace dynamo = torch::dynamo::autograd;
  const auto& compiler = dynamo::getPyCompilerInterface();
  const std::string bound =
      compiler->bind_function(swap.get_py_compiler(), node.name(), std::move(function),
                              std::vector<at::TypePtr>(tensors.size(), at::TensorType::get()),
                              /*is_custom_function=*/true);
  const IValue metadata =
      dynamo::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
          dynamo::get_input_metadata(node.next_edges()));
  return compiler->call_function(swap.get_py_compiler(), "apply_functional", bound, grads, tensors,
                                 metadata);
}

template <class Predicate>
bool BackwardNode::needs(int position, Predicate is_wanted) const {
  const auto& gradients = functional_.op.derivative->gradients;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (is_wanted(i) && std::ranges::count(gradients[i].saves, position)) return true;
  }
  return false;
}

BackwardNode::BackwardNode(const Frame& frame)
    : functional_(*frame.overload.functional), dtype_(promoted_dtype(frame)) {
  const Op& op = frame.op;
  const auto& gradients = op.derivative->gradients;
  const Tensor* target = frame.overload.mode == Mode::inplace ? frame.tensor(op.target) : nullptr;
  while (target && gradients[first_].position != op.target) ++first_;
  for (size_t edge = 0; edge < gradients.size(); ++edge) {
    const Tensor* input = frame.tensor(gradients[swap_first(edge, first_)].position);
    add_next_edge(input ? torch::autograd::impl::gradient_edge(*input) : torch::autograd::Edge());
  }

  values_.resize(op.arguments + op.results);
  const auto has_edge = [&](size_t i) { return should_compute_output(swap_first(i, first_)); };
  for (int position = 0; position < op.arguments; ++position) {
    const Tensor* input = frame.tensor(position);
    if (!frame[position].isTensor()) {
      values_[position] = frame[position];
    } else if (input && needs(position, has_edge)) {
      const bool is_overwritten = target && input->is_same(*target);
      saved_.push_back({position, {is_overwritten ? input->clone() : *input, /*is_output=*/false}});
    }
  }
}

void BackwardNode::save_results(const Frame& frame, bool is_inplace_on_view) {
  const Op& op = frame.op;
  for (int i = 0; i < op.results; ++i) {
    if (needs(op.arguments + i,
              [&](size_t k) { return should_compute_output(swap_first(k, first_)); })) {
      saved_.push_back(
          {op.arguments + i, {frame.result(i), /*is_output=*/true, is_inplace_on_view}});
    }
  }
}

std::vector<bool> BackwardNode::wanted_now() const {
  std::vector<bool> wanted(num_outputs());
  for (size_t i = 0; i < wanted.size(); ++i)
    wanted[i] = task_should_compute_output(swap_first(i, first_));
  return wanted;
}

Stack BackwardNode::unpack(const std::vector<bool>& wanted) {
  Stack values = values_;
  for (const auto& [position, variable] : saved_) {
    if (needs(position, [&](size_t i) { return wanted[i]; }))
      values[position] = variable.unpack(getptr());
  }
  return values;
}

variable_list BackwardNode::apply(variable_list&& grads) {
  const std::lock_guard lock(mutex_);
  const std::vector<bool> wanted = wanted_now();
  return edge_gradients(functional_, dtype_, first_, unpack(wanted), std::move(grads), wanted);
}

void BackwardNode::release_variables() {
  const std::lock_guard lock(mutex_);
  for (Saved& saved : saved_) saved.variable.reset_data();
}

void BackwardNode::compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const {
  // All ops share this class, so its type does not tell compiled autograd which one this is.
  args.collect(c10::toString(functional_.handle.operator_name()));
  args.collect(scalar_type(dtype_));
  args.collect(static_cast<uint64_t>(first_));
  for (const bool is_wanted : wanted_now()) args.collect(is_wanted);
  for (const IValue& value : values_) args.collect(value, /*nested=*/true);
  for (const auto& [position, variable] : saved_)
    args.collect(variable, position >= functional_.op.arguments);
}

variable_list BackwardNode::apply_with_saved(const variable_list& grads,
                                             torch::dynamo::autograd::SwapSavedVariables& swap) {
  for (Saved& saved : saved_) swap.before(saved.variable);
  const std::vector<bool> wanted = wanted_now();

  // Tensors are inputs of the compiled graph. Everything else is in the cache key above.
  Stack tensors;
  std::vector<int> positions;
  int position = 0;
  for (IValue& value : unpack(wanted)) {
    if (value.isTensor()) {
      tensors.push_back(std::move(value));
      positions.push_back(position);
    }
    ++position;
  }
  const auto function = [&functional = functional_, dtype = dtype_, first = first_,
                         scalars = values_, positions,
                         wanted](const variable_list& seeds, const Stack& inputs) {
    Stack values = scalars;
    for (size_t i = 0; i < positions.size(); ++i) values[positions[i]] = inputs[i];
    return edge_gradients(functional, dtype, first, std::move(values), seeds, wanted);
  };

  variable_list gradients = add_to_compiled_graph(*this, swap, function, grads, tensors);
  for (Saved& saved : saved_) swap.after(saved.variable);
  return gradients;
}

}  // namespace of
