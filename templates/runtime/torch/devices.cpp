#include "runtime/torch/devices.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/cuda/alarm.h"
#include "runtime/cuda/faults.h"
#include "runtime/torch/targets.h"

namespace of {
namespace {

std::string why_no_cuda = "its build had no CUDA build of torch, or no fit nvcc";

void* current_stream(int device) {
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  return cuda.getStreamNativeHandle(cuda.getStream(at::Device(at::kCUDA, device)));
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
  if (!cuda::has_fault || !cuda::has_fault()) return;
  const std::string fault = cuda::take_fault(/*wait=*/false, current_stream);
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

bool overwrites_input(const Frame& frame) {
  if (frame.overload.mode != Mode::out) return frame.overload.mode != Mode::functional;
  return std::ranges::any_of(frame.targets(), [&](int target) {
    return std::ranges::any_of(frame.op.operands, [&](int input) {
      return frame.tensor(input) && might_overlap(*frame.tensor(target), *frame.tensor(input));
    });
  });
}

extern "C" OF_EXPORT void opforge_explain_no_cuda(const char* reason) { why_no_cuda = reason; }

void launch(const Kernels& kernels, Call& call, at::Device device) {
  if (!device.is_cuda()) return kernels.cpu(call);
  // This is no c10::Error, which override() would take for a refusal and hide.
  if (!cuda::watch)
    fail(call.op, c10::str("this library was built without CUDA kernels, as ", why_no_cuda));
  call.stream = current_stream(device.index());
  call.is_deterministic = at::globalContext().deterministicAlgorithms();
  kernels.cuda(call);
  if (call.has_checks) cuda::watch(call);
}

Tensor take_alarm(const Call& call, at::Device device, c10::ArrayRef<Tensor> results) {
  if (!call.alarm.flag) return Tensor();
  Tensor flag = at::for_blob(call.alarm.flag, {1})
                    .options(at::dtype(at::kLong).device(device))
                    .target_device(device)
                    .make_tensor();
  const Tensor is_raised = flag.eq(static_cast<int64_t>(call.alarm.serial));
  spoil_if_alarmed(call, results);
  flag.masked_fill_(is_raised, 0);
  return is_raised.squeeze(0);
}

void spoil_if_alarmed(const Call& call, c10::ArrayRef<Tensor> results) {
  if (!call.alarm.flag) return;
  c10::SmallVector<cuda::Floats, 1> floats;
  for (const Tensor& result : results) {
    if (!result.is_floating_point() || result.numel() == 0) continue;
    cuda::Floats& added = floats.emplace_back(result.mutable_data_ptr(), result.element_size());
    for (int64_t axis = 0; axis < result.dim(); ++axis) {
      if (result.size(axis) > 1)
        added.axis[added.axes++] = {result.size(axis), result.stride(axis)};
    }
  }
  for (const cuda::Floats& each : floats) cuda::spoil(call, each, &each == &floats.back());
}

}  // namespace of

// For the Python package's `synchronize`. It returns the fault, or an empty text.
extern "C" OF_EXPORT const char* opforge_take_fault() {
  using namespace of;
  return error_of(
      [] { return cuda::take_fault ? cuda::take_fault(/*wait=*/true, current_stream) : ""; });
}
