#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "runtime/cuda/backlog.cuh"
#include "runtime/cuda/faults.h"

namespace of::cuda {
namespace {

// Atomics on host memory are atomic only within one device, so each has its own record.
// Whole pages, since registering memory pins the pages that it lies in.
struct alignas(4096) {
  FaultRecord of[kMaxDevices];
} records;
// Each device's record, at the address that the device knows it by.
FaultRecord* mapped[kMaxDevices];
// Never freed, since other threads may outlive static destructors.
Backlog* const backlogs = new Backlog[kMaxDevices];
std::atomic<uint64_t> devices_in_use{0};
std::mutex mutex;

using Clock = std::chrono::steady_clock;
// How long a process that is exiting waits for launches, which may be stuck behind other work.
constexpr auto kPatience = std::chrono::milliseconds(1500);

void check(cudaError_t error, const char* op) {
  if (error == cudaSuccess) return;
  // The runtime would report it again, as the error of this thread's next launch.
  cudaGetLastError();
  fail(op, std::string("CUDA error: ") + cudaGetErrorString(error));
}

bool is_written(int device) {
  return __atomic_load_n(&records.of[device].state, __ATOMIC_ACQUIRE) == FaultRecord::kWritten;
}

bool is_capturing(void* stream, const char* op) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (stream) check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), op);
  return status != cudaStreamCaptureStatusNone;
}

// Runs a function with a device current. It takes a thread of its own if need be, because switching
// back would make a context on the former device, even one that the process has never used.
template <class Function>
auto on_device(int device, Function function) {
  int current = -1;
  cudaGetDevice(&current);
  if (current == device) return function();
  return std::async(std::launch::async, [&] { return cudaSetDevice(device), function(); }).get();
}

// Clears and describes a device's fault; empty if there is none.
std::string take(int device) {
  const std::lock_guard lock(mutex);
  if (!is_written(device)) return {};
  FaultRecord& record = records.of[device];
  const std::string text = record.op + (": " + describe_fault(record.message, record.count,
                                                              record.names, record.values));
  __atomic_store_n(&record.state, FaultRecord::kEmpty, __ATOMIC_RELEASE);
  return text;
}

// The same for the current device, after its launches. One that is still running would report its
// next bad element as a second fault.
std::string wait_and_take(int device) {
  const BesideCapture allowed;
  check(backlogs[device].wait(), "synchronize");
  return take(device);
}

void raise_if_written(const char* op) {
  const int device = current_device(op);
  const std::string fault = is_written(device) ? wait_and_take(device) : "";
  if (!fault.empty()) throw std::runtime_error(fault);
}

// Says whether the current device has finished its launches, or found a fault, by a deadline.
bool settles(int device, Clock::time_point deadline) {
  const BesideCapture allowed;
  while (!is_written(device) && backlogs[device].is_running()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

// Runs when Python has finished, and so has flushed its files. A process that is already failing
// waits for nothing, and keeps its status.
void check_at_exit(int status, void*) {
  const Clock::time_point deadline = Clock::now() + kPatience;
  bool has_failed = false;
  for (uint64_t left = devices_in_use; left; left &= left - 1) {
    const int device = __builtin_ctzll(left);
    if (status == 0 && !on_device(device, [&] { return settles(device, deadline); })) {
      std::fprintf(stderr,
                   "opforge: cuda:%d is still busy at exit, so its last calls are unchecked\n",
                   device);
    }
    if (const std::string fault = take(device); !fault.empty()) {
      std::fprintf(stderr, "opforge: a CUDA error was never collected: %s\n", fault.c_str());
      has_failed = true;
    }
  }
  // glibc lets a handler exit again. The remaining handlers still run, with the new status.
  if (has_failed && status == 0) std::exit(EXIT_FAILURE);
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

int current_device(const char* op) {
  int device = 0;
  check(cudaGetDevice(&device), op);
  if (device >= kMaxDevices) fail(op, "only the first 64 CUDA devices can be used");
  return device;
}

FaultRecord* fault_record(const Call& call) {
  const int device = current_device(call.op);
  if (!(devices_in_use >> device & 1)) {
    const std::lock_guard lock(mutex);
    if (devices_in_use == 0) {
      const BesideCapture allowed;
      check(cudaHostRegister(&records, sizeof records,
                             cudaHostRegisterPortable | cudaHostRegisterMapped),
            call.op);
      // A forked child cannot use CUDA, and its parent's faults are not its own.
      pthread_atfork(nullptr, nullptr, [] { devices_in_use = 0; });
      // Handlers run in reverse, so this one runs before CUDA shuts down.
      on_exit(check_at_exit, nullptr);
    }
    void* first = nullptr;
    check(cudaHostGetDevicePointer(&first, &records, 0), call.op);
    if (!mapped[device]) mapped[device] = static_cast<FaultRecord*>(first) + device;
    devices_in_use |= uint64_t{1} << device;
  }
  call.has_checks = true;
  return mapped[device];
}

void watch(const Call& call) {
  Backlog& backlog = backlogs[current_device(call.op)];
  if (is_capturing(call.stream, call.op)) return backlog.add_graph();
  check(backlog.add(static_cast<cudaStream_t>(call.stream)), call.op);
}

bool has_fault() {
  for (uint64_t left = devices_in_use; left; left &= left - 1) {
    if (is_written(__builtin_ctzll(left))) return true;
  }
  return false;
}

std::string take_fault(bool wait, void* (*current_stream)(int device)) {
  for (uint64_t left = devices_in_use; left; left &= left - 1) {
    const int device = __builtin_ctzll(left);
    if (!wait && !is_written(device)) continue;
    void* const stream = current_stream(device);
    const std::string fault = on_device(
        device, [&] { return is_capturing(stream, "synchronize") ? "" : wait_and_take(device); });
    if (!fault.empty()) return fault;
  }
  return {};
}

void check_status(const char* op, int status) {
  const auto error = static_cast<cudaError_t>(status);
#if !defined(__HIPCC__)
  if (error == cudaErrorNoKernelImageForDevice) refuse_architecture(op);
#endif
  check(error, op);
  static const char* const blocking = std::getenv("CUDA_LAUNCH_BLOCKING");
  if (blocking && std::atoi(blocking)) raise_if_written(op);
}

int64_t fetch(const Call& call, const int64_t* number) {
  const auto stream = static_cast<cudaStream_t>(call.stream);
  if (is_capturing(stream, call.op))
    fail(call.op, "a size depends on data, so the call cannot be captured in a CUDA graph");
  int64_t value = 0;
  check(cudaMemcpyAsync(&value, number, sizeof value, cudaMemcpyDeviceToHost, stream), call.op);
  check(cudaStreamSynchronize(stream), call.op);
  raise_if_written(call.op);
  return value;
}

}  // namespace of::cuda
