// Launches the kernels of a shaped op, each while the one before it is still running.
//
// A reproducible sum takes several small launches, and the gaps between them would cost more than
// the work. From sm_90 on, a kernel's blocks can be placed early, and wait there.
#pragma once

#include "runtime/cuda/faults.cuh"
#include "runtime/cuda/platform.cuh"

namespace of::cuda {

constexpr unsigned kSmallGrid = 256;

// A kernel that `launch` starts calls this before it touches memory.
__device__ __forceinline__ void await_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  // Beside a large grid, the next would be placed badly, and profiles would count its wait.
  if (gridDim.x <= kSmallGrid) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Whether the code that the current device runs has that wait. PTX for an older one does not.
bool can_start_early();

struct Shape {
  unsigned blocks;
  int threads;
  size_t shared_bytes = 0;
};

// The grid's y is the member of a batch, so a kernel must work on a copy of its tensors. See
// Note [A batch of calls].
template <class... Parameters, class... Arguments>
void launch(const Call& call, void (*kernel)(Parameters...), Shape shape,
            const Arguments&... arguments) {
  const auto stream = static_cast<cudaStream_t>(call.stream);
  const dim3 grid(shape.blocks, unsigned(call.batch));
#if defined(__HIPCC__)
  kernel<<<grid, shape.threads, shape.shared_bytes, stream>>>(arguments...);
#else
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid,   unsigned(shape.threads), shape.shared_bytes, stream,
                                     &early, can_start_early()};
  cudaLaunchKernelEx(&config, kernel, arguments...);
#endif
  check_launch(call.op);
}

}  // namespace of::cuda
