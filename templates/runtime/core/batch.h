// The axis that vmap adds to a shaped kernel.
//
// Note [A batch of calls]
// Under vmap one call stands for `Call::batch` others, its members, which have the same sizes and
// strides. The host code runs once, and so chooses as it would for one member. Each launch then has
// one more axis: the grid's y on CUDA, and the outermost loop of the walk on the CPU.
//
// A body knows nothing of this. It captures its tensors by value, and a thread copies it before
// running it. That copy moves each tensor to the thread's member. Scratch is as long as all the
// members' together, and a routine that works on whole tensors must go through them itself.
#pragma once

#include "runtime/core/call.h"

namespace of {

// CUDA's limit on a grid's y.
constexpr int64_t kMaxBatch = 65535;

// Host code runs member 0, and its copies still stand for the whole batch.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
OF_INLINE uint32_t running_member() { return blockIdx.y; }
#elif defined(__CUDACC__) || defined(__HIPCC__)
OF_INLINE uint32_t running_member() { return 0; }
#else
extern constinit thread_local uint32_t cpu_member;
OF_INLINE uint32_t running_member() { return cpu_member; }

// While it lives, this thread runs a member.
class AsMember {
 public:
  explicit AsMember(uint32_t member) : before_(cpu_member) { cpu_member = member; }
  AsMember(const AsMember&) = delete;
  ~AsMember() { cpu_member = before_; }

 private:
  const uint32_t before_;
};

// One member's copy of anything that holds captured tensors.
template <class Holder>
Holder of_member(const Holder& whole, uint32_t member) {
  const AsMember running(member);
  return whole;
}
#endif

}  // namespace of
