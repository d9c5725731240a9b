// How a CUDA kernel reports bad data without a synchronisation and without an assert,
// which would kill the context: it writes the first fault to host memory, where the
// library's next call finds it. One that nobody has collected by the end fails the process.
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

constexpr int kMaxDevices = 64;

int current_device(const char* op);

// The current device's record, at the address that the device knows it by.
FaultRecord* fault_record(const Call& call);

// These three are weak, as a build without nvcc has no definitions.

// Follows the launches of a call that has asked for the record, so that they can be waited for.
[[gnu::weak]] void watch(const Call& call);

// Whether some kernel has recorded a fault. It makes no call to CUDA.
[[gnu::weak]] bool has_fault();

// Clears and describes a recorded fault; empty if there is none. With `wait`, the watched calls
// finish first. It touches only their devices, and leaves one alone if the caller's stream there is
// being captured, since waiting would ruin the graph.
[[gnu::weak]] std::string take_fault(bool wait, void* (*current_stream)(int device));

// Raises a launch's cudaError_t, if any, and under CUDA_LAUNCH_BLOCKING=1 its fault.
void check_status(const char* op, int status);

// Waits for the call's stream, raises any fault, and reads a number from the device.
int64_t fetch(const Call& call, const int64_t* number);

}  // namespace of::cuda
