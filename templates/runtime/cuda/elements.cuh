// Elements as CUDA kernels move them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "runtime/core/formulas.h"

namespace of {

// ptxas compiles `c ? 1.0f : -0.0f` as if the zero were positive. It cannot see into this.
template <class T>
__constant__ T negative_zero = T(-0.0);

namespace cuda {

template <class Element, int kWidth>
struct alignas(sizeof(Element) * kWidth) Pack {
  Element lanes[kWidth];
};

template <class To, class From>
__device__ __forceinline__ To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  ::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace cuda
}  // namespace of
