#include "runtime/torch/tensors/groups.h"

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>

#include <unordered_set>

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

void finish_with_groups(const Frame& frame, Groups groups) {
  Stack& stack = frame.cleared();
  auto group = groups.begin();
  for (const c10::Argument& declared : frame.overload.handle.schema().returns()) {
    const bool is_list = declared.type()->kind() == c10::ListType::Kind;
    stack.push_back(is_list ? IValue(std::move(*group)) : IValue(std::move(group->front())));
    ++group;
  }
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
