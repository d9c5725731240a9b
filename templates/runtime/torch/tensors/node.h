// The autograd node of an op with tensor-level formulas.
#pragma once

#include "runtime/torch/node.h"
#include "runtime/torch/tensors/formulas.h"

namespace of {

class FormulaNode final : public BackwardNode {
 public:
  explicit FormulaNode(const Frame& frame);

  // Gives a call's results their tangents, given the arguments, which carry theirs.
  static void set_tangents(const Frame& frame, Stack arguments);

 private:
  void describe_results(const Frame& frame) override;
  void collect(CompiledNodeArgs& args) const override;
  variable_list gradients(const Request& request, const variable_list& grads,
                          const Stack& tensors) const override;
  GradientFunction detached(Request request) const override;

  FormulaValues values_;
};

}  // namespace of
