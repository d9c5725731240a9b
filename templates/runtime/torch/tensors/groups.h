// Arguments and results as groups of tensors: one, a list, or none for None.
#pragma once

#include "runtime/torch/overload.h"

namespace of {

using Group = std::vector<Tensor>;
using Groups = std::vector<Group>;

Group tensors_in(const IValue& value);

inline std::optional<int> base_of(const Op& op, int result) {
  return op.bases.empty() ? std::nullopt : op.bases[result];
}

// The tensor that a level of torch.func has wrapped in this one, or null.
const Tensor* wrapped_by_transform(const Tensor& tensor);

// Whether a tensor, or one that torch.func has wrapped in it, satisfies a predicate.
bool any_layer(const Tensor& tensor, bool (*predicate)(const Tensor&));

// Whether autograd, at any level of torch.func, follows what is computed from a tensor.
bool is_followed(const Tensor& tensor);

// Gives a new result its tangent, if that is defined.
void set_tangent(const Tensor& result, Tensor tangent);

// Under functionalization, gives a view the history of `value`, which holds the same numbers. The
// view stays linked to its base.
void replace_functional_value(const Tensor& view, const Tensor& value);

// The same for two tensors just if they share memory.
const void* memory_of(const Tensor& tensor);

using Memories = c10::SmallVector<const void*, 8>;
void add_memories(Memories& memories, const IValue& value);

// Copies each result that its schema calls fresh, yet has memory that is taken, or that another
// result has.
void unshare(const Op& op, const Memories& taken, Groups& results);

}  // namespace of
