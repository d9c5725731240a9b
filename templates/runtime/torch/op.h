// How generated code describes its ops. The runtime's dispatcher kernels are boxed and
// read these tables, so torch's heavy headers are compiled once however many ops there are.
#pragma once

#include <optional>
#include <vector>

#include "runtime/core/call.h"

// A CUDA kernel is null in a build without nvcc.
#define OF_OPTIONAL [[gnu::weak]]

namespace of {

class TensorCall;
using TensorFunction = void (*)(TensorCall&);

enum class Body { pointwise, kernel, composite };
enum class Promotion { standard, int_to_float, always_bool };
enum class Autocast { none, float32, lower, promote };
enum class Mode { functional, inplace, out };

struct Kernels {
  Kernel cpu = nullptr;
  Kernel cuda = nullptr;
};

// Positions count an op's arguments, then its results. For what the functions take, see
// Note [The arguments of a derivative] in opforge's autodiff/formulas.py.
struct Derivative {
  struct Gradient {
    int position;
    std::vector<int> saves;
    // The result whose gradient this one is, unchanged.
    std::optional<int> passes;
  };

  const char* node_name;
  std::vector<Gradient> gradients;
  std::vector<int> constant_results;
  Kernels fused;
  TensorFunction recorded;
  // Forward-mode formulas, and the results that they are for.
  TensorFunction tangents = nullptr;
  std::vector<int> tangent_results;
};

// One schema of an op.
struct Form {
  const char* schema;
  Mode mode;
  // The form with the same arguments that returns fresh tensors, as an index.
  int functional;
  // The schema of the private op that runs the fused backward, for a functional form.
  const char* backward_schema = nullptr;
};

struct Op {
  const char* name;
  Body body;
  int arguments;
  int results;
  // The arguments that broadcast. In a scalar form, one of them is a number.
  std::vector<int> operands;
  // The one that the in-place form overwrites, and takes first.
  int target;
  std::vector<DType> dtypes;
  Promotion promotion;
  Autocast autocast;
  Kernels kernels;
  std::vector<Form> forms;
  std::optional<Derivative> derivative;
};

// Registers an op's forms with the dispatcher, for the life of the process.
void define(const char* library, Op op);

// Generated: calls `define` for each op.
void define_ops();

}  // namespace of
