#include "runtime/torch/overlap.h"

#include <c10/core/impl/COW.h>

#include <numeric>

namespace of {
namespace {

// The numbers that are a sum of one multiple of each of some strides.
class StridedSums {
 public:
  // Allows each multiple of a stride up to `most` times it.
  void add(int64_t stride, int64_t most) {
    if (stride == 0 || most == 0) return;
    reach_ += stride * most;
    const auto place = std::ranges::find_if(terms_, [&](auto& t) { return t.stride <= stride; });
    if (place != terms_.end() && place->stride == stride)
      place->most += most;
    else
      terms_.insert(place, {stride, most});
  }

  // Whether one may lie in a closed range.
  bool reaches(int64_t low, int64_t high) { return search(0, reach_, low, high); }

 private:
  struct Term {
    int64_t stride, most;
  };

  // Views that slicing has made leave the largest stride a choice or two, and so on down.
  bool search(size_t first, int64_t reach, int64_t low, int64_t high) {
    if (high < 0 || low > reach) return false;
    if (low <= 0 || --steps_ < 0) return true;
    int64_t divisor = 0;
    for (size_t i = first; i < terms_.size(); ++i) divisor = std::gcd(divisor, terms_[i].stride);
    if (high / divisor * divisor < low) return false;
    const auto [stride, most] = terms_[first];
    reach -= stride * most;
    for (int64_t n = std::min(most, high / stride); n >= 0 && n * stride + reach >= low; --n) {
      if (search(first + 1, reach, low - n * stride, high - n * stride)) return true;
    }
    return false;
  }

  // The largest stride first.
  c10::SmallVector<Term, 8> terms_;
  int64_t reach_ = 0, steps_ = 1 << 22;
};

bool has_known_elements(const at::Tensor& tensor) {
  return tensor.has_storage() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         tensor.numel() > 0;
}

bool has_address(const at::Tensor& tensor) {
  return !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

// The bytes from the first element of `a` to that of `b`, if they may lie in the same memory.
std::optional<int64_t> distance_between(const at::Tensor& a, const at::Tensor& b) {
  if (!has_known_elements(a) || !has_known_elements(b)) return std::nullopt;
  const int64_t offset =
      b.storage_offset() * b.element_size() - a.storage_offset() * a.element_size();
  if (a.is_alias_of(b)) return offset;
  if (!has_address(a) || !has_address(b) || a.device() != b.device()) return std::nullopt;
  // Lazy clones have one address until either is written.
  if (c10::impl::cow::is_cow_data_ptr(a.storage().data_ptr())) return std::nullopt;
  return reinterpret_cast<intptr_t>(b.const_data_ptr()) -
         reinterpret_cast<intptr_t>(a.const_data_ptr());
}

int64_t last_offset(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  return last * tensor.element_size();
}

}  // namespace

bool share_memory(const at::Tensor& a, const at::Tensor& b) {
  const std::optional<int64_t> distance = distance_between(a, b);
  if (!distance) return false;
  // With `b` counted back from its last element, the offsets of two that meet add up to this.
  const int64_t sum = *distance + last_offset(b);
  const int64_t low = sum - a.element_size() + 1, high = sum + b.element_size() - 1;
  if (high < 0 || *distance >= last_offset(a) + a.element_size()) return false;
  StridedSums sums;
  for (const at::Tensor* tensor : {&a, &b}) {
    for (int64_t axis = 0; axis < tensor->dim(); ++axis)
      sums.add(tensor->stride(axis) * tensor->element_size(), tensor->size(axis) - 1);
  }
  return sums.reaches(low, high);
}

bool repeats_elements(const at::Tensor& tensor) {
  if (!has_known_elements(tensor) || tensor.is_non_overlapping_and_dense()) return false;
  // Two such elements first differ along some axis, and later axes make up for that either way.
  for (int64_t first = 0; first < tensor.dim(); ++first) {
    if (tensor.size(first) == 1) continue;
    StridedSums sums;
    sums.add(tensor.stride(first), tensor.size(first) - 2);
    int64_t balance = -tensor.stride(first);
    for (int64_t axis = first + 1; axis < tensor.dim(); ++axis) {
      sums.add(tensor.stride(axis), 2 * (tensor.size(axis) - 1));
      balance += tensor.stride(axis) * (tensor.size(axis) - 1);
    }
    if (sums.reaches(balance, balance)) return true;
  }
  return false;
}

bool coincide(const at::Tensor& a, const at::Tensor& b) {
  return distance_between(a, b) == 0 && a.element_size() == b.element_size() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

}  // namespace of
