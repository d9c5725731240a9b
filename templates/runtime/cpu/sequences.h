// What long sequential loops need on the CPU.
#pragma once

#include "runtime/cpu/whole.h"

namespace of {

// The elements that tapes may take. Those that fit a core's cache are not worth saving.
inline int64_t workspace(int64_t elements) { return std::max<int64_t>(elements, 1 << 16); }

}  // namespace of
