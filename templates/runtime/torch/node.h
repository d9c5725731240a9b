// The autograd node of a pointwise op: one node a call, whatever the number of inputs.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "runtime/torch/compat.h"
#include "runtime/torch/derivatives.h"

namespace of {

// For compiled autograd: traces a node's gradients, as a function of `grads` and `tensors`.
using GradientFunction = std::function<variable_list(const variable_list&, const Stack&)>;
variable_list add_to_compiled_graph(const torch::autograd::Node& node,
                                    torch::dynamo::autograd::SwapSavedVariables& swap,
                                    GradientFunction function, const variable_list& grads,
                                    const Stack& tensors);

class BackwardNode final : public torch::autograd::TraceableFunction {
 public:
  // Connects the node to the call's inputs, and saves those that their gradients need.
  explicit BackwardNode(const Frame& frame);

  // Saves the results that the gradients need, once they have this node as their history.
  void save_results(const Frame& frame, bool is_inplace_on_view);

  std::string name() const override { return functional_.op.derivative->node_name; }
  void release_variables() override;
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  variable_list apply_with_saved(const variable_list& grads,
                                 torch::dynamo::autograd::SwapSavedVariables& swap) override;

 private:
  struct Saved {
    int position;
    torch::autograd::SavedVariable variable;
  };

  variable_list apply(variable_list&& grads) override;

  // Whether a gradient that `is_wanted` needs the tensor at a position.
  template <class Predicate>
  bool needs(int position, Predicate is_wanted) const;
  std::vector<bool> wanted_now() const;
  Stack unpack(const std::vector<bool>& wanted);

  const Overload& functional_;
  const DType dtype_;
  // Edge 0 belongs to this gradient, and edge `first_` to gradient 0. Autograd requires
  // the tensor that an in-place op overwrites to come first.
  size_t first_ = 0;
  // The op's arguments and results, with None for every tensor.
  Stack values_;
  c10::SmallVector<Saved, 2> saved_;
};

}  // namespace of
