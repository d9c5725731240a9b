// Which device a call runs on, and how a kernel is started there.
#pragma once

#include "runtime/torch/overload.h"

namespace of {

// As in torch, a 0-d CPU tensor is a number, and goes with tensors on any device.
inline bool is_host_number(const Tensor& tensor) { return tensor.is_cpu() && tensor.dim() == 0; }

at::Device common_device(const Frame& frame);

// Raises the error for bad data that an earlier CUDA kernel has met.
void raise_earlier_fault(c10::DispatchKeySet keys);

// Runs the device's kernel, on its current stream. A meta call runs the CPU's.
void launch(const Kernels& kernels, Call& call, at::Device device);

}  // namespace of
