#include "runtime/torch/devices.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/cuda/faults.h"

namespace of {
namespace {

void* current_stream() {
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  return cuda.getStreamNativeHandle(cuda.getStream(cuda.getDevice()));
}

at::Device common_device(const Frame& frame) {
  std::optional<int> first;
  const auto visit = [&](int position) {
    first = first.value_or(position);
    const at::Device expected = frame.tensor(*first)->device(),
                     found = frame.tensor(position)->device();
    TORCH_CHECK(found == expected, frame.op.name,
                ": Expected all tensors to be on the same device, but ",
                frame.overload.names[*first], " is on ", expected, " and ",
                frame.overload.names[position], " is on ", found);
  };
  for (const int position : frame.overload.operands) {
    if (frame.tensor(position) && !is_host_number(*frame.tensor(position))) visit(position);
  }
  for (const int position : frame.targets()) visit(position);
  return first ? frame.tensor(*first)->device() : at::Device(at::kCPU);
}

void raise_earlier_fault() {
  // Collecting a fault waits for the device, which would ruin a capture. A later call does it.
  if (!cuda::has_fault || !cuda::has_fault() || cuda::is_capturing(current_stream())) return;
  const std::string fault = cuda::take_fault(/*wait=*/false);
  if (fault.empty()) return;
  // Like all bad data, and unlike a refusal of this call's arguments, it is no c10::Error.
  throw std::runtime_error(fault +
                           ", in an earlier CUDA call; CUDA_LAUNCH_BLOCKING=1 raises in that call");
}

// FSDP and others free a tensor's storage and keep its shape.
void check_allocated(const Frame& frame, int position) {
  const Tensor* tensor = frame.tensor(position);
  TORCH_CHECK(!tensor || tensor->storage().data() || tensor->numel() == 0, frame.op.name, ": ",
              frame.overload.names[position], " has elements, but its storage has been freed");
}

}  // namespace

OnDevice::OnDevice(const Frame& frame, c10::DispatchKeySet keys)
    : device(common_device(frame)),
      guard_(device.is_cuda() ? std::optional(device) : std::nullopt) {
  if (keys.has_backend(c10::BackendComponent::MetaBit)) return;
  raise_earlier_fault();
  for (const int position : frame.overload.operands) check_allocated(frame, position);
  for (const int position : frame.targets()) check_allocated(frame, position);
}

c10::Allocator* allocator_of(at::Device device) {
  return device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                          : c10::GetCPUAllocator();
}

Tensor new_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType type,
                  at::Device device) {
  if (device.is_meta()) return at::empty_strided(sizes, strides, at::dtype(type).device(device));
  const c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  return at::detail::empty_strided_generic(sizes, strides, allocator_of(device), keys, type);
}

Tensor new_tensor(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, at::ScalarType type,
                  at::Device device) {
  if (device.is_meta())
    return at::empty_strided_symint(sizes, strides, at::dtype(type).device(device));
  return new_tensor(C10_AS_INTARRAYREF_SLOW(sizes), C10_AS_INTARRAYREF_SLOW(strides), type, device);
}

void launch(const Kernels& kernels, Call& call, at::Device device) {
  if (!device.is_cuda()) return kernels.cpu(call);
  TORCH_CHECK(kernels.cuda, call.op,
              ": this library was built without CUDA kernels, as nvcc was not "
              "found; install the CUDA toolkit, or set CUDA_HOME, and import the library again");
  call.stream = current_stream();
  call.is_deterministic = at::globalContext().deterministicAlgorithms();
  kernels.cuda(call);
}

}  // namespace of
