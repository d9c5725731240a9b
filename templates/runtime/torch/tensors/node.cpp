#include "runtime/torch/tensors/node.h"

#include <torch/csrc/dynamo/compiled_autograd.h>

namespace of {
namespace {

variable_list tensor_gradients(const Request& request, FormulaValues values,
                               const variable_list& grads, const Stack& tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto [position, item] = request.saved[i];
    if (position < std::ssize(values.described))
      values.described[position][item].data = tensors[i].toTensor();
    else
      values.residuals.push_back(tensors[i].toTensor());
  }
  Groups found = formula_gradients(request.functional.op, std::move(values), grads, request.wanted);
  variable_list by_edge;
  by_edge.reserve(request.inputs.size());
  for (const auto [position, item] : request.inputs)
    by_edge.push_back(found[position].empty() ? Tensor() : std::move(found[position][item]));
  return by_edge;
}

}  // namespace

FormulaNode::FormulaNode(const Frame& frame) : BackwardNode(frame) {
  values_.plain.reserve(frame.op.arguments + frame.op.results);
  values_.described.reserve(frame.op.arguments + frame.op.results);
  for (int position = 0; position < frame.op.arguments; ++position)
    values_.describe(frame[position]);
}

void FormulaNode::set_tangents(const Frame& frame, Stack arguments) {
  Stack results;
  for (int i = 0; i < frame.op.results; ++i) results.push_back(frame.returned(i));
  const Groups tangents = formula_tangents(frame.overload, std::move(arguments), results);
  for (int i = 0; i < frame.op.results; ++i) {
    each_tensor(results[i], [&](const Tensor& result, int item) {
      if (item < std::ssize(tangents[i]))
        set_tangent(result, limit_order(frame.op, tangents[i][item]));
    });
  }
}

void FormulaNode::describe_results(const Frame& frame) {
  for (int i = 0; i < frame.op.results; ++i) values_.describe(frame.returned(i));
}

void FormulaNode::collect(CompiledNodeArgs& args) const {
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
}

variable_list FormulaNode::gradients(const Request& request, const variable_list& grads,
                                     const Stack& tensors) const {
  return tensor_gradients(request, values_, grads, tensors);
}

GradientFunction FormulaNode::detached(Request request) const {
  return std::bind_front(tensor_gradients, std::move(request), values_);
}

}  // namespace of
