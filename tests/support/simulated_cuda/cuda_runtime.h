// As much of CUDA as the runtime uses, for g++. See ../simulator.py.
#pragma once

#include <math.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#include "runtime/core/batch.h"

#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// One block runs at a time.
#define __shared__ static

struct dim3 {
  unsigned x = 1, y = 1, z = 1;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace simulated {

// Runs a kernel at every thread of a grid, and throws if threads would wait for ever.
void run(dim3 grid, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel);

// Each waits for the other threads of the block, or those of the warp in a mask, and gives what all
// of the block's or the warp's threads have brought.
const uint64_t* meet_block(uint64_t brought);
const uint64_t* meet_warp(unsigned mask, uint64_t brought);

void* shared_memory();

// What `kernel<<<blocks, threads, bytes, stream>>>` becomes.
template <class... Parameters>
auto launch(void (*kernel)(Parameters...), dim3 grid, unsigned threads, size_t bytes, void*) {
  static_assert((sizeof(Parameters) + ... + 0) <= 32764, "too many bytes of parameters");
  return [=](const Parameters&... arguments) {
    // A GPU gets its parameters as bytes, so they are not yet the running member's.
    run(grid, threads, bytes, [&] { kernel(of::of_member(arguments, 0)...); });
  };
}

}  // namespace simulated

inline void __syncthreads() { simulated::meet_block(0); }
inline void __syncwarp(unsigned mask = ~0u) { simulated::meet_warp(mask, 0); }
inline void __threadfence_block() {}
inline void __threadfence_system() {}

inline int __syncthreads_or(int holds) {
  const uint64_t* all = simulated::meet_block(holds != 0);
  return std::count(all, all + blockDim.x, 1) != 0;
}

inline unsigned __ballot_sync(unsigned mask, bool holds) {
  const uint64_t* all = simulated::meet_warp(mask, holds);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(all[lane] == 1) << lane;
  return votes;
}

template <class U>
U __shfl_sync(unsigned mask, U value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, simulated::meet_warp(mask, bits) + (lane & 31), sizeof value);
  return value;
}

template <class U>
U __shfl_xor_sync(unsigned mask, U value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

// A thread is interrupted only where it meets others.
template <class U>
U atomicAdd(U* address, std::type_identity_t<U> value) {
  return std::exchange(*address, *address + value);
}
template <class U>
U atomicMax(U* address, std::type_identity_t<U> value) {
  return std::exchange(*address, U(std::max(*address, value)));
}
template <class U>
U atomicMin(U* address, std::type_identity_t<U> value) {
  return std::exchange(*address, U(std::min(*address, value)));
}
template <class U>
U atomicCAS(U* address, std::type_identity_t<U> expected, std::type_identity_t<U> value) {
  return std::exchange(*address, U(*address == expected ? value : *address));
}

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double sinpi(double x) { return sin(M_PI * remainder(x, 2)); }
inline double cospi(double x) { return cos(M_PI * remainder(x, 2)); }
inline float sinpif(float x) { return sinpi(x); }
inline float cospif(float x) { return cospi(x); }

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attributes;
  unsigned count;
};

template <class... Parameters, class... Arguments>
void cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                        const Arguments&... arguments) {
  simulated::launch(kernel, config->grid, config->block.x, config->shared_bytes,
                    config->stream)(arguments...);
}

inline void cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline void cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t) {
  std::memset(memory, byte, bytes);
}
