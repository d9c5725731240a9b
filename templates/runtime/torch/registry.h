// How the runtime's own kernels get into the dispatcher.
#pragma once

#include <torch/library.h>

#include "runtime/torch/overload.h"

namespace of {

// A kernel that calls `function(handle, keys, stack)`.
template <class Function>
torch::CppFunction boxed(Function function) {
  struct Functor final : c10::OperatorKernel {
    explicit Functor(Function given) : call(std::move(given)) {}

    void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
      call(handle, keys, *stack);
    }

    const Function call;
  };
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Functor>(std::move(function)));
}

// The namespace of its ops.
const char* library_name();

// Adds an op to the library, and finds one, by a name with no namespace.
c10::OperatorHandle define_schema(c10::FunctionSchema schema, const std::vector<at::Tag>& tags);
c10::OperatorHandle own_op(std::string_view name, const char* overload = "");

// Gives one of the library's ops a kernel, for the life of the process.
void implement(const c10::OperatorHandle& handle, c10::DispatchKey key, torch::CppFunction kernel);

// Defines `_opforge_<purpose>_<name>`, a private op with the schema of a functional form. If there
// is a second schema, its arguments are added to those, and its results take their place.
c10::OperatorHandle define_private(const Overload& functional, std::string_view purpose,
                                   const char* amendment = nullptr);

}  // namespace of
