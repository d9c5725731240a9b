#include "runtime/cpu/confined.h"

#include <ATen/Parallel.h>

#include <exception>

#include "runtime/cpu/lanes.h"
#include "runtime/cpu/walk.h"

namespace of {
namespace {

// Finding a row and starting on it takes as long as converting this many elements.
constexpr double kRowCost = 32;

// An expanded axis holds one element.
int64_t distinct(const Strided& tensor, int axis) {
  return tensor.strides[axis] ? tensor.sizes[axis] : std::min<int64_t>(tensor.sizes[axis], 1);
}

template <class Key, class Visit>
void each_key(const Strided& keys, int axis, int rank, const Key* at, Visit& visit) {
  if (axis == rank) return visit(*at);
  for (int64_t i = 0; i < distinct(keys, axis); ++i)
    each_key(keys, axis + 1, rank, at + i * keys.strides[axis], visit);
}

}  // namespace

Confined::Confined(const Call& call, const Reach& reach)
    : call_(call), real_(*call.tensors), reach_(reach) {
  const auto [table, whole, rank, axis, keys, keys_rank, may_renumber] = reach;
  if ((table.dtype != f16 && table.dtype != bf16) || (keys.dtype != i32 && keys.dtype != i64))
    return;
  if (call.batch > 1) return;
  keys_ = real_.open(keys.slot, keys.dtype);
  int64_t count = 1;
  for (int i = 0; i < keys_rank; ++i) count *= distinct(keys_, i);
  double row = 1;
  for (int i = axis + 1; i < rank; ++i) row *= size(table.slot, i);
  // A whole copy streams, and on several threads. The results are the same either way.
  const double handicap = 2 * std::min(at::get_num_threads(), 4);
  if (count * (row + kRowCost) * handicap >= size(table.slot, axis) * row) return;
  keys.dtype == i32 ? list_slices<int32_t>(count) : list_slices<int64_t>(count);
  exceptions_ = std::uncaught_exceptions();
  call.tensors = this;
}

Confined::~Confined() {
  call_.tensors = &real_;
  if (is_widened_ && std::uncaught_exceptions() == exceptions_) move_slices</*kWidens=*/false>();
}

// A key that is out of range stays as it is, for the kernel's checks to find.
template <class Key>
void Confined::list_slices(int64_t count) {
  const int64_t length = size(reach_.table.slot, reach_.axis);
  // A hash table of positions in `slices_`.
  std::vector<int64_t> places(2 * count, -1);
  Key* const renumbered = static_cast<Key*>(real_.scratch(kKeysScratch, count * sizeof(Key)));
  auto visit = [&, next = renumbered](Key key) mutable {
    if (0 <= key && key < length) {
      size_t at = owner(key, places.size());
      while (places[at] >= 0 && slices_[places[at]] != key) at = (at + 1) % places.size();
      if (places[at] < 0) places[at] = slices_.size(), slices_.push_back(key);
      key = places[at];
    }
    *next++ = key;
  };
  each_key(keys_, 0, reach_.keys_rank, static_cast<const Key*>(keys_.data), visit);
  if (!reach_.may_renumber) return;
  keys_.data = renumbered;
  for (int64_t axis = reach_.keys_rank - 1, stride = 1; axis >= 0; --axis) {
    if (keys_.strides[axis])
      keys_.strides[axis] = std::exchange(stride, stride * keys_.sizes[axis]);
  }
}

Strided Confined::open(int slot, DType dtype) {
  if (slot == reach_.keys.slot) return keys_;
  if (slot != reach_.table.slot) return real_.open(slot, dtype);
  if (is_widened_) return sums_;
  sums_ = table_ = real_.open(slot, reach_.table.dtype);
  if (reach_.may_renumber) sums_.sizes[reach_.axis] = slices_.size();
  int64_t count = 1;
  for (int axis = reach_.rank - 1; axis >= 0; --axis)
    sums_.strides[axis] = std::exchange(count, count * sums_.sizes[axis]);
  sums_.data = real_.scratch(kSumsScratch, count * sizeof(float));
  move_slices</*kWidens=*/true>();
  is_widened_ = true;
  return sums_;
}

template <bool kWidens>
void Confined::move_slices() const {
  auto* const elements = static_cast<uint16_t*>(table_.data);
  auto* const sums = static_cast<float*>(sums_.data);
  reach_.table.dtype == f16 ? move<kWidens, f16>(0, elements, sums)
                            : move<kWidens, bf16>(0, elements, sums);
}

template <bool kWidens, DType kHalf>
void Confined::move(int axis, uint16_t* elements, float* sums) const {
  if (axis == reach_.rank) {
    if constexpr (kWidens)
      *sums = from_half<kHalf>(*elements);
    else
      *elements = to_half<kHalf>(*sums);
    return;
  }
  const int64_t length = table_.sizes[axis], stride = table_.strides[axis];
  const auto descend = [&](int64_t at, int64_t place) {
    move<kWidens, kHalf>(axis + 1, elements + at * stride, sums + place * sums_.strides[axis]);
  };
  if (axis == reach_.axis) {
    for (int64_t i = 0; i < std::ssize(slices_); ++i)
      descend(slices_[i], reach_.may_renumber ? i : slices_[i]);
    return;
  }
  int64_t at = 0;
  const bool is_row = axis == reach_.rank - 1 && stride == 1;
  for (; is_row && at + kLanes<float> <= length; at += kLanes<float>) {
    if constexpr (kWidens)
      load_dense<kHalf, float>(elements + at).store(sums + at);
    else
      store_dense<kHalf>(Vec<float>::load(sums + at), elements + at);
  }
  for (; at < length; ++at) descend(at, at);
}

}  // namespace of
