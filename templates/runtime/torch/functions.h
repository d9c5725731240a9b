// How the runtime calls a generated function, which may lie in another binary, or in none yet.
#pragma once

#include "runtime/core/call.h"

namespace of {

class TensorCall;
class Values;
struct Results;

enum class Role { cpu_kernel, cuda_kernel, formula, tensor_code };

// Loads the CPU kernels that lie beside the glue, for the widest instruction set that torch allows.
// A build on demand has none.
void load_cpu_kernels();

// The address of a function that the glue was not linked with. A build on demand compiles it now,
// and throws if that fails.
void* find_function(Role role, const char* name);

template <Role kRole, class Result, class Parameter>
class Generated {
 public:
  using Pointer = Result (*)(Parameter);

  Generated() = default;
  Generated(const char* name, Pointer linked) : name_(name), pointer_(linked) {}

  explicit operator bool() const { return name_ != nullptr; }

  Result operator()(Parameter argument) const {
    Pointer function = __atomic_load_n(&pointer_, __ATOMIC_ACQUIRE);
    if (!function) {
      // Threads that race here find the same address.
      function = reinterpret_cast<Pointer>(find_function(kRole, name_));
      __atomic_store_n(&pointer_, function, __ATOMIC_RELEASE);
    }
    return function(argument);
  }

 private:
  const char* name_ = nullptr;
  mutable Pointer pointer_ = nullptr;
};

struct Kernels {
  Kernels() = default;
  Kernels(const char* name, Kernel linked_cuda) : cpu(name, nullptr), cuda(name, linked_cuda) {}

  Generated<Role::cpu_kernel, void, const Call&> cpu;
  Generated<Role::cuda_kernel, void, const Call&> cuda;
};

// A pointwise op's derivative, as tensor ops.
using TensorFunction = Generated<Role::formula, void, TensorCall&>;

// A composite body, or a formula of an op that is not pointwise.
using TensorCode = Generated<Role::tensor_code, Results, const Values&>;

}  // namespace of
