#include "runtime/torch/devices.h"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/cuda/faults.h"

namespace of {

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

void raise_earlier_fault(c10::DispatchKeySet keys) {
  if (cuda::take_fault && !keys.has_backend(c10::BackendComponent::MetaBit)) {
    const std::string fault = cuda::take_fault(/*wait=*/false);
    if (fault.empty()) return;
    // Like all bad data, and unlike a refusal of this call's arguments, it is no c10::Error.
    throw std::runtime_error(
        fault + ", in an earlier CUDA call; CUDA_LAUNCH_BLOCKING=1 raises in that call");
  }
}

void launch(const Kernels& kernels, Call& call, at::Device device) {
  if (!device.is_cuda()) return kernels.cpu(call);
  TORCH_CHECK(kernels.cuda, call.op,
              ": this library was built without CUDA kernels, as nvcc was not "
              "found; install the CUDA toolkit, or set CUDA_HOME, and import the library again");
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  call.stream = cuda.getStreamNativeHandle(cuda.getStream(device));
  call.is_deterministic = at::globalContext().deterministicAlgorithms();
  kernels.cuda(call);
}

}  // namespace of
