// Runs the tensor-level formulas of an op, in either mode.
#pragma once

#include "runtime/torch/node.h"
#include "runtime/torch/tensors/groups.h"
#include "runtime/torch/tensors/values.h"

namespace of {

// See Note [The values of a tensor formula]. Both vectors are indexed by position.
struct FormulaValues {
  // Adds the next position, without the data of its tensors.
  void describe(const IValue& value);

  Stack plain;
  std::vector<std::vector<Described>> described;
  // All of the op's, or none.
  Group residuals;
};

// The gradients of the `wanted` arguments, by position. `values` holds the arguments and
// results, and `grads` a gradient for each tensor of the results, which may be undefined.
Groups formula_gradients(const Op& op, FormulaValues values, const Group& grads,
                         const Wanted& wanted);

// The tangents of each result, given the arguments, which carry theirs, and the results.
Groups formula_tangents(const Overload& functional, Stack arguments, const Stack& results);

}  // namespace of
