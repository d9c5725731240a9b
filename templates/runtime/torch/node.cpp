#include "runtime/torch/node.h"

#include <torch/csrc/dynamo/compiled_autograd.h>

#include "runtime/torch/arguments.h"

namespace of {
namespace {

variable_list pointwise_gradients(const Request& request, DType dtype, Stack values,
                                  const PointwiseNode::Shapes& shapes, const variable_list& grads,
                                  const Stack& tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) values[request.saved[i].position] = tensors[i];
  const auto& formulas = request.functional.op.derivative->gradients;
  std::vector<bool> wanted;
  for (const Derivative::Gradient& formula : formulas)
    wanted.push_back(request.wanted[formula.position]);
  variable_list found =
      input_gradients(request.functional, dtype, std::move(values), grads, wanted);
  variable_list by_edge;
  for (const Place& input : request.inputs) {
    const auto formula =
        std::ranges::find(formulas, input.position, &Derivative::Gradient::position);
    const size_t at = formula - formulas.begin();
    by_edge.push_back(unbroadcast(std::move(found[at]), shapes[at]));
  }
  return by_edge;
}

}  // namespace

IValue without_tensors(const IValue& value) {
  if (value.isTensor() || value.isTensorList()) return IValue();
  if (value.isOptionalTensorList()) {
    c10::List<bool> present;
    for (const IValue& item : value.toListRef()) present.push_back(is_present(item));
    return present;
  }
  // A list is mutable, and the caller may still hold it.
  return value.isList() ? IValue(value.toList().copy()) : value;
}

