// Stands in for CUDA's runtime, with as many GPUs as a test likes. Work never makes progress alone:
// a stream does one step of it each time that it is asked, and all of it when it is waited for.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>

#define __CUDA_ARCH_LIST__ 900

enum cudaError_t { cudaSuccess, cudaErrorNotReady, cudaErrorNoKernelImageForDevice };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum { cudaEventDisableTiming, cudaHostRegisterPortable, cudaHostRegisterMapped };
enum {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaMemcpyDeviceToHost
};
using cudaStream_t = void*;

namespace mock {

constexpr int kEndless = -1;
// The status of a process that has waited for endless work, or in a capture.
constexpr int kWouldHang = 99;

struct Stream {
  struct Work {
    int steps;
    std::function<void()> effect;
  };

  std::deque<Work> queue;
  size_t done = 0;
  bool is_capturing = false;

  size_t given() const { return done + queue.size(); }

  void step() {
    if (queue.front().steps == kEndless || --queue.front().steps > 0) return;
    queue.front().effect();
    queue.pop_front(), ++done;
  }

  cudaError_t query(size_t place) {
    if (done < place) step();
    return done < place ? cudaErrorNotReady : cudaSuccess;
  }

  cudaError_t wait(size_t place) {
    for (; done < place; step()) {
      if (queue.front().steps == kEndless) std::_Exit(kWouldHang);
    }
    return cudaSuccess;
  }
};

inline thread_local int device = 0;
inline uint64_t contexts = 0;
inline int calls = 0, events_recorded = 0;
inline auto& streams = *new std::map<int, std::map<cudaStream_t, Stream>>();

// As in CUDA, nearly any call makes a context on the current device.
inline cudaError_t touch() { return ++calls, contexts |= uint64_t{1} << device, cudaSuccess; }
inline Stream& stream(cudaStream_t handle) { return touch(), streams[device][handle]; }

struct Event {
  Stream* stream;
  size_t place;
};

}  // namespace mock

using cudaEvent_t = mock::Event*;

inline cudaError_t cudaGetDevice(int* device) {
  return ++mock::calls, *device = mock::device, cudaSuccess;
}
inline cudaError_t cudaSetDevice(int device) { return mock::device = device, mock::touch(); }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "mock"; }
inline cudaError_t cudaDeviceGetAttribute(int*, int, int) { return cudaSuccess; }
inline cudaError_t cudaHostRegister(void*, size_t, int) { return mock::touch(); }
inline cudaError_t cudaMemcpyAsync(void*, const void*, size_t, int, cudaStream_t) {
  return mock::touch();
}

inline cudaError_t cudaHostGetDevicePointer(void** mapped, void* host, int) {
  return *mapped = host, mock::touch();
}

inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatus(mock::stream(stream).is_capturing), cudaSuccess;
}

inline cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return mock::stream(stream).query(mock::stream(stream).given());
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (mock::stream(stream).is_capturing) std::_Exit(mock::kWouldHang);
  return mock::stream(stream).wait(mock::stream(stream).given());
}

inline cudaError_t cudaDeviceSynchronize() {
  for (const auto& [handle, stream] : mock::streams[mock::device]) cudaStreamSynchronize(handle);
  return mock::touch();
}

inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  return *event = new mock::Event(), mock::touch();
}

inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {&mock::stream(stream), mock::stream(stream).given()};
  return ++mock::events_recorded, cudaSuccess;
}

inline cudaError_t cudaEventQuery(cudaEvent_t event) {
  return mock::touch(), event->stream->query(event->place);
}

inline cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return mock::touch(), event->stream->wait(event->place);
}

namespace of::cuda {
struct BesideCapture {};
}  // namespace of::cuda
