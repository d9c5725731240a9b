#include "runtime/torch/layout.h"

#include <numeric>

namespace of {
namespace {

using c10::SymInt;

bool is_less(const SymInt& a, const SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_lt(b)); }

c10::SymDimVector broadcast_sizes(const Frame& frame) {
  c10::SymDimVector sizes;
  c10::SmallVector<int, 6> givers;  // For each axis, the operand that its size came from.
  for (const int position : frame.overload.operands) {
    const Tensor* tensor = frame.tensor(position);
    if (!tensor) continue;
    const int64_t missing = std::max<int64_t>(tensor->dim() - std::ssize(sizes), 0);
    sizes.insert(sizes.begin(), missing, SymInt(1));
    givers.insert(givers.begin(), missing, position);
    int64_t axis = sizes.size() - tensor->dim();
    for (const SymInt& size : tensor->sym_sizes()) {
      if (is_same(sizes[axis], 1)) {
        sizes[axis] = size;
        givers[axis] = position;
      } else if (!is_same(size, 1)) {
        const auto& names = frame.overload.names;
        TORCH_SYM_CHECK(size.sym_eq(sizes[axis]), frame.op.name, ": the size of ",
                        names[givers[axis]], " (", sizes[axis], ") must match the size of ",
                        names[position], " (", size, ") at dimension ", axis, "; shapes ",
                        frame.tensor(givers[axis])->sym_sizes(), " and ", tensor->sym_sizes(),
                        " do not broadcast");
      }
      ++axis;
    }
  }
  return sizes;
}

// Positive if axis `a` belongs outside axis `b`, negative if inside, and 0 if no operand
// has a view. The first operand that steps along both axes decides.
int compare_axes(c10::ArrayRef<const Tensor*> operands, c10::SymIntArrayRef sizes, int64_t a,
                 int64_t b) {
  for (const Tensor* tensor : operands) {
    if (!tensor) continue;
    const auto stride = [&](int64_t axis) -> SymInt {
      const int64_t own = axis - (std::ssize(sizes) - tensor->dim());
      const bool is_broadcast =
          own < 0 || (is_same(tensor->sym_size(own), 1) && !is_same(sizes[axis], 1));
      return is_broadcast ? 0 : tensor->sym_stride(own);
    };
    const SymInt along_a = stride(a), along_b = stride(b);
    if (is_same(along_a, 0) || is_same(along_b, 0)) continue;
    if (is_less(along_a, along_b)) return -1;
    if (is_less(along_b, along_a) || is_less(sizes[b], sizes[a])) return 1;
  }
  return 0;
}

// Whether every operand is a tensor of the result's own sizes, in a memory format.
bool all_have_format(const Frame& frame, const c10::SymDimVector& sizes, at::MemoryFormat format) {
  return std::ranges::all_of(frame.overload.operands, [&](int position) {
    const Tensor* tensor = frame.tensor(position);
    if (!tensor) return !frame[position].isScalar();
    return !is_symbolic(*tensor) && std::ranges::equal(tensor->sym_sizes(), sizes, is_same) &&
           tensor->is_contiguous(format);
  });
}

// The axes of a result, innermost first. With no operands, it is contiguous.
c10::DimVector axis_order(c10::ArrayRef<const Tensor*> operands, c10::SymIntArrayRef sizes) {
  const int64_t rank = sizes.size();
  c10::DimVector order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  // The comparison is only a partial order, so the way of sorting matters: each axis
  // sinks inward, past undecided axes, until an operand objects.
  for (int64_t next = 1; next < rank; ++next) {
    for (int64_t moving = next, inner = next - 1; inner >= 0; --inner) {
      const int verdict = compare_axes(operands, sizes, order[inner], order[moving]);
      if (verdict < 0) break;
      if (verdict > 0) {
        std::swap(order[inner], order[moving]);
        moving = inner;
      }
    }
  }
  return order;
}

c10::DimVector axis_order(const Frame& frame, const c10::SymDimVector& sizes) {
  // These two only settle the strides of axes of length 1, which tell convolutions what
  // format a tensor is meant to have.
  c10::SmallVector<const Tensor*, 4> operands;
  if (all_have_format(frame, sizes, at::MemoryFormat::Contiguous))
    return axis_order(operands, sizes);
  if (all_have_format(frame, sizes, at::MemoryFormat::ChannelsLast)) return {1, 3, 2, 0};
  for (const int position : frame.overload.operands) operands.push_back(frame.tensor(position));
  return axis_order(operands, sizes);
}

c10::SymDimVector dense_strides(c10::IntArrayRef order, c10::SymIntArrayRef sizes) {
  c10::SymDimVector strides(sizes.size());
  SymInt stride = 1;
  for (const int64_t axis : order) {
    strides[axis] = stride;
    stride *= sizes[axis].max(1);
  }
  return strides;
}

}  // namespace

bool is_same(const SymInt& a, const SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_eq(b)); }

Layout broadcast_layout(const Frame& frame) {
  Layout layout{broadcast_sizes(frame)};
  layout.strides = dense_strides(axis_order(frame, layout.sizes), layout.sizes);
  return layout;
}

c10::SymDimVector strides_like(const Tensor* like, c10::SymIntArrayRef sizes) {
  if (!like || like->dim() != std::ssize(sizes))
    return dense_strides(axis_order(c10::ArrayRef<const Tensor*>(), sizes), sizes);
  return dense_strides(axis_order({like}, like->sym_sizes()), sizes);
}

const Tensor* plain_layout(const Frame& frame) {
  const Tensor* first = nullptr;
  for (const int position : frame.overload.operands) {
    const Tensor* tensor = frame.tensor(position);
    if (!tensor) continue;
    if (is_symbolic(*tensor)) return nullptr;
    first = first ? first : tensor;
    if (tensor->sizes() != first->sizes() || tensor->strides() != first->strides()) return nullptr;
  }
  // An axis of length 1 may have any stride, which the general rule tidies up.
  const bool is_unambiguous =
      std::ranges::all_of(first->sizes(), [](int64_t size) { return size > 1; });
  return is_unambiguous && first->is_non_overlapping_and_dense() ? first : nullptr;
}

}  // namespace of
