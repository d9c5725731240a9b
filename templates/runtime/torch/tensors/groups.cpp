#include "runtime/torch/tensors/groups.h"

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>

namespace of {
namespace {

const Tensor* wrapped_by_transform(const Tensor& tensor) {
  if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) return &batched->value();
  if (const auto* tracked = at::functorch::maybeGetTensorWrapper(tensor)) return &tracked->value();
  return nullptr;
}

}  // namespace

Group tensors_in(const IValue& value) {
  if (value.isTensorList()) return value.toTensorVector();
  return value.isTensor() && value.toTensor().defined() ? Group{value.toTensor()} : Group();
}

Groups returned_groups(const Frame& frame) {
  Groups groups;
  for (int i = 0; i < frame.op.results; ++i) groups.push_back(tensors_in(frame.returned(i)));
  return groups;
}

Stack boxed_results(const Overload& functional, Groups groups) {
  Stack results;
  for (const c10::Argument& declared : functional.handle.schema().returns()) {
    Group& group = groups[results.size()];
    const bool is_list = declared.type()->kind() == c10::ListType::Kind;
    results.push_back(is_list ? IValue(std::move(group)) : IValue(std::move(group[0])));
  }
  return results;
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

const void* memory_of(const Tensor& tensor) {
  if (const Tensor* inner = wrapped_by_transform(tensor)) return memory_of(*inner);
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (const void* storage = impl->unsafe_storage().unsafeGetStorageImpl()) return storage;
  return impl;
}

void unshare(const Op& op, const Groups& arguments, Groups& results) {
  std::vector<const void*> given;
  for (const Group& group : arguments) {
    for (const Tensor& tensor : group) {
      if (tensor.defined()) given.push_back(memory_of(tensor));
    }
  }
  ska::flat_hash_set<const void*> returned;
  for (int i = 0; i < op.results; ++i) {
    if (base_of(op, i)) continue;
    for (Tensor& tensor : results[i]) {
      if (!tensor.defined()) continue;
      const void* memory = memory_of(tensor);
      if (std::ranges::count(given, memory) || !returned.insert(memory).second)
        tensor = tensor.clone();
    }
  }
}

}  // namespace of
