// Runs a routine's work for each of some positions, a thread for each.
#pragma once

#include "runtime/cuda/launch.cuh"

namespace of::cuda {

template <class Work>
__global__ void each_kernel(int64_t count, const Work of_batch) {
  const Work work = of_batch;
  await_turn();
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; at < count; at += step)
    work(at);
}

template <class Work>
void each(const Call& call, int64_t count, const Work& work) {
  launch(call, each_kernel<Work>, {grid_size(count, kThreads, Limits::current()), kThreads}, count,
         work);
}

}  // namespace of::cuda
