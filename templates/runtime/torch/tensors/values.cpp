#include "runtime/torch/tensors/values.h"

#include <ATen/ops/zeros.h>

#include "runtime/torch/arguments.h"
#include "runtime/torch/layout.h"
#include "runtime/torch/tensors/groups.h"

namespace of {

c10::SymInt Described::sym_numel() const {
  c10::SymInt count = 1;
  for (const c10::SymInt& size : sizes_) count *= size;
  return count;
}

Tensor Described::tensor() const {
  return data.defined() ? data : at::zeros_symint(sizes_, options_.layout(at::kStrided));
}

std::vector<Tensor> tensors(const std::vector<Described>& list) {
  std::vector<Tensor> found;
  found.reserve(list.size());
  // The unused results of one call mostly have one shape, and can share their zeros.
  Tensor zeros;
  for (const Described& item : list) {
    if (!item.data.defined() &&
        !(zeros.defined() && zeros.scalar_type() == item.scalar_type() &&
          zeros.device() == item.device() &&
          std::ranges::equal(zeros.sym_sizes(), item.sym_sizes(), is_same))) {
      zeros = item.tensor();
    }
    found.push_back(item.data.defined() ? item.data : zeros);
  }
  return found;
}

Tensor widened(const Tensor& tensor) {
  return c10::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

std::optional<Tensor> widened(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(widened(*tensor)) : std::nullopt;
}

Tensor hollow(const Described& like, bool widens) {
  const Tensor zero = at::zeros({}, like.options());
  return (widens ? widened(zero) : zero).expand_symint(like.sym_sizes());
}

std::optional<Tensor> hollow(const std::optional<Described>& like, bool widens) {
  return like ? std::optional(hollow(*like, widens)) : std::nullopt;
}

Tensor seed_of(const Described& input, const std::optional<Tensor>& seed, bool was_wanted) {
  return was_wanted ? *seed : hollow(input, /*widens=*/false);
}

std::optional<Tensor> seed_of(const std::optional<Described>& input,
                              const std::optional<Tensor>& seed, bool was_wanted) {
  return input ? std::optional(seed_of(*input, seed, was_wanted)) : std::nullopt;
}

void Values::require_dtype(int position, const std::string& name,
                           c10::ArrayRef<at::ScalarType> taken) const {
  for (const Tensor& tensor : tensors_in(plain_[position])) {
    if (std::ranges::count(taken, tensor.scalar_type())) continue;
    std::string names;
    for (const at::ScalarType type : taken) names += (names.empty() ? "" : ", ") + dtype_name(type);
    TORCH_CHECK_NOT_IMPLEMENTED(false, op, ": not implemented for ", name, " of ",
                                dtype_name(tensor.scalar_type()), "; it takes ", names);
  }
}

void Callee::call_boxed(Stack& stack) {
  // Threads that race here find the same op. A lock could be held at the moment of a fork.
  if (!handle_) {
    handle_ =
        new c10::OperatorHandle(c10::Dispatcher::singleton().findSchemaOrThrow(name_, overload_));
  }
  handle_.load()->callBoxed(stack);
}

}  // namespace of
