// What differs between NVIDIA's and AMD's toolchains. The rest of the runtime uses CUDA's names.
#pragma once

#include "runtime/cuda/geometry.h"

#if defined(__HIPCC__)
#include <hip/hip_fp16.h>

#define cudaDeviceSynchronize hipDeviceSynchronize
#define cudaError_t hipError_t
#define cudaErrorNotReady hipErrorNotReady
#define cudaEvent_t hipEvent_t
#define cudaEventCreateWithFlags hipEventCreateWithFlags
#define cudaEventDisableTiming hipEventDisableTiming
#define cudaEventQuery hipEventQuery
#define cudaEventRecord hipEventRecord
#define cudaEventSynchronize hipEventSynchronize
#define cudaGetDevice hipGetDevice
#define cudaGetErrorString hipGetErrorString
#define cudaGetLastError hipGetLastError
#define cudaGetSymbolAddress hipGetSymbolAddress
#define cudaHostGetDevicePointer hipHostGetDevicePointer
#define cudaHostRegister hipHostRegister
#define cudaHostRegisterMapped hipHostRegisterMapped
#define cudaHostRegisterPortable hipHostRegisterPortable
#define cudaMemcpyAsync hipMemcpyAsync
#define cudaMemcpyDeviceToHost hipMemcpyDeviceToHost
#define cudaMemsetAsync hipMemsetAsync
#define cudaSetDevice hipSetDevice
#define cudaStream_t hipStream_t
#define cudaStreamCaptureMode hipStreamCaptureMode
#define cudaStreamCaptureModeRelaxed hipStreamCaptureModeRelaxed
#define cudaStreamCaptureStatus hipStreamCaptureStatus
#define cudaStreamCaptureStatusNone hipStreamCaptureStatusNone
#define cudaStreamIsCapturing hipStreamIsCapturing
#define cudaStreamQuery hipStreamQuery
#define cudaStreamSynchronize hipStreamSynchronize
#define cudaSuccess hipSuccess
#define cudaThreadExchangeStreamCaptureMode hipThreadExchangeStreamCaptureMode

#include <hip/hip_bfloat16.h>
using __nv_bfloat16 = hip_bfloat16;
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

namespace of::cuda {

// While this lives, its thread may make the calls that a graph capture would otherwise forbid.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

template <DType kHalf>
using Half = std::conditional_t<kHalf == f16, __half, __nv_bfloat16>;

template <class To, class From>
OF_INLINE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  ::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// The most threads that a multiprocessor holds, or as many as any launch bounds ask for.
#if __CUDA_ARCH__ == 750
constexpr int kResidentThreads = 1024;
#else
constexpr int kResidentThreads = 1536;
#endif

#if defined(__HIPCC__)
constexpr bool kHasSignedWideAtomics = false;
#else
constexpr bool kHasSignedWideAtomics = true;
#endif

// These work within a squad. `peers` has a bit for each of its threads that makes the call.
#if defined(__HIPCC__)
template <class U>
__device__ __forceinline__ U value_of(unsigned, U value, int lane) {
  return __shfl(value, lane, kSquad);
}

template <class U>
__device__ __forceinline__ U partners_value(unsigned, U value, int distance) {
  return __shfl_xor(value, distance, kSquad);
}

__device__ __forceinline__ unsigned vote(bool holds) {
  return __ballot(holds) >> (threadIdx.x % warpSize & -kSquad);
}

__device__ __forceinline__ void sync_squad() {
  __threadfence_block();
  __builtin_amdgcn_wave_barrier();
}

__device__ __forceinline__ void sync_peers(unsigned) { sync_squad(); }

__device__ __forceinline__ void prefetch(const void*) {}

template <DType kHalf>
__device__ __forceinline__ uint32_t to_halves(float low, float high) {
  return same_bits<uint16_t>(Half<kHalf>(low)) | uint32_t{same_bits<uint16_t>(Half<kHalf>(high))}
                                                     << 16;
}
#else
template <class U>
__device__ __forceinline__ U value_of(unsigned peers, U value, int lane) {
  return __shfl_sync(peers, value, lane);
}

template <class U>
__device__ __forceinline__ U partners_value(unsigned peers, U value, int distance) {
  return __shfl_xor_sync(peers, value, distance);
}

__device__ __forceinline__ unsigned vote(bool holds) { return __ballot_sync(~0u, holds); }

__device__ __forceinline__ void sync_squad() { __syncwarp(); }

__device__ __forceinline__ void sync_peers(unsigned peers) { __syncwarp(peers); }

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

template <DType kHalf>
__device__ __forceinline__ uint32_t to_halves(float low, float high) {
  return kHalf == f16 ? same_bits<uint32_t>(__floats2half2_rn(low, high))
                      : same_bits<uint32_t>(__floats2bfloat162_rn(low, high));
}
#endif

}  // namespace of::cuda
