// How a CUDA kernel reports bad data without a synchronisation and without an assert,
// which would kill the context: it writes the first fault to host memory, where the
// library's next call finds it.
#pragma once

#include <string>

#include "runtime/core/call.h"

namespace of::cuda {

struct FaultRecord {
  enum State : int { kEmpty, kClaimed, kWritten };

  int state;
  // These are host pointers to static text. The device only copies them.
  const char* op;
  const char* message;
  const char* names[kMaxOperands];
  int count;
  Shown values[kMaxOperands];
};

// The current device's record, at the address that the device knows it by.
FaultRecord* fault_record(const char* op);

// Clears and describes a recorded fault; empty if there is none. With `wait`, kernels that
// are still running finish first. Weak, as a build without nvcc has no definition.
[[gnu::weak]] std::string take_fault(bool wait);

// Raises the launch's error, if any, and under CUDA_LAUNCH_BLOCKING=1 its fault.
void check_launch(const char* op);

// Waits for the call's stream, raises any fault, and reads a number from the device.
int64_t fetch(const Call& call, const int64_t* number);

}  // namespace of::cuda
