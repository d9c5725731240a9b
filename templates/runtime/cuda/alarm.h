// Makes a call's results NaN after a fault that belongs to no one element, such as a term with an
// index out of range. The faulty thread raises the call's alarm, and a last kernel looks at it.
// See opforge's target/fault_tolerance.py for the checks that need this.
#pragma once

#include "runtime/core/iteration.h"

namespace of::cuda {

// A tensor of any float dtype, without its axes of length 1.
struct Floats {
  struct Axis {
    int64_t size, stride;
  };

  Floats(void* data, int element_size) : data(data), element_size(element_size) {}

  void* data;
  int element_size;
  int axes = 0;
  Axis axis[kMaxAxes];
};

// The call's own alarm, which all its stages share.
Alarm alarm_of(const Call& call);

// Fills a tensor with NaN if the alarm has been raised. The call's last also lowers it, for the
// next replay of a graph. This is weak, as a build may have no nvcc, or no shaped kernel.
[[gnu::weak]] void spoil(const Call& call, const Floats& tensor, bool is_last);

}  // namespace of::cuda
