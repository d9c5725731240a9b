#include "runtime/torch/overlap.h"

#include <c10/core/impl/COW.h>

#include <numeric>

#include "runtime/torch/layout.h"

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
  return tensor.has_storage() && !is_symbolic(tensor) && tensor.numel() > 0;
}

bool has_address(const at::Tensor& tensor) {
  return !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

// The bytes from the start of the storage of `a` to that of `b`, if they may be the same memory.
std::optional<int64_t> distance_between(const at::Tensor& a, const at::Tensor& b) {
  if (!a.has_storage() || !b.has_storage()) return std::nullopt;
  if (a.is_alias_of(b)) return 0;
  if (!has_address(a) || !has_address(b) || a.device() != b.device()) return std::nullopt;
  // Lazy clones have one address until either is written.
  if (c10::impl::cow::is_cow_data_ptr(a.storage().data_ptr())) return std::nullopt;
  return reinterpret_cast<intptr_t>(b.storage().data()) -
         reinterpret_cast<intptr_t>(a.storage().data());
}

bool holds(const c10::SymBool& condition) { return TORCH_GUARD_OR_FALSE(condition); }

// A tensor's elements, in bytes from the start of some storage.
struct Region {
  // A stride, and the most times that it is taken.
  using Axis = std::pair<c10::SymInt, c10::SymInt>;

  Region(const at::Tensor& tensor, int64_t distance)
      : width(tensor.element_size()), begin(tensor.sym_storage_offset() * width + distance) {
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
      if (!holds(tensor.sym_size(axis).sym_eq(1)))
        axes.emplace_back(tensor.sym_stride(axis) * width, tensor.sym_size(axis) - 1);
    }
  }

  c10::SymInt end() const {
    c10::SymInt end = begin + width;
    for (const auto& [stride, most] : axes) end += stride * most;
    return end;
  }

  int64_t width;
  c10::SymInt begin;
  std::vector<Axis> axes;
};

// Whether two regions lie one after the other, or do so in each step of their largest stride, as
// slices of one tensor do. This needs no size's value.
bool take_turns(Region a, Region b) {
  while (!holds(a.end().sym_le(b.begin)) && !holds(b.end().sym_le(a.begin))) {
    std::optional<c10::SymInt> period;
    for (const Region* region : {&a, &b}) {
      for (const auto& [stride, _] : region->axes) {
        if (!period || holds(stride.sym_gt(*period))) period = stride;
      }
    }
    if (!period) return false;
    const auto repeats = [&](const Region::Axis& axis) {
      return holds(axis.first.sym_eq(*period));
    };
    if (std::erase_if(a.axes, repeats) + std::erase_if(b.axes, repeats) == 0) return false;
    if (!holds((a.end() - b.begin).sym_le(*period)) || !holds((b.end() - a.begin).sym_le(*period)))
      return false;
  }
  return true;
}

// The exact test, which fixes the value of any symbolic size.
bool meet(const Region& a, const Region& b) {
  // With `b` counted back from its last element, the offsets of two that meet add up to this.
  const c10::SymInt sum = b.end() - b.width - a.begin;
  if (!sum.has_hint() || !a.end().has_hint()) return false;
  const auto value = [](const c10::SymInt& size) { return size.guard_int(__FILE__, __LINE__); };
  StridedSums sums;
  for (const Region* region : {&a, &b}) {
    for (const auto& [stride, most] : region->axes) {
      if (!stride.has_hint() || !most.has_hint()) return false;
      sums.add(value(stride), value(most));
    }
  }
  return sums.reaches(value(sum) - a.width + 1, value(sum) + b.width - 1);
}

// The bytes of some memory from a tensor's first element to just past its last.
struct Stretch {
  uintptr_t memory;
  int64_t begin, end;
  size_t index;
};

Stretch stretch_of(const at::Tensor& tensor, size_t index, bool by_address) {
  const auto storage = reinterpret_cast<uintptr_t>(tensor.storage().unsafeGetStorageImpl());
  if (is_symbolic(tensor)) return {storage, 0, INT64_MAX, index};
  const int64_t width = tensor.element_size();
  const int64_t base = by_address ? reinterpret_cast<intptr_t>(tensor.storage().data()) : 0;
  const int64_t begin = base + tensor.storage_offset() * width;
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  return {by_address ? 0 : storage, begin, begin + (last + 1) * width, index};
}

}  // namespace

bool share_memory(const at::Tensor& a, const at::Tensor& b) {
  const std::optional<int64_t> distance = distance_between(a, b);
  if (!distance || holds(a.sym_numel().sym_eq(0)) || holds(b.sym_numel().sym_eq(0))) return false;
  const Region first(a, 0), second(b, *distance);
  return !take_turns(first, second) && meet(first, second);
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
  const std::optional<int64_t> distance = distance_between(a, b);
  const int64_t width = a.element_size();
  return distance && width == b.element_size() &&
         is_same(a.sym_storage_offset() * width, b.sym_storage_offset() * width + *distance) &&
         std::ranges::equal(a.sym_sizes(), b.sym_sizes(), is_same) &&
         std::ranges::equal(a.sym_strides(), b.sym_strides(), is_same);
}

void each_near_pair(c10::ArrayRef<const at::Tensor*> tensors, size_t written,
                    c10::function_ref<void(size_t, size_t)> visit) {
  const bool by_address =
      std::ranges::all_of(tensors, [](const at::Tensor* tensor) { return has_address(*tensor); });
  c10::SmallVector<Stretch, 12> stretches;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const at::Tensor& tensor = *tensors[index];
    if (tensor.has_storage() && (is_symbolic(tensor) || tensor.numel() > 0))
      stretches.push_back(stretch_of(tensor, index, by_address));
  }
  std::ranges::sort(stretches, [](const Stretch& a, const Stretch& b) {
    return std::tie(a.memory, a.begin, a.index) < std::tie(b.memory, b.begin, b.index);
  });

  // Those that may reach the next one. Many that are only read may be one tensor.
  c10::SmallVector<const Stretch*, 12> writes, reads;
  for (const Stretch& next : stretches) {
    const auto visit_all = [&](auto& open) {
      const auto has_ended = [&](const Stretch* earlier) {
        return earlier->memory != next.memory || earlier->end <= next.begin;
      };
      open.erase(std::remove_if(open.begin(), open.end(), has_ended), open.end());
      for (const Stretch* earlier : open)
        visit(std::min(earlier->index, next.index), std::max(earlier->index, next.index));
    };
    visit_all(writes);
    if (next.index < written) visit_all(reads);
    (next.index < written ? writes : reads).push_back(&next);
  }
}

}  // namespace of
