#include "runtime/torch/shaped/workspace.h"

#include <ATen/ops/scalar_tensor.h>

#include "runtime/core/float8.h"
#include "runtime/torch/devices.h"
#include "runtime/torch/layout.h"
#include "runtime/torch/targets.h"

namespace of {
namespace {

// Gives each declared axis one stride, if every group's dimensions merge.
bool merge_groups(const Slot& slot, const Tensor& tensor, bool is_permuted, Strided& merged) {
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  bool all_merge = true;
  for (size_t at = 0; at < slot.axes.size(); ++at) {
    int64_t &size = merged.sizes[at] = 1, &stride = merged.strides[at] = 0;
    for (int i = slot.axes[at].first + slot.axes[at].count - 1; i >= slot.axes[at].first; --i) {
      const int64_t dimension = is_permuted ? i : slot.dimensions[i];
      if (sizes[dimension] == 1) continue;
      if (size == 1) stride = strides[dimension];
      all_merge = all_merge && strides[dimension] == size * stride;
      size *= sizes[dimension];
    }
  }
  return all_merge || tensor.numel() == 0;
}

// One stretch of host memory, so short that torch would take longer to start on it than to finish.
bool is_small_block(const Tensor& tensor) {
  return tensor.is_cpu() && 0 < tensor.numel() && tensor.numel() <= 1 << 14 &&
         tensor.is_non_overlapping_and_dense();
}

template <class T>
void fill_tensor(const Tensor& target, T value) {
  if (value == 0 && !std::signbit(value) && is_small_block(target))
    std::memset(target.mutable_data_ptr(), 0, target.nbytes());
  else
    target.fill_(value);
}

// Past its largest value an f8e4m3 stays there, where some versions of torch give NaN.
void copy_tensor(const Tensor& target, const Tensor& source) {
  constexpr double kLargest = Float8Format<f8e4m3>::kCeiling;
  if (is_small_block(target) && source.dtype() == target.dtype() &&
      source.sizes() == target.sizes() && source.strides() == target.strides())
    std::memmove(target.mutable_data_ptr(), source.const_data_ptr(), target.nbytes());
  else if (target.scalar_type() == at::kFloat8_e4m3fn && source.dtype() != target.dtype())
    target.copy_(source.to(at::kFloat).clamp(-kLargest, kLargest));
  else
    target.copy_(source);
}

}  // namespace

TensorWorkspace::TensorWorkspace(const Frame& frame, Shapes& shapes, at::Device device)
    : frame_(frame), shapes_(shapes), device_(device), held_(shapes.slots().size()) {
  for (const int position : frame.op.operands) {
    const Tensor* given = frame.tensor(position);
    if (!given) continue;
    held_[position].has_values = true;
    held_[position].tensor =
        given->device() == device || device.is_meta()
            ? *given
            : at::scalar_tensor(given->item(), given->options().device(device));
  }
}

void TensorWorkspace::begin(bool can_fail, bool can_overwrite) {
  if (shapes_.unknowns()) return;
  if (frame_.overload.mode == Mode::mutating) {
    writes_to_copies_ = !can_overwrite;
    for (const int position : frame_.targets()) {
      if (writes_to_copies_) held_[position].tensor = held_[position].tensor.clone();
    }
  } else if (!can_fail || !device_.is_cpu()) {
    // A call that fails on the CPU must leave the caller's tensors as they were.
    take_targets(can_overwrite);
  }
  // Ahead of any small table, which would split the block that the last result has left free.
  for (int i = 0; i < frame_.op.results; ++i) tensor(frame_.op.arguments + i);
}

void TensorWorkspace::settle(int slot, std::initializer_list<int64_t> sizes) {
  shapes_.settle(slot, sizes);
  // Index arithmetic counts on a size being that of a tensor that exists.
  tensor(slot);
}

void TensorWorkspace::take_targets(bool can_overwrite) {
  const bool is_inplace = frame_.overload.mode == Mode::inplace;
  int slot = frame_.op.arguments;
  for (const Tensor& target : frame_.target_tensors()) {
    const auto is_at_risk = [&](int position) {
      if (is_inplace && position == frame_.op.target) return !can_overwrite;
      return frame_.tensor(position) && might_overlap(target, *frame_.tensor(position));
    };
    if (std::ranges::none_of(frame_.op.operands, is_at_risk))
      held_[slot] = {target, Tensor(), is_inplace};
    ++slot;
  }
}

bool TensorWorkspace::overwritten(int slot) const {
  return held_[frame_.op.arguments].tensor.is_same(held_[slot].tensor);
}

bool TensorWorkspace::narrow(int slot) const {
  const DType dtype = shapes_.slots()[slot].dtype;
  return compute_dtype(dtype) != dtype;
}

bool TensorWorkspace::is_unsaved(int slot) const {
  const Residuals& residuals = frame_.op.residuals;
  const int number = slot - frame_.op.arguments - frame_.op.results;
  return residuals.is_forward && !frame_.overload.primal &&
         residuals.added - residuals.optional <= number && number < residuals.added;
}

const Tensor& TensorWorkspace::tensor(int slot) {
  Tensor& held = held_[slot].tensor;
  if (held.defined()) return held;
  const Slot& declared = shapes_.slots()[slot];
  // An optional result that this call does not give.
  if (!declared.is_declared && slot < frame_.op.arguments + frame_.op.results) return held;
  if (declared.base >= 0) {
    const Tensor& whole = tensor(declared.base);
    if (std::ranges::equal(declared.sizes, whole.sym_sizes(), is_same)) return held = whole;
    return held = whole.as_strided_symint(declared.sizes, whole.sym_strides());
  }
  if (is_unsaved(slot)) {
    // It has no memory, but the same strides, so that the launchers choose as they do when saving.
    held =
        new_tensor(c10::IntArrayRef{0}, c10::IntArrayRef{1}, scalar_type(declared.dtype), device_);
    held.unsafeGetTensorImpl()->set_sizes_and_strides(declared.sizes, shapes_.strides(slot));
    return held;
  }
  return held = new_tensor(declared.sizes, shapes_.strides(slot), scalar_type(declared.dtype),
                           device_);
}

int64_t TensorWorkspace::stride(int slot, int axis) {
  const Slot& declared = shapes_.slots()[slot];
  Strided merged;
  if (merge_groups(declared, tensor(slot), /*is_permuted=*/false, merged))
    return merged.strides[axis];
  int64_t stride = 1;
  for (size_t later = axis + 1; later < declared.axes.size(); ++later)
    stride *= merged.sizes[later];
  return stride;
}

void TensorWorkspace::write_back(int slot) {
  Held& held = held_[slot];
  if (!held.copy.defined() || is_read_only(slot)) return;
  copy_tensor(held.tensor.permute(shapes_.slots()[slot].dimensions), held.copy);
  retired_.push_back(std::exchange(held.copy, Tensor()));
}

const Tensor& TensorWorkspace::opened(int slot, DType dtype, bool keeps_values, Strided& merged) {
  for (int other = 0; other < std::ssize(held_); ++other) {
    const Tensor& copy = held_[other].copy;
    if (!copy.defined() || root(other) != root(slot)) continue;
    if (other != slot || copy.scalar_type() != scalar_type(dtype)) write_back(other);
  }
  const Slot& declared = shapes_.slots()[slot];
  const Tensor& own = tensor(slot);
  has_opened_result_ |= root(slot) == frame_.op.arguments;
  const bool has_values = std::exchange(held_[root(slot)].has_values, true);
  Tensor& copy = held_[slot].copy;
  if (!copy.defined()) {
    if (merge_groups(declared, own, /*is_permuted=*/false, merged) && dtype == declared.dtype)
      return own;
    const Tensor permuted = own.permute(declared.dimensions);
    const c10::SymIntArrayRef sizes = permuted.sym_sizes();
    copy = new_tensor(sizes, strides_like(nullptr, sizes), scalar_type(dtype), device_);
    if (has_values && keeps_values) copy.copy_(permuted);
  }
  merge_groups(declared, copy, /*is_permuted=*/true, merged);
  return copy;
}

const Tensor& TensorWorkspace::opened_to_write(int slot, DType dtype) {
  Strided unused;
  return opened(slot, dtype, /*keeps_values=*/false, unused);
}

Strided TensorWorkspace::open(int slot, DType dtype) {
  Strided merged;
  const Tensor& found = opened(slot, dtype, /*keeps_values=*/true, merged);
  merged.data =
      is_read_only(slot) ? const_cast<void*>(found.const_data_ptr()) : found.mutable_data_ptr();
  if (frame_.op.is_batched && found.dim() > 0 && found.size(0) > 1)
    merged.batch_bytes = found.stride(0) * found.element_size();
  return merged;
}

void TensorWorkspace::fill(int slot, DType dtype, double value) {
  // torch refuses a number that is past the largest of a narrow type.
  const double rounded = dtype == f16      ? float(at::Half(value))
                         : dtype == bf16   ? float(at::BFloat16(value))
                         : dtype == f8e4m3 ? round_to_float8<f8e4m3>(float(value))
                         : dtype == f8e5m2 ? round_to_float8<f8e5m2>(float(value))
                                           : value;
  fill_tensor(opened_to_write(slot, dtype), rounded);
}

void TensorWorkspace::fill(int slot, DType dtype, int64_t value) {
  fill_tensor(opened_to_write(slot, dtype), value);
}

void TensorWorkspace::copy(int slot, DType dtype, int source) {
  const Tensor& target = opened_to_write(slot, dtype);
  const c10::IntArrayRef from = shapes_.slots()[source].dimensions;
  const c10::IntArrayRef to = shapes_.slots()[slot].dimensions;
  const bool is_permuted = held_[slot].copy.defined();
  if (from == to && !is_permuted) return copy_tensor(target, tensor(source));
  // One of them may be 0-d where the other has one element.
  const Tensor ordered = is_permuted ? target : target.permute(to);
  c10::DimVector sizes(ordered.sizes());
  if (frame_.op.is_batched) sizes[0] = from.empty() ? 1 : tensor(source).size(0);
  copy_tensor(ordered, tensor(source).permute(from).reshape(sizes));
}

void* TensorWorkspace::scratch(int number, int64_t bytes) {
  if (bytes == 0) return nullptr;
  scratch_.resize(std::max<size_t>(scratch_.size(), number + 1));
  // Freed first, so that the allocator can hand the same block out again.
  scratch_[number].clear();
  scratch_[number] = allocator_of(device_)->allocate(bytes);
  return scratch_[number].get();
}

Tensors TensorWorkspace::finish() {
  const int first = frame_.op.arguments, end = first + frame_.op.results;
  for (int slot = 0; slot < std::ssize(held_); ++slot) {
    if (root(slot) < end) write_back(slot);
  }
  Tensors results;
  for (int slot = first; slot < end; ++slot) results.push_back(tensor(slot));
  return results;
}

}  // namespace of
