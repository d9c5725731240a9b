// The launches on one device that may yet record a fault, so that the library can wait for those,
// and not for whatever else the device has to do.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "runtime/cuda/platform.cuh"

namespace of::cuda {

// Its device must be the current one. Any thread may use it.
class Backlog {
 public:
  // Takes in all that a stream has been given so far.
  cudaError_t add(cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    if (!events_.count(stream)) {
      cudaEvent_t event;
      if (const cudaError_t error = cudaEventCreateWithFlags(&event, cudaEventDisableTiming))
        return error;
      events_[stream] = event;
    }
    return cudaEventRecord(events_[stream], stream);
  }

  // A graph's replays cannot be seen from here, so from now on any work may be the library's.
  void add_graph() { has_graphs_ = true; }

  cudaError_t wait() {
    if (has_graphs_) return cudaDeviceSynchronize();
    for (const auto& [stream, event] : events()) {
      if (const cudaError_t error = cudaEventSynchronize(event)) return error;
    }
    return cudaSuccess;
  }

  // CUDA cannot ask this of a whole device, so replays count only on the default stream.
  bool is_running() {
    for (const auto& [stream, event] : events()) {
      if (cudaEventQuery(event) == cudaErrorNotReady) return true;
    }
    return has_graphs_ && cudaStreamQuery(nullptr) == cudaErrorNotReady;
  }

 private:
  // For each stream, an event that follows the last launch.
  using Events = std::map<cudaStream_t, cudaEvent_t>;

  Events events() {
    const std::lock_guard lock(mutex_);
    return events_;
  }

  std::mutex mutex_;
  Events events_;
  std::atomic<bool> has_graphs_ = false;
};

}  // namespace of::cuda
