// What long sequential loops need on CUDA.
#pragma once

#include <algorithm>

#include "runtime/cuda/lanes.cuh"

namespace of {

// The elements that tapes may take. Saving a few megabytes is not worth more launches.
inline int64_t workspace(int64_t elements) { return std::max<int64_t>(elements, 1 << 22); }

}  // namespace of
