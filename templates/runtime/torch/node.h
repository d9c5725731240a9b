// The autograd node of every op: one a call, whatever its inputs and whatever it calls inside.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "runtime/torch/compat.h"
#include "runtime/torch/derivatives.h"
#include "runtime/torch/unbroadcast.h"

namespace of {

using torch::dynamo::autograd::CompiledNodeArgs;
using torch::dynamo::autograd::SwapSavedVariables;

// One tensor among a call's arguments and results. The residuals all have the next position.
struct Place {
  int position;
  int item;
};
using Places = c10::SmallVector<Place, 4>;

// By position, the arguments whose gradients are asked for.
using Wanted = c10::SmallVector<bool, 16>;

// All that one run of a node is given, but for tensors.
struct Request {
  const Overload& functional;
  // The input at the end of each edge.
  Places inputs;
  Wanted wanted;
  // Where the saved tensors belong that the wanted gradients need.
  Places saved;
};

// What a node keeps of an argument or a result: None for tensors, which it saves apart.
IValue without_tensors(const IValue& value);

// From the results' gradients and the saved tensors to a gradient for each edge.
using GradientFunction = std::function<variable_list(const variable_list&, const Stack&)>;

// Puts a node's work into the graph of compiled autograd. The tensors are inputs of that graph.
// Whatever else the function holds must be in the key that the node's `compiled_args` collects.
variable_list call_in_compiled_graph(const torch::autograd::Node& node, GradientFunction function,
                                     const variable_list& grads, const Stack& tensors,
                                     SwapSavedVariables& swap);

// Holds the edges and the saved tensors. A subclass holds the call's other values.
class BackwardNode : public torch::autograd::TraceableFunction {
 public:
  // Saves the results that the gradients need, once they have this node as their history.
  void save_results(const Frame& frame, bool is_inplace_on_view);
  void save_residuals(const Frame& saving);

  std::string name() const final { return functional_.op.derivative->node_name; }
  void release_variables() final;
  void compiled_args(CompiledNodeArgs& args) const final;
  variable_list apply_with_saved(const variable_list& grads, SwapSavedVariables& swap) final;

 protected:
  // Connects the node to the call's inputs, and saves those that their gradients need.
  explicit BackwardNode(const Frame& frame);

  virtual void describe_results(const Frame& frame) = 0;
  // Adds the subclass's values to the key of compiled autograd's cache.
  virtual void collect(CompiledNodeArgs& args) const = 0;
  virtual variable_list gradients(const Request& request, const variable_list& grads,
                                  const Stack& tensors) const = 0;
  // The same with its own copy of the values, for a compiled graph, which outlives the node.
  virtual GradientFunction detached(Request request) const = 0;

 private:
  struct Saved {
    Place place;
    torch::autograd::SavedVariable variable;
  };

  variable_list apply(variable_list&& grads) final;

  // The arguments that have an edge, or one that the running backward follows.
  Wanted wanted(bool by_this_task) const;
  bool is_residual(const Saved& saved) const;
  // A residual that the caller has since overwritten makes the backward compute them all again.
  bool is_stale(const Saved& saved) const;
  bool needs(int position, const Wanted& wanted) const;
  Request unpack(Stack& tensors);

  const Overload& functional_;
  Places inputs_;
  c10::SmallVector<Saved, 2> saved_;
  // Of the results among the residuals, as they were saved. With hooks, torch does not compare
  // them.
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
};

class PointwiseNode final : public BackwardNode {
 public:
  using Shapes = c10::SmallVector<UnitAxes, 2>;

  explicit PointwiseNode(const Frame& frame);

  // Gives a call's results their tangents, given the arguments, which carry theirs.
  static void set_tangents(const Frame& frame, Stack arguments);

 private:
  void describe_results(const Frame&) override {}
  void collect(CompiledNodeArgs& args) const override;
  variable_list gradients(const Request& request, const variable_list& grads,
                          const Stack& tensors) const override;
  GradientFunction detached(Request request) const override;

  const DType dtype_;
  // The op's arguments and results.
  Stack values_;
  // For each of the op's gradients.
  Shapes shapes_;
};

}  // namespace of
