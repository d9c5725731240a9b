// The autograd node of an op with tensor-level formulas: one a call, whatever it calls inside.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "runtime/torch/compat.h"
#include "runtime/torch/derivatives.h"
#include "runtime/torch/tensors/formulas.h"

namespace of {

class FormulaNode final : public torch::autograd::TraceableFunction {
 public:
  // Connects the node to the call's inputs, and saves those that their gradients need.
  explicit FormulaNode(const Frame& frame);

  // Saves the results that the gradients need, once they have this node as their history.
  void save_results(const Frame& frame, bool is_inplace_on_view);

  std::string name() const override { return functional_.op.derivative->node_name; }
  void release_variables() override;
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  variable_list apply_with_saved(const variable_list& grads,
                                 torch::dynamo::autograd::SwapSavedVariables& swap) override;

  // One tensor among the arguments and results.
  struct Place {
    int position;
    size_t item;
  };

 private:
  struct Saved {
    Place place;
    torch::autograd::SavedVariable variable;
  };

  variable_list apply(variable_list&& grads) override;

  // By position, the arguments that have an edge, or one that the running backward follows.
  std::vector<bool> wanted(bool by_this_task) const;
  bool needs(int position, const std::vector<bool>& wanted) const;

  const Overload& functional_;
  // The input at the end of each edge.
  std::vector<Place> inputs_;
  FormulaValues values_;
  std::vector<Saved> saved_;
};

}  // namespace of
