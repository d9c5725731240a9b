// Which device a call runs on, and how it gets memory and starts a kernel there.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "runtime/torch/overload.h"

namespace of {

// As in torch, a 0-d CPU tensor is a number, and goes with tensors on any device.
inline bool is_host_number(const Tensor& tensor) { return tensor.is_cpu() && tensor.dim() == 0; }

// How every call of a kernel starts. It raises the error for bad data that an earlier CUDA kernel
// has met, checks that the tensors have memory on one device, and makes that the current one.
class OnDevice {
 public:
  OnDevice(const Frame& frame, c10::DispatchKeySet keys);

  const at::Device device;

 private:
  const c10::OptionalDeviceGuard guard_;
};

// torch's allocator. On CUDA it serves the current device and stream, and any graph being captured.
c10::Allocator* allocator_of(at::Device device);

// A tensor on the current device, for a kernel that writes all of it. Unlike `at::empty`, this
// passes the dispatcher by, and is not filled with NaN under deterministic algorithms.
Tensor new_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType type,
                  at::Device device);
Tensor new_tensor(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, at::ScalarType type,
                  at::Device device);

// Whether the call is in place, or an `out=` tensor may overlap an input.
bool overwrites_input(const Frame& frame);

// Runs the device's kernel, on its current stream. A meta call runs the CPU's.
void launch(const Kernels& kernels, Call& call, at::Device device);

// Ends a call that may have raised its alarm. See cuda/alarm.h.
void spoil_if_alarmed(const Call& call, c10::ArrayRef<Tensor> results);

// The same, and returns a 0-d tensor that says whether it has. It is undefined if it cannot have.
Tensor take_alarm(const Call& call, at::Device device, c10::ArrayRef<Tensor> results);

}  // namespace of
