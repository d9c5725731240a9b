// Kernels with known faults, which the simulator must show. The argument names one.
#include <cuda_runtime.h>

#include <cstdio>
#include <stdexcept>
#include <string>

constinit thread_local uint32_t of::cpu_member = 0;

int reversed[64];

template <bool kWaits>
__global__ void reverse() {
  __shared__ int numbers[64];
  numbers[threadIdx.x] = threadIdx.x;
  if (kWaits) __syncthreads();
  reversed[threadIdx.x] = numbers[63 - threadIdx.x];
}

__global__ void diverge() {
  if (threadIdx.x < 32) __syncthreads();
}

int main(int, char** arguments) try {
  const std::string name = arguments[1];
  const auto kernel = name == "sound" ? reverse<true> : name == "racy" ? reverse<false> : diverge;
  simulated::launch(kernel, 1, 64, 0, nullptr)();
  for (const int number : reversed) std::printf("%d ", number);
} catch (const std::runtime_error& error) {
  std::puts(error.what());
}
