// The device's side of faults.h.
#pragma once

#include "runtime/cuda/faults.h"
#include "runtime/cuda/platform.cuh"

namespace of::cuda {

// Follows each launch. It is inline because a kernel that is compiled on demand has its own copy of
// CUDA's runtime, and only that copy knows of the error.
inline void check_launch(const char* op) { check_status(op, cudaGetLastError()); }

struct Reporter {
  FaultRecord* record;
  const char* op;
  Alarm alarm;
  bool keeps_target = false;
  // The record is across the bus, so a thread looks at it only once.
  bool has_reported = false;

  // Records a fault, if it is the first. Without `names`, the values go into the message.
  template <int kCount>
  __device__ __forceinline__ void report(const char* message, const Shown* values,
                                         const char* const* names = nullptr) {
    if (alarm.flag) *alarm.flag = alarm.serial;
    volatile int& state = record->state;
    const bool is_first = !has_reported && state == FaultRecord::kEmpty &&
                          atomicCAS(&record->state, FaultRecord::kEmpty, FaultRecord::kClaimed) ==
                              FaultRecord::kEmpty;
    has_reported = true;
    if (!is_first) return;
    record->op = op;
    record->message = message;
    record->count = kCount;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      record->names[i] = names ? names[i] : nullptr;
      record->values[i] = values[i];
    }
#if __CUDA_ARCH__ >= 700
    // In a kernel that has a fence, ptxas makes every atomic wait for its result.
    asm volatile("st.release.sys.b32 [%0], %1;" ::"l"(&record->state),
                 "r"(int{FaultRecord::kWritten})
                 : "memory");
#else
    __threadfence_system();
    state = FaultRecord::kWritten;
#endif
  }
};

}  // namespace of::cuda