variable_list call_in_compiled_graph(const torch::autograd::Node& node, GradientFunction function,
                                     const variable_list& grads, const Stack& tensors,
                                     SwapSavedVariables& swap) {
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

BackwardNode::BackwardNode(const Frame& frame) : functional_(*frame.overload.functional) {
  const Op& op = frame.op;
  const Tensor* target = frame.overload.mode == Mode::inplace ? frame.tensor(op.target) : nullptr;
  const auto connect = [&](int position) {
    each_tensor(frame[position], [&](const Tensor& input, int item) {
      inputs_.push_back({position, item});
      add_next_edge(torch::autograd::impl::gradient_edge(input));
    });
  };
  // Autograd requires the tensor that an in-place op overwrites to come first.
  if (target) connect(op.target);
  for (const Derivative::Gradient& gradient : op.derivative->gradients) {
    if (!target || gradient.position != op.target) connect(gradient.position);
  }

  const Wanted connected = wanted(/*by_this_task=*/false);
  for (const int position : op.operands) {
    if (!needs(position, connected)) continue;
    each_tensor(frame[position], [&](const Tensor& input, int item) {
      const bool is_overwritten = target && input.is_same(*target);
      saved_.push_back(
          {{position, item}, {is_overwritten ? input.clone() : input, /*is_output=*/false}});
    });
  }
}

void BackwardNode::save_results(const Frame& frame, bool is_inplace_on_view) {
  describe_results(frame);
  const Wanted connected = wanted(/*by_this_task=*/false);
  for (int i = 0; i < frame.op.results; ++i) {
    const int position = frame.op.arguments + i;
    if (!needs(position, connected)) continue;
    each_tensor(frame.returned(i), [&](const Tensor& result, int item) {
      saved_.push_back({{position, item}, {result, /*is_output=*/true, is_inplace_on_view}});
    });
  }
}

void BackwardNode::save_residuals(const Frame& saving) {
  const Op& op = functional_.op;
  for (const int index : op.residuals.results) {
    const Tensor& residual = saving.result(index);
    saved_.push_back(
        {{op.arguments + op.results, 0}, {residual, /*is_output=*/index < op.results}});
    const c10::VariableVersion& counter = torch::autograd::impl::version_counter(residual);
    if (index < op.results) versions_.emplace_back(counter, counter.current_version());
  }
}

bool BackwardNode::is_residual(const Saved& saved) const {
  return saved.place.position == functional_.op.arguments + functional_.op.results;
}

bool BackwardNode::is_stale(const Saved& saved) const {
  const auto has_moved = [](const auto& then) {
    return then.first.current_version() != then.second;
  };
  return is_residual(saved) && std::ranges::any_of(versions_, has_moved);
}

Wanted BackwardNode::wanted(bool by_this_task) const {
  Wanted found(functional_.op.arguments);
  for (size_t edge = 0; edge < inputs_.size(); ++edge) {
    if (by_this_task ? task_should_compute_output(edge) : should_compute_output(edge))
      found[inputs_[edge].position] = true;
  }
  return found;
}

bool BackwardNode::needs(int position, const Wanted& wanted) const {
  return std::ranges::any_of(functional_.op.derivative->gradients, [&](const auto& gradient) {
    return wanted[gradient.position] && std::ranges::count(gradient.saves, position);
  });
}

Request BackwardNode::unpack(Stack& tensors) {
  if (functional_.op.grad_order == 0) refuse_past_order(functional_.op);
  Request request{functional_, inputs_, wanted(/*by_this_task=*/true)};
  for (const Saved& saved : saved_) {
    if (is_residual(saved) ? is_stale(saved) : !needs(saved.place.position, request.wanted))
      continue;
    tensors.emplace_back(saved.variable.unpack(getptr()));
    request.saved.push_back(saved.place);
  }
  return request;
}

variable_list BackwardNode::apply(variable_list&& grads) {
  const std::lock_guard lock(mutex_);
  Stack tensors;
  const Request request = unpack(tensors);
  variable_list found = gradients(request, grads, tensors);
  for (Tensor& gradient : found) gradient = limit_order(functional_.op, std::move(gradient));
  return found;
}

void BackwardNode::release_variables() {
  const std::lock_guard lock(mutex_);
  for (Saved& saved : saved_) saved.variable.reset_data();
}

void BackwardNode::compiled_args(CompiledNodeArgs& args) const {
  // Many ops share a class, so its type does not tell compiled autograd which one this is.
  args.collect(c10::toString(functional_.handle.operator_name()));
  for (const Place& input : inputs_) args.collect(static_cast<int64_t>(input.position));
  for (const bool is_wanted : wanted(/*by_this_task=*/true)) args.collect(is_wanted);
  collect(args);
  args.collect(static_cast<uint64_t>(saved_.size()));
  for (const Saved& saved : saved_) {
    args.collect(is_stale(saved));
    if (!is_stale(saved))
      args.collect(saved.variable, saved.place.position >= functional_.op.arguments);
  }
}

variable_list BackwardNode::apply_with_saved(const variable_list& grads, SwapSavedVariables& swap) {
  c10::SmallVector<Saved*, 4> swapped;
  for (Saved& saved : saved_) {
    if (!is_stale(saved)) swap.before(swapped.emplace_back(&saved)->variable);
  }
  Stack tensors;
  GradientFunction function = detached(unpack(tensors));
  variable_list found = call_in_compiled_graph(*this, std::move(function), grads, tensors, swap);
  for (Saved* saved : swapped) swap.after(saved->variable);
  return found;
}

PointwiseNode::PointwiseNode(const Frame& frame)
    : BackwardNode(frame),
      dtype_(promoted_dtype(frame)),
      values_(frame.op.arguments + frame.op.results) {
  for (int position = 0; position < frame.op.arguments; ++position)
    values_[position] = without_tensors(frame[position]);
  for (const Derivative::Gradient& gradient : frame.op.derivative->gradients) {
    const Tensor* input = frame.tensor(gradient.position);
    shapes_.push_back(input ? unit_axes(input->sym_sizes()) : UnitAxes());
  }
}

void PointwiseNode::set_tangents(const Frame& frame, Stack arguments) {
  const DType dtype = promoted_dtype(Frame(frame.overload, arguments));
  for (int i = 0; i < frame.op.results; ++i) arguments.emplace_back(frame.result(i));
  const Tensors tangents = result_tangents(frame.overload, dtype, std::move(arguments));
  for (int i = 0; i < frame.op.results; ++i) {
    if (tangents[i].defined())
      frame.result(i)._set_fw_grad(limit_order(frame.op, tangents[i]), /*level=*/0,
                                   /*is_inplace_op=*/false);
  }
}

void PointwiseNode::collect(CompiledNodeArgs& args) const {
  args.collect(scalar_type(dtype_));
  for (const IValue& value : values_) args.collect(value, /*nested=*/true);
  for (const UnitAxes& shape : shapes_) args.collect(c10::ArrayRef<bool>(shape));
}

variable_list PointwiseNode::gradients(const Request& request, const variable_list& grads,
                                       const Stack& tensors) const {
  return pointwise_gradients(request, dtype_, values_, shapes_, grads, tensors);
}

GradientFunction PointwiseNode::detached(Request request) const {
  return std::bind_front(pointwise_gradients, std::move(request), dtype_, values_, shapes_);
}

}  // namespace of
