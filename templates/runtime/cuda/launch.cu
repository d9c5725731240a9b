#include <atomic>

#include "runtime/cuda/launch.cuh"

#if !defined(__HIPCC__)
namespace of::cuda {
namespace {

// It is compiled for the same architectures as every other kernel.
__global__ void sample_kernel() {}

}  // namespace

bool can_start_early() {
  static std::atomic<uint64_t> asked{0}, able{0};
  int device = 0;
  cudaGetDevice(&device);
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (bit & ~asked) {
    cudaFuncAttributes sample = {};
    // If this fails, so will the launch, which reports it.
    cudaFuncGetAttributes(&sample, sample_kernel);
    if (sample.ptxVersion >= 90) able |= bit;
    asked |= bit;
  }
  return able & bit;
}

}  // namespace of::cuda
#endif
