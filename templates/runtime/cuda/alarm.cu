#include <atomic>

#include "runtime/core/batch.h"
#include "runtime/cuda/alarm.h"
#include "runtime/cuda/launch.cuh"

namespace of::cuda {
namespace {

// Calls take flags in turn. No two calls have one serial number, so a flag needs no clearing.
constexpr int kFlags = 1024;
__device__ uint64_t flags[kFlags];

// It nearly always has nothing to do, so one block is quickest.
__global__ void spoil_kernel(const Alarm alarm, const Floats tensor, bool is_last) {
  await_turn();
  // The tensor is that of a whole batch.
  if (running_member() || *alarm.flag != alarm.serial) return;
  int64_t count = 1;
  for (int axis = 0; axis < tensor.axes; ++axis) count *= tensor.axis[axis].size;
  for (int64_t number = threadIdx.x; number < count; number += blockDim.x) {
    int64_t offset = 0, rest = number;
    for (int axis = tensor.axes - 1; axis >= 0; rest /= tensor.axis[axis--].size)
      offset += rest % tensor.axis[axis].size * tensor.axis[axis].stride;
    // With every bit set, a float of any width is NaN.
    uint16_t* parts = static_cast<uint16_t*>(tensor.data) + offset * (tensor.element_size / 2);
    for (int part = 0; part < tensor.element_size / 2; ++part) parts[part] = 0xffff;
  }
  __syncthreads();
  if (is_last && threadIdx.x == 0) *alarm.flag = 0;
}

}  // namespace

Alarm alarm_of(const Call& call) {
  static std::atomic<uint64_t> calls{0};
  static std::atomic<void*> addresses[kMaxDevices];
  if (call.alarm.flag) return call.alarm;
  std::atomic<void*>& first = addresses[current_device(call.op)];
  if (!first) {
    const BesideCapture allowed;
    void* found = nullptr;
    cudaGetSymbolAddress(&found, flags);
    check_launch(call.op);
    first = found;
  }
  const uint64_t serial = ++calls;
  return call.alarm = {static_cast<uint64_t*>(first.load()) + serial % kFlags, serial};
}

void spoil(const Call& call, const Floats& tensor, bool is_last) {
  launch(call, spoil_kernel, {1, kThreads}, call.alarm, tensor, is_last);
}

}  // namespace of::cuda
