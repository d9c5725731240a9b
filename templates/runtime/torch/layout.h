// The shape and the memory layout of a result, by torch's rules. The code runs on
// symbolic sizes too, so a compiled graph predicts exactly what an eager call returns.
#pragma once

#include "runtime/torch/overload.h"

namespace of {

struct Layout {
  c10::SymDimVector sizes;
  c10::SymDimVector strides;
};

Layout broadcast_layout(const Frame& frame);

// Dense strides in the order of another tensor's, or contiguous if it is null or of another rank.
c10::SymDimVector strides_like(const Tensor* like, c10::SymIntArrayRef sizes);

// The operand whose sizes and strides a result simply takes, if there is one.
const Tensor* plain_layout(const Frame& frame);

inline bool is_symbolic(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// Whether two sizes are equal. A symbolic size whose value is unknown counts as unequal.
bool is_same(const c10::SymInt& a, const c10::SymInt& b);

}  // namespace of
