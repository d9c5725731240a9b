#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <stdexcept>

#include "runtime/cuda/faults.h"
#include "runtime/cuda/platform.cuh"

namespace of::cuda {
namespace {

// Atomics on host memory are atomic only within one device, so each has its own record.
constexpr int kMaxDevices = 64;
// Whole pages, since registering memory pins the pages that it lies in.
struct alignas(4096) {
  FaultRecord of[kMaxDevices];
} records;
// Each device's record, at the address that the device knows it by.
FaultRecord* mapped[kMaxDevices];
std::atomic<uint64_t> devices_in_use{0};
std::mutex mutex;

void check(cudaError_t error, const char* op) {
  if (error == cudaSuccess) return;
  // The runtime would report it again, as the error of this thread's next launch.
  cudaGetLastError();
  fail(op, std::string("CUDA error: ") + cudaGetErrorString(error));
}

int state_of(int device) { return __atomic_load_n(&records.of[device].state, __ATOMIC_ACQUIRE); }

void wait_for(int device) {
  int previous = device;
  cudaGetDevice(&previous);
  cudaSetDevice(device);
  const cudaError_t error = cudaDeviceSynchronize();
  cudaSetDevice(previous);
  cudaGetLastError();
  check(error, "synchronize");
}

std::string describe(const FaultRecord& record) {
  return record.op +
         (": " + describe_fault(record.message, record.count, record.names, record.values));
}

#if !defined(__HIPCC__)
[[noreturn]] void refuse_architecture(const char* op) {
  int device = 0, major = 0, minor = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  std::string built;
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    built += (built.empty() ? "sm_" : ", sm_") + std::to_string(architecture / 10);
  }
  const std::string listed = std::to_string(major) + "." + std::to_string(minor);
  fail(op, "this GPU is sm_" + std::to_string(10 * major + minor) +
               ", but the library was built for " + built +
               "; rebuild it with TORCH_CUDA_ARCH_LIST=" + listed);
}
#endif

}  // namespace

FaultRecord* fault_record(const char* op) {
  int device = 0;
  check(cudaGetDevice(&device), op);
  if (device >= kMaxDevices) fail(op, "only the first 64 CUDA devices can be used");
  if (!(devices_in_use >> device & 1)) {
    const std::lock_guard lock(mutex);
    if (devices_in_use == 0) {
      // The first call may come during graph capture, which forbids this unless relaxed.
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      cudaThreadExchangeStreamCaptureMode(&mode);
      const cudaError_t error = cudaHostRegister(&records, sizeof records,
                                                 cudaHostRegisterPortable | cudaHostRegisterMapped);
      cudaThreadExchangeStreamCaptureMode(&mode);
      check(error, op);
      // A forked child cannot use CUDA, and its parent's faults are not its own.
      pthread_atfork(nullptr, nullptr, [] { devices_in_use = 0; });
    }
    void* first = nullptr;
    check(cudaHostGetDevicePointer(&first, &records, 0), op);
    if (!mapped[device]) mapped[device] = static_cast<FaultRecord*>(first) + device;
    devices_in_use |= uint64_t{1} << device;
  }
  return mapped[device];
}

bool has_fault() {
  for (uint64_t left = devices_in_use; left; left &= left - 1) {
    if (state_of(__builtin_ctzll(left)) == FaultRecord::kWritten) return true;
  }
  return false;
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "capture");
  return status != cudaStreamCaptureStatusNone;
}

std::string take_fault(bool wait) {
  for (uint64_t left = devices_in_use; left; left &= left - 1) {
    const int device = __builtin_ctzll(left);
    if (!wait && state_of(device) != FaultRecord::kWritten) continue;
    // A kernel that is still running would report its next bad element as a second fault.
    wait_for(device);
    const std::lock_guard lock(mutex);
    if (state_of(device) == FaultRecord::kWritten) {
      const std::string description = describe(records.of[device]);
      __atomic_store_n(&records.of[device].state, FaultRecord::kEmpty, __ATOMIC_RELEASE);
      return description;
    }
  }
  return {};
}

void check_launch(const char* op) {
  const cudaError_t error = cudaGetLastError();
#if !defined(__HIPCC__)
  if (error == cudaErrorNoKernelImageForDevice) refuse_architecture(op);
#endif
  check(error, op);
  static const char* const blocking = std::getenv("CUDA_LAUNCH_BLOCKING");
  if (blocking && std::atoi(blocking)) {
    const std::string fault = take_fault(/*wait=*/false);
    if (!fault.empty()) throw std::runtime_error(fault);
  }
}

int64_t fetch(const Call& call, const int64_t* number) {
  const auto stream = static_cast<cudaStream_t>(call.stream);
  if (is_capturing(stream))
    fail(call.op, "a size depends on data, so the call cannot be captured in a CUDA graph");
  int64_t value = 0;
  check(cudaMemcpyAsync(&value, number, sizeof value, cudaMemcpyDeviceToHost, stream), call.op);
  check(cudaStreamSynchronize(stream), call.op);
  const std::string fault = take_fault(/*wait=*/false);
  if (!fault.empty()) throw std::runtime_error(fault);
  return value;
}

}  // namespace of::cuda
