// The launches on one device that may yet record a fault, so that the library can wait for those,
// and not for whatever else the device has to do.
#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>

#include "runtime/cuda/platform.cuh"

namespace of::cuda {

// Its device must be the current one. Any thread may use it.
class Backlog {
 public:
  using Clock = std::chrono::steady_clock;

  // Takes in all that a stream has been given so far.
  cudaError_t add(cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    if (!stream) {
      pending_.has_default_stream = is_burst();
      if (pending_.has_default_stream) return cudaSuccess;
    }
    if (!pending_.events.count(stream)) {
      cudaEvent_t event;
      if (const cudaError_t error = cudaEventCreateWithFlags(&event, cudaEventDisableTiming))
        return error;
      pending_.events[stream] = event;
    }
    return cudaEventRecord(pending_.events[stream], stream);
  }

  // A graph's replays cannot be seen from here, so from now on any work may be the library's.
  void add_graph() {
    const std::lock_guard lock(mutex_);
    pending_.has_graphs = true;
  }

  cudaError_t wait() {
    const Pending now = pending();
    if (now.has_graphs) return cudaDeviceSynchronize();
    for (const auto& [stream, event] : now.events) {
      if (const cudaError_t error = cudaEventSynchronize(event)) return error;
    }
    return now.has_default_stream ? cudaStreamSynchronize(nullptr) : cudaSuccess;
  }

  // Never waits. No call does that for a whole device, so replays count only on the default stream.
  bool is_running() {
    const Pending now = pending();
    const auto is_ahead = [](const auto& entry) {
      return cudaEventQuery(entry.second) == cudaErrorNotReady;
    };
    return std::any_of(now.events.begin(), now.events.end(), is_ahead) ||
           ((now.has_default_stream || now.has_graphs) &&
            cudaStreamQuery(nullptr) == cudaErrorNotReady);
  }

 private:
  struct Pending {
    // For each stream, one that follows the last launch.
    std::map<cudaStream_t, cudaEvent_t> events;
    // Whether launches follow the default stream's event.
    bool has_default_stream = false;
    bool has_graphs = false;
  };

  Pending pending() {
    const std::lock_guard lock(mutex_);
    return pending_;
  }

  // An event would slow a loop of small calls, so a token bucket rations them. Only the default
  // stream can do without, as any other may be destroyed before it is asked.
  bool is_burst() {
    constexpr auto kInterval = std::chrono::microseconds(100);
    constexpr int kTokens = 16;
    const Clock::time_point now = Clock::now();
    if (now < next_token_) return true;
    next_token_ = std::max(next_token_, now - kTokens * kInterval) + kInterval;
    return false;
  }

  std::mutex mutex_;
  Pending pending_;
  Clock::time_point next_token_;
};

}  // namespace of::cuda
