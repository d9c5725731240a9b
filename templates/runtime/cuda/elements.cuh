// Elements as CUDA kernels move them.
#pragma once

#include "runtime/core/formulas.h"
#include "runtime/cuda/platform.cuh"

namespace of {

// ptxas compiles `c ? 1.0f : -0.0f` as if the zero were positive. It cannot see into this.
template <class T>
__constant__ T negative_zero = T(-0.0);

namespace cuda {

template <class Element, int kWidth>
struct alignas(sizeof(Element) * kWidth) Pack {
  Element lanes[kWidth];
};

}  // namespace cuda
}  // namespace of
