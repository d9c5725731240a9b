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

// These three are weak, as a build without nvcc has no definitions.

// Whether some kernel has recorded a fault. It makes no call to CUDA.
[[gnu::weak]] bool has_fault();

// Clears and describes a recorded fault; empty if there is none. With `wait`, kernels that
// are still running finish first.
[[gnu::weak]] std::string take_fault(bool wait);

// Whether a stream's work is going into a graph. Nothing may then wait for the device.
[[gnu::weak]] bool is_capturing(void* stream);

// Raises the launch's error, if any, and under CUDA_LAUNCH_BLOCKING=1 its fault.
void check_launch(const char* op);

// Waits for the call's stream, raises any fault, and reads a number from the device.
int64_t fetch(const Call& call, const int64_t* number);

}  // namespace of::cuda
