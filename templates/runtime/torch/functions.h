// How the runtime calls a generated function, which may lie in another binary, or in none yet.
#pragma once

#include <type_traits>

#include "runtime/core/call.h"

namespace of {

class TensorCall;
class Values;
struct Results;

enum class Role { cpu_kernel, cuda_kernel, formula, tensor_code };

// Loads the CPU kernels that lie beside the glue, for the widest instruction set that torch allows.
// A build on demand has none.
void load_cpu_kernels();

// The addresses of a function that the glue was not linked with, for each variant called so far.
class Addresses {
 public:
  // A build on demand compiles a new variant now, and throws if that fails.
  void* find(Role role, const char* name, int variant);

 private:
  struct Entry {
    int variant;
    void* address;
    const Entry* next;
  };
  const Entry* first_ = nullptr;
};

template <Role kRole, class Result, class Parameter>
class Generated {
 public:
  using Pointer = Result (*)(Parameter);

  Generated() = default;
  Generated(const char* name, Pointer linked) : name_(name), linked_(linked) {}

  explicit operator bool() const { return name_ != nullptr; }

  Result operator()(Parameter argument) const {
    if (linked_) return linked_(argument);
    int variant = 0;
    if constexpr (std::is_same_v<Parameter, const Call&>) variant = argument.variant;
    return reinterpret_cast<Pointer>(found_.find(kRole, name_, variant))(argument);
  }

 private:
  const char* name_ = nullptr;
  Pointer linked_ = nullptr;
  mutable Addresses found_;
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
