#include "runtime/torch/tensors/groups.h"

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/ops/_new_zeros_with_same_feature_meta.h>

#include <unordered_set>

#include "runtime/torch/autograd.h"

namespace of {

const Tensor* wrapped_by_transform(const Tensor& tensor) {
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) return &batched->value();
  if (const auto* tracked = at::functorch::maybeGetTensorWrapper(tensor)) return &tracked->value();
  return nullptr;
}

Group tensors_in(const IValue& value) {
  Group found;
  each_tensor(value, [&](const Tensor& tensor, int) { found.push_back(tensor); });
  return found;
}

bool any_layer(const Tensor& tensor, bool (*predicate)(const Tensor&)) {
  namespace functional = at::functionalization::impl;
  if (!tensor.defined()) return false;
  if (predicate(tensor)) return true;
  if (functional::isFunctionalTensor(tensor))
    return any_layer(functional::from_functional_tensor(tensor), predicate);
  const Tensor* inner = wrapped_by_transform(tensor);
  return inner && any_layer(*inner, predicate);
}

bool is_followed(const Tensor& tensor) {
  return any_layer(tensor, needs_grad) || any_layer(tensor, has_tangent);
}

void set_tangent(const Tensor& result, Tensor tangent) {
  if (!tangent.defined()) return;
  // torch lays a tangent out as its primal is, but for a view it asserts that this is done.
  if (result.is_view() && !torch::autograd::utils::has_same_meta(tangent, result))
    tangent = at::_new_zeros_with_same_feature_meta(tangent, result).copy_(tangent);
  result._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
}

void replace_functional_value(const Tensor& view, const Tensor& value) {
  namespace functional = at::functionalization::impl;
  functional::sync(view);
  functional::sync(value);
  functional::unsafeGetFunctionalWrapper(view)->replace_(functional::from_functional_tensor(value),
                                                         /*from_lazy_regenerate=*/true);
}

const void* memory_of(const Tensor& tensor) {
  if (const Tensor* inner = wrapped_by_transform(tensor)) return memory_of(*inner);
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (const void* storage = impl->unsafe_storage().unsafeGetStorageImpl()) return storage;
  return impl;
}

void add_memories(Memories& memories, const IValue& value) {
  each_tensor(value, [&](const Tensor& tensor, int) { memories.push_back(memory_of(tensor)); });
}

void unshare(const Op& op, const Memories& taken, Groups& results) {
  const bool is_alone = results.size() == 1 && results[0].size() == 1;
  std::unordered_set<const void*> returned;
  for (int i = 0; i < op.results; ++i) {
    if (base_of(op, i)) continue;
    for (Tensor& tensor : results[i]) {
      if (!tensor.defined()) continue;
      const void* memory = memory_of(tensor);
      if (std::ranges::count(taken, memory) || (!is_alone && !returned.insert(memory).second))
        tensor = tensor.clone();
    }
  }
}

}  // namespace of
