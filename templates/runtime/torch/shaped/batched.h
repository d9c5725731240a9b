// The private op that vmap calls in place of a shaped kernel.
//
// Note [The batched op]
// `_opforge_batched_OP` has OP's schema, but each tensor has one more dimension, the first, which
// counts the members. It broadcasts: a tensor that the members share has length 1 there, or is 0-d.
// The op runs OP's own kernel, as Note [A batch of calls] says, and its formulas are OP's under
// vmap. Being an op, it is what outer transforms, autograd and compilers see.
#pragma once

#include "runtime/torch/tensors/formulas.h"

namespace of {

inline c10::SymIntArrayRef member_sizes(c10::SymIntArrayRef sizes) {
  return sizes.slice(!sizes.empty());
}

// The number of members in a call of a batched op.
c10::SymInt batch_of(const Frame& frame);

// What one of OP's formulas gives for each of its targets, from the batched op's values.
Groups run_over_batch(const Op& op, const Derivative::Formula& formula,
                      const FormulaValues& values);

}  // namespace of
