// Arguments and results as groups of tensors: one, a list, or none for None.
#pragma once

#include "runtime/torch/overload.h"

namespace of {

using Group = std::vector<Tensor>;
using Groups = std::vector<Group>;

Group tensors_in(const IValue& value);

// The results of a call that has been passed on.
Groups returned_groups(const Frame& frame);

// Results as a functional form leaves them on the stack.
Stack boxed_results(const Overload& functional, Groups groups);

inline std::optional<int> base_of(const Op& op, int result) {
  return op.bases.empty() ? std::nullopt : op.bases[result];
}

// Whether a tensor, or one that torch.func has wrapped in it, satisfies a predicate.
bool any_layer(const Tensor& tensor, bool (*predicate)(const Tensor&));

// The same for two tensors just if they share memory.
const void* memory_of(const Tensor& tensor);

// Copies each result that its schema calls fresh, yet shares memory with an argument or
// with another result.
void unshare(const Op& op, const Groups& arguments, Groups& results);

}  // namespace of
